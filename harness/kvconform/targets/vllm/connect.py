"""A vLLM that someone else runs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from kvconform.errors import InputError
from kvconform.estimates.layout import Layout
from kvconform.models.profiles import Profile
from kvconform.models.shape import unusual_layers
from kvconform.targets.choice import Choice
from kvconform.targets.http import Client, api_key
from kvconform.targets.lmcache.tier import running_lmcache
from kvconform.targets.masking import masked_settings
from kvconform.targets.probes import observe_hit_size
from kvconform.targets.target import Capability, Tier
from kvconform.targets.vllm import api
from kvconform.targets.vllm.server import VllmServer


def connect(
    choice: Choice,
    profile: Profile,
    timeout_s: float,
    model_name: str | None = None,
    log: Path | None = None,
    may_reset: bool = False,
    known: Layout | None = None,
) -> VllmServer:
    assert choice.url
    client, tiers = Client(choice.url, timeout_s, api_key()), _tiers(choice, timeout_s)
    model, labels = api.served_model(client, profile, model_name), api.cache_labels(client)
    stated_layout = msgspec.structs.replace(
        api.stated_layout(labels, model), tiers=tuple(tier.layout for tier in tiers)
    )
    server = VllmServer(
        version=choice.vllm,
        client=client,
        model=model.id,
        layout=_completed(stated_layout, known, profile, client),
        weightless=choice.weightless,
        granted=frozenset([Capability.RESET] if may_reset else []),
        tiers=tiers,
        log=log,
        settings=masked_settings({f"cache.{name}": value for name, value in labels[0].items()}),
    )
    stated = server.layout.block_size
    if not server.layout.prefix_caching or (size := observe_hit_size(server)) == stated:
        return server
    note = f"The server states blocks of {stated} tokens, but its hits come in steps of {size}."
    return replace(server, layout=msgspec.structs.replace(server.layout, block_size=size), notes=[note])


def _completed(stated: Layout, known: Layout | None, profile: Profile, client: Client) -> Layout:
    """The metrics name no groups. `known` is the layout of a weightless server with the same flags."""
    layout, unknowns = stated, []
    if known:
        if stated.block_size not in (known.block_size, *(group.block_size for group in known.groups)):
            raise InputError(
                f"--vllm-layout: it has blocks of {known.block_size}, and the server of {stated.block_size}. "
                "Give `kvconform layout` the server's own flags."
            )
        own = {
            name: getattr(stated, name)
            for name in ("num_blocks", "prefix_caching", "max_model_len", "tiers", "ranks")
        }
        layout = msgspec.structs.replace(known, capacity_tokens=None, **own)
    elif kind := unusual_layers(profile.config):
        unknowns.append(
            f"{profile.name} has {kind}, and a running server does not tell its layout. "
            "Give --vllm-layout what `kvconform layout --json` prints"
        )
    if client.metrics().starting_with("vllm:spec_decode_").samples:
        unknowns.append("the server speculates, and hits then depend on which drafts its model accepts")
    return msgspec.structs.replace(layout, unknowns=(*layout.unknowns, *unknowns))


def _tiers(choice: Choice, timeout_s: float) -> Sequence[Tier]:
    status = Client(choice.lmcache_url, timeout_s) if choice.lmcache_url else None
    return [running_lmcache(choice.lmcache, status)] if choice.lmcache else []
