"""A deployment from a case's keys, and from the serve flags that it brings."""

from collections.abc import Sequence
from dataclasses import replace

from kvconform.connectors.base import KINDS, ConnectorConfig
from kvconform.connectors.in_engine import OFFLOAD_FLAG, TRANSFER_FLAG, Nixl
from kvconform.deployments.connectors import TIER_FLAGS, ParsedConnector, tier_in
from kvconform.deployments.deployment import (
    ADAPTERS_FLAG,
    CACHING_FLAG,
    MEMORY_FLAG,
    SIZE_FLAGS,
    TP_FLAG,
    Deployment,
)
from kvconform.deployments.lmcache_server import NO_SERVER, LmcacheServerSettings, stated_server_options
from kvconform.deployments.utilization import connectors_in, connectors_of
from kvconform.errors import InputError
from kvconform.flags.parsing import (
    Flag,
    abbreviations_in,
    json_of,
    last_of,
    merged,
    refused_value,
    size_in,
    text_of,
)
from kvconform.flags.variables import as_variables
from kvconform.models.profiles import Profile
from kvconform.support import limits
from kvconform.support.documents import Document

RANKS_FLAG = "--data-parallel-size"
_EVENTS_FLAG = "--kv-events-config"


def deployment_of(
    profile: Profile,
    sizes: dict[str, int],
    prefix_caching: bool | None,
    flags: tuple[Flag, ...],
) -> Deployment:
    """The case's own keys win over its flags, so that a matrix can vary one setting of a real config."""
    sizes, notes = dict(sizes), []
    for key, name in SIZE_FLAGS.items():
        if (flag := last_of(flags, name)) and (size := size_in(flag)) and sizes.setdefault(key, size) != size:
            notes.append(f"{name} is overridden by engine.{key}.")
    caching = last_of(flags, CACHING_FLAG)
    if prefix_caching is None:
        prefix_caching = caching is None or caching.is_on
    elif caching and caching.is_on != prefix_caching:
        notes.append(f"{CACHING_FLAG} is overridden by engine.prefix_caching.")
    # Asking for caching outright is kept: it differs from leaving it to the release's default.
    absorbed = [
        *SIZE_FLAGS.values(),
        *([] if prefix_caching and caching and caching.is_on else [CACHING_FLAG]),
    ]
    return Deployment(
        profile,
        sizes.get("block_size"),
        sizes.get("num_blocks"),
        sizes.get("max_model_len"),
        prefix_caching,
        tuple(flag for flag in flags if flag.setting not in absorbed),
        notes=tuple(notes),
        abbreviations=abbreviations_in(flags),
    )


def with_features(
    deployment: Deployment, case: Document, server: LmcacheServerSettings = NO_SERVER
) -> Deployment:
    """`case` is a case file's document. Its keys win over the flags, which are then left out."""
    flags, never_shared = deployment.flags, case.get("never_shared", ())
    deployment = _with_tier(replace(deployment, dp=case.get("dp") or _ranks(flags)), case, server)
    if "images" in never_shared and not deployment.profile.image_processor:
        raise InputError(f"never_shared: the profile {deployment.profile.name} has no image_processor")
    absorbed = (RANKS_FLAG, *TIER_FLAGS, _EVENTS_FLAG)
    kept = [flag for flag in flags if flag.setting not in absorbed]
    return replace(
        deployment,
        flags=merged(kept, [Flag(ADAPTERS_FLAG)] if "adapters" in never_shared else []),
        publishes_events=case.get("kv_events", _asks_for_events(flags)),
        takes_images="images" in never_shared,
    )


