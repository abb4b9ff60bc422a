"""A vLLM that someone else runs."""

from dataclasses import replace
from pathlib import Path

import msgspec

from kvconform.clients.http import HttpClient
from kvconform.connectors.base import KINDS, RemoteServer, with_tier
from kvconform.engines.bodies import new_salt, probe_body
from kvconform.engines.choice import EngineChoice
from kvconform.engines.replies import Reply
from kvconform.engines.target import Capability, Target
from kvconform.engines.vllm import api
from kvconform.errors import InputError
from kvconform.flags.masking import masked_settings
from kvconform.layout import Layout
from kvconform.models.profiles import Profile
from kvconform.models.shape import unusual_layers
from kvconform.support.secrets import api_key

_LARGEST_HIT_SIZE = 2**12


def connect(
    choice: EngineChoice,
    profile: Profile,
    timeout_s: float,
    model_name: str | None = None,
    log: Path | None = None,
    may_reset: bool = False,
    known: Layout | None = None,
) -> Target:
    assert choice.url
    client = HttpClient(choice.url, timeout_s, api_key())
    remote = RemoteServer(client, choice.lmcache, choice.lmcache_url)
    tier = next(filter(None, (kind.find(remote) for kind in KINDS.values())), None)
    model, labels = api.served_model(client, profile, model_name), api.cache_labels(client)
    stated_layout = with_tier(api.stated_layout(labels, model), tier)
    server = Target(
        version=choice.vllm,
        client=client,
        model=model.id,
        layout=_completed(stated_layout, known, profile, client),
        weightless=choice.weightless,
        granted=frozenset([Capability.RESET] if may_reset else []),
        tier=tier,
        log=log,
        settings=masked_settings({f"cache.{name}": value for name, value in labels[0].items()}),
    )
    stated = server.layout.block_size
    if not server.layout.prefix_caching or (size := _observe_hit_size(server)) == stated:
        return server
    note = f"The server states blocks of {stated} tokens, but its hits come in steps of {size}."
    return replace(server, layout=msgspec.structs.replace(server.layout, block_size=size), notes=[note])


def _completed(stated: Layout, known: Layout | None, profile: Profile, client: HttpClient) -> Layout:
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


def _observe_hit_size(target: Target) -> int:
    """The tokens that hits come in, which can be more than the block size that a server states."""

    def repeat(tokens: int) -> Reply:
        salt = new_salt()
        return [target.complete(probe_body(tokens + 1), salt) for _ in range(2)][-1]

    stated = size = target.layout.block_size
    before = target.metrics()
    while size < min(target.layout.longest_request // 2, max(_LARGEST_HIT_SIZE, stated) + 1):
        reply = repeat(size)
        if found := reply.own_hit:
            # A second look, so that a fault is not learnt as a block size.
            is_size = found > stated and found % stated == 0 and repeat(2 * found).own_hit == 2 * found
            return found if is_size else stated
        if reply.cached_tokens is None and target.metrics().since(before).get("hits", 1):
            break  # it does not report its hits
        size *= 2
    return stated
