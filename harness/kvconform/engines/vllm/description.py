"""Describes a started weightless engine: its layout, its resolved settings and its hooks."""

from dataclasses import dataclass

import msgspec

from kvconform.clients.http import HttpClient
from kvconform.connectors.base import with_connector_tier
from kvconform.connectors.tier_settings import with_tier_settings
from kvconform.deployments.deployment import SIZE_FLAGS
from kvconform.engines.target import Capability, Target
from kvconform.engines.vllm import api
from kvconform.engines.vllm.job import Launch
from kvconform.engines.vllm.report import reported_layout
from kvconform.errors import EngineError, HarnessFailure, Unsupported
from kvconform.flags.masking import mask_flag, mask_server_message, mask_settings
from kvconform.flags.parsing import last_flag
from kvconform.layout import Layout, connector_name
from kvconform.support.documents import Scalar
from kvconform.weightless.protocol import REPORT_FILE, Hook, WorkerReport, read

LOG_FILE = "vllm.log"


@dataclass(frozen=True)
class EngineDescription:
    """The facts about a started engine, with private values masked so that they can be stored."""

    layout: Layout
    flags: list[str]
    settings: dict[str, Scalar]
    hooks: list[Hook]
    shadow_kv_unsupported: str | None
    notes: list[str]


def describe_engine(layout: Layout, job: Launch) -> EngineDescription:
    """Describe a started engine, from the `layout` that it states itself and from its worker's report."""
    deployment, connector, folder = job.deployment, job.connector, job.folder
    notes = list(deployment.notes)
    # A custom worker class that is named in --vllm-arg may write no report.
    report = read(folder / REPORT_FILE, WorkerReport) if (folder / REPORT_FILE).exists() else None
    if report:
        layout = reported_layout(report, layout, deployment.hardware_name, folder / LOG_FILE)
        if report.build_error:
            cause = mask_server_message(report.build_error, deployment.flags)
            notes.append(
                f"Two small layers of full attention stand in, because the model cannot be built: {cause}"
            )
            # The stand-in layers' sizes are not the model's, so they are left out.
            groups = (
                msgspec.structs.replace(group, layers=None, bytes_per_block=None) for group in layout.groups
            )
            layout = msgspec.structs.replace(layout, groups=tuple(groups))
        if (
            connector
            and connector.has_own_server
            and connector.package not in (None, report.connector_package)
        ):
            fallback = (
                f"vLLM fell back to its built-in connector in place of {connector_name(connector.key)}'s"
            )
            notes.append(f"{fallback}.")
            layout = msgspec.structs.replace(layout, unknowns=(*layout.unknowns, fallback))
    hooks = [
        msgspec.structs.replace(
            hook, problem=hook.problem and mask_server_message(hook.problem, deployment.flags)
        )
        for hook in (*job.hooks, *(report.hooks if report else ()))
    ]
    layout = with_connector_tier(layout, connector)
    if report and report.tier_capacity:
        size, count = report.tier_capacity
        if count < 1:
            raise EngineError(
                f"{connector_name(layout.tiers[0].kind)} does not hold one chunk of {size} tokens. "
                "Give it a larger capacity."
            )
        sized = msgspec.structs.replace(layout.tiers[0], chunk_size=size, num_chunks=count)
        layout = msgspec.structs.replace(
            layout, tiers=(with_tier_settings(sized, deployment.connector, deployment.env),)
        )
    return EngineDescription(
        layout=layout,
        flags=[word for flag in deployment.flags for word in mask_flag(flag).words],
        settings=mask_settings(report.settings, report.choices) if report else {},
        hooks=hooks,
        shadow_kv_unsupported=report.unsupported_by_shadow_kv if report else None,
        notes=notes,
    )


def make_target(version: str, client: HttpClient, job: Launch) -> Target:
    """Return the `Target` for a weightless server that has become ready."""
    deployment, connector, folder = job.deployment, job.connector, job.folder
    model = api.served_model(client, deployment.profile)
    try:
        stated = api.layout_from_metrics(api.cache_labels(client), model)
    except Unsupported:
        raise HarnessFailure(
            "vllm:cache_config_info and /v1/models do not report the block size, the number of blocks and "
            "max_model_len"
        ) from None
    description = describe_engine(stated, job)
    layout = description.layout
    has_default_block_size = not last_flag(
        deployment.flags, SIZE_FLAGS["block_size"]
    ) and layout.block_size == max(group.block_size for group in layout.groups)
    granted = {Capability.RESET}
    if has_default_block_size:
        granted.add(Capability.DEFAULT_BLOCK_SIZE)
    return Target(
        version=version,
        client=client,
        model=model.id,
        weightless=True,
        started_by_kvconform=True,
        granted=frozenset(granted),
        connector=connector,
        started_as=deployment,
        log=folder / LOG_FILE,
        adapters=folder / "adapters" if deployment.takes_adapters else None,
        playback=folder if (folder / REPORT_FILE).exists() else None,
        **vars(description),
    )
