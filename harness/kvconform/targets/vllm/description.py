"""What a weightless server made of its deployment, once it has started."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from kvconform.cases.deployment import SIZE_FLAGS, Deployment
from kvconform.cases.flags import last_of
from kvconform.errors import OurFailure, Unsupported
from kvconform.models.hardware import DEFAULT_HARDWARE
from kvconform.targets.http import Client
from kvconform.targets.masking import masked_flag, masked_settings, quoted
from kvconform.targets.target import Capability, TierServer
from kvconform.targets.vllm import api
from kvconform.targets.vllm.flags import ServeFlags
from kvconform.targets.vllm.report import read_report
from kvconform.targets.vllm.server import VllmServer

REPORT_FILE, LOG_FILE = "report.json", "vllm.log"
_OWN_CONNECTOR = "vLLM fell back to a connector of its own in place of LMCache's"


def described(
    version: str,
    client: Client,
    deployment: Deployment,
    stated: ServeFlags,
    tier_servers: Sequence[TierServer],
    folder: Path,
) -> VllmServer:
    model = api.served_model(client, deployment.profile)
    try:
        layout = api.stated_layout(api.cache_labels(client), model)
    except Unsupported:
        raise OurFailure("vllm:cache_config_info and /v1/models do not give the cache's geometry") from None
    notes = list(stated.notes)
    if report := read_report(folder / REPORT_FILE):
        layout = report.layout(layout, deployment.hardware or DEFAULT_HARDWARE, folder / LOG_FILE)
        if report.build_error:
            cause = quoted(report.build_error, stated.flags)
            notes.append(
                f"Two small layers of full attention stand in, as the model cannot be built: {cause}"
            )
        if report.build_error or tier_servers:  # their size is not the model's
            groups = (
                msgspec.structs.replace(group, layers=None, bytes_per_block=None) for group in layout.groups
            )
            layout = msgspec.structs.replace(layout, groups=tuple(groups))
        if deployment.lmcache and report.connector_package != "lmcache":
            notes.append(f"{_OWN_CONNECTOR}.")
            layout = msgspec.structs.replace(layout, unknowns=(*layout.unknowns, _OWN_CONNECTOR))
    hooks = [
        msgspec.structs.replace(hook, problem=hook.problem and quoted(hook.problem, stated.flags))
        for hook in (report.hooks if report else ())
    ]
    tiers = [server.tier(layout.block_size) for server in tier_servers]
    layout = msgspec.structs.replace(layout, tiers=tuple(tier.layout for tier in tiers))
    is_default = not last_of(stated.flags, SIZE_FLAGS["block_size"]) and layout.block_size == max(
        group.block_size for group in layout.groups
    )
    return VllmServer(
        version=version,
        client=client,
        model=model.id,
        layout=layout,
        weightless=True,
        is_ours=True,
        granted=frozenset({Capability.RESET, *([Capability.DEFAULT_BLOCK_SIZE] if is_default else [])}),
        tiers=tiers,
        log=folder / LOG_FILE,
        flags=[word for flag in stated.flags for word in masked_flag(flag).words],
        settings=masked_settings(report.settings, report.choices) if report else {},
        hooks=hooks,
        unfollowed=report.unfollowed if report else None,
        notes=notes,
        adapters=folder / "adapters" if deployment.takes_adapters else None,
        playback=folder if report else None,
    )
