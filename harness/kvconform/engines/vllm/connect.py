"""Connects to a vLLM server that the user runs."""

from dataclasses import replace
from pathlib import Path

import msgspec

from kvconform.clients.http import HttpClient
from kvconform.connectors.base import CONNECTOR_KINDS, RemoteServer, with_connector_tier
from kvconform.engines.bodies import new_salt, probe_body
from kvconform.engines.choice import EngineChoice
from kvconform.engines.replies import Reply
from kvconform.engines.target import Capability, Target
from kvconform.engines.vllm import api
from kvconform.errors import InputError
from kvconform.flags.masking import mask_settings
from kvconform.layout import Layout
from kvconform.models.profiles import Profile
from kvconform.models.shape import non_full_attention_kind
from kvconform.support.secrets import api_key

_LARGEST_HIT_SIZE = 2**12


def connect(
    choice: EngineChoice,
    profile: Profile,
    timeout_s: float,
    model_name: str | None = None,
    log: Path | None = None,
    may_reset: bool = False,
    known_layout: Layout | None = None,
) -> Target:
    """Return a `Target` for a running server, with the layout that its metrics and a probe show.

    `known` is the layout given with --vllm-layout, if any.
    """
    assert choice.url
    client = HttpClient(choice.url, timeout_s, api_key())
    remote = RemoteServer(client, choice.lmcache, choice.lmcache_url)
    connector = next(filter(None, (kind.find(remote) for kind in CONNECTOR_KINDS.values())), None)
    model = api.served_model(client, profile, model_name)
    labels = api.cache_labels(client)
    stated_layout = with_connector_tier(api.layout_from_metrics(labels, model), connector)
    server = Target(
        version=choice.vllm,
        client=client,
        model=model.id,
        layout=_complete_layout(stated_layout, known_layout, profile, client),
        weightless=choice.weightless,
        granted=frozenset([Capability.RESET] if may_reset else []),
        connector=connector,
        log=log,
        settings=mask_settings({f"cache.{name}": value for name, value in labels[0].items()}),
    )
    stated_size = server.layout.block_size
    hit_size = _observe_hit_size(server) if server.layout.prefix_caching else stated_size
    if hit_size == stated_size:
        return server
    note = f"The server reports blocks of {stated_size} tokens, but its hits come in steps of {hit_size}."
    return replace(server, layout=msgspec.structs.replace(server.layout, block_size=hit_size), notes=[note])


def _complete_layout(stated: Layout, known: Layout | None, profile: Profile, client: HttpClient) -> Layout:
    """Complete the layout from a server's metrics, which name no KV cache groups.

    `known` is the layout of a weightless server with the same flags. Whatever stays unknown and affects hits
    is listed in the result's `unknowns`.
    """
    layout = stated
    unknowns = []
    if known:
        if stated.block_size not in (known.block_size, *(group.block_size for group in known.groups)):
            raise InputError(
                f"--vllm-layout: it has blocks of {known.block_size} tokens, but the server has blocks of "
                f"{stated.block_size}. Run `kvconform layout` again with the server's flags."
            )
        server_fields = {
            name: getattr(stated, name)
            for name in ("num_blocks", "prefix_caching", "max_model_len", "tiers", "ranks")
        }
        layout = msgspec.structs.replace(known, capacity_tokens=None, **server_fields)
    elif kind := non_full_attention_kind(profile.config):
        unknowns.append(
            f"{profile.name} has {kind}, and a running server does not report its KV cache groups. "
            "Save the output of `kvconform layout --json`, and give it as --vllm-layout"
        )
    if client.metrics().starting_with("vllm:spec_decode_").samples:
        unknowns.append(
            "the server uses speculative decoding, so hits depend on which tokens its model accepts"
        )
    return msgspec.structs.replace(layout, unknowns=(*layout.unknowns, *unknowns))


def _observe_hit_size(target: Target) -> int:
    """Measure the unit in which hits come, which can be larger than the block size that a server reports."""

    def send_twice(tokens: int) -> Reply:
        salt = new_salt()
        target.complete(probe_body(tokens + 1), salt)
        return target.complete(probe_body(tokens + 1), salt)

    stated = size = target.layout.block_size
    before = target.metrics()
    while size < min(target.layout.longest_request // 2, max(_LARGEST_HIT_SIZE, stated) + 1):
        reply = send_twice(size)
        if hit := reply.local_hit:
            # Confirm with a longer prompt, so that a wrong hit is not taken for the block size.
            is_size = hit > stated and hit % stated == 0 and send_twice(2 * hit).local_hit == 2 * hit
            return hit if is_size else stated
        if reply.cached_tokens is None and target.metrics().since(before).get("hits", 1):
            break  # The server does not report its hits.
        size *= 2
    return stated