def varied(deployment: Deployment, flags: Sequence[Flag]) -> Deployment:
    """With flags that win over its keys too."""
    asked = deployment_of(deployment.profile, {}, None, tuple(flags))
    changed: Document = {key: getattr(asked, key) for key, name in SIZE_FLAGS.items() if last_of(flags, name)}
    for key, name, value in (
        ("prefix_caching", CACHING_FLAG, asked.prefix_caching),
        ("dp", RANKS_FLAG, _ranks(asked.flags)),
        ("tier", OFFLOAD_FLAG, _of_this_size(deployment, asked.flags)),
        ("tp", TP_FLAG, 1),
    ):
        changed |= {key: value} if last_of(flags, name) else {}
    if last_of(flags, MEMORY_FLAG):  # else a stated number of blocks would win, and nothing would vary
        changed.setdefault("num_blocks", None)
    others = [flag for flag in asked.flags if flag.setting not in (RANKS_FLAG, OFFLOAD_FLAG)]
    return replace(deployment, flags=merged(deployment.flags, others), **changed)


def _of_this_size(deployment: Deployment, flags: tuple[Flag, ...]) -> ConnectorConfig | None:
    """Its own tier, of whatever kind, with the size that these flags give."""
    sized = None if text_of(flags, OFFLOAD_FLAG, "") == "0" else tier_in(flags, deployment.env).request
    return deployment.tier.resized(sized.gib) if deployment.tier and sized else sized


def _with_tier(deployment: Deployment, case: Document, server: LmcacheServerSettings) -> Deployment:
    """What the team's flags ask for and cannot be run is named, and the rest of the deployment still is."""
    gpus = deployment.tp if deployment.tp > 1 else deployment.gpus
    asked = _with_its_key(tier_in(deployment.flags, deployment.env, server, gpus), case)
    tier, is_split = asked.request, "prefill_replicas" in case.get("load", ())
    stated = connectors_in(json_of(deployment.flags, TRANSFER_FLAG)) if asked.uncovered else ()
    tiered = replace(
        deployment,
        tier=_for_split_pools(tier) if is_split else tier,
        env=as_variables(dict(deployment.env + asked.variables)),
        uncovered=asked.uncovered,
        left_out_connectors=tuple(name for name in stated if name not in connectors_of(tier)),
        notes=(*deployment.notes, *asked.notes),
    )
    if tier and tier.kind is Nixl and not is_split:
        return without_its_tier(tiered, " (which takes load.prefill_replicas)")
    return tiered


def _with_its_key(asked: ParsedConnector, case: Document) -> ParsedConnector:
    """A case's key sizes the team's own tier, if that is of its kind. Otherwise it takes that one's place."""
    keys = [key for key in KINDS if key in case]
    if len(keys) > 1:
        raise InputError(f"{' and '.join(keys)}: vLLM takes one connector, so keep one of the two")
    if not keys:
        return asked
    kind, stated = KINDS[keys[0]], dict(case[keys[0]])
    if "args" in stated:
        stated["args"] = stated_server_options(stated["args"])
    if asked.request and asked.request.kind is kind:
        return replace(asked, request=replace(asked.request.resized(), **stated), notes=())
    return ParsedConnector(ConnectorConfig(kind, **stated))


def _for_split_pools(tier: ConnectorConfig | None) -> ConnectorConfig:
    if tier and tier.kind is not Nixl and Nixl.connector not in (tier.config or ""):
        raise InputError(
            f"load.prefill_replicas: with a tier, give {TRANSFER_FLAG} a MultiConnector that has both"
        )
    return tier or ConnectorConfig(Nixl)


def without_its_tier(deployment: Deployment, why: str = "") -> Deployment:
    assert deployment.tier
    return replace(
        deployment,
        tier=None,
        uncovered=(deployment.tier.name + why, *deployment.uncovered),
        left_out_connectors=(*deployment.left_out_connectors, *connectors_of(deployment.tier)),
    )


def _ranks(flags: tuple[Flag, ...]) -> int:
    text = text_of(flags, RANKS_FLAG, "1")
    if text not in map(str, range(1, limits.RANKS + 1)):
        raise InputError(
            f"{RANKS_FLAG}: a case has 1 to {limits.RANKS} ranks, not {refused_value(text)}. "
            "Its key dp overrides this."
        )
    return int(text)


def _asks_for_events(flags: tuple[Flag, ...]) -> bool:
    return bool(json_of(flags, _EVENTS_FLAG).get("enable_kv_cache_events"))
