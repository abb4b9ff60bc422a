"""Tiers, ranks, events, adapters and images: from a case's keys, or from the serve flags that it brings."""

import math
from dataclasses import replace

from kvconform.cases.deployment import ADAPTERS_FLAG, Deployment, Lmcache, Offload, TierRequest
from kvconform.cases.flags import Flag, last_of, merged
from kvconform.errors import InputError
from kvconform.support import limits
from kvconform.support.documents import Document, parse_json

RANKS_FLAG = "--data-parallel-size"
OFFLOAD_FLAG = "--kv-offloading-size"
_BACKEND_FLAG = "--kv-offloading-backend"
_EVENTS_FLAG = "--kv-events-config"


def with_features(deployment: Deployment, case: Document) -> Deployment:
    """`case` is a case file's document. Its keys win over the flags, which are then left out."""
    flags, never_shared = deployment.flags, case.get("never_shared", ())
    tiers, dp = _tiers(case, flags), case.get("dp") or _ranks(flags)
    if dp > 1 and any(isinstance(tier, Lmcache) for tier in tiers):
        raise InputError("kvconform has no rules for one LMCache behind several ranks. Give the case dp: 1.")
    if "images" in never_shared and not deployment.profile.image_processor:
        raise InputError(f"never_shared: the profile {deployment.profile.name} has no image_processor")
    absorbed = (RANKS_FLAG, OFFLOAD_FLAG, _BACKEND_FLAG, _EVENTS_FLAG)
    kept = [flag for flag in flags if flag.setting not in absorbed]
    return replace(
        deployment,
        flags=merged(kept, [Flag(ADAPTERS_FLAG)] if "adapters" in never_shared else []),
        tiers=tiers,
        dp=dp,
        publishes_events=case.get("kv_events", _asks_for_events(flags)),
        takes_images="images" in never_shared,
    )


def _tiers(case: Document, flags: tuple[Flag, ...]) -> tuple[TierRequest, ...]:
    if "lmcache" in case and "offload" in case:
        raise InputError("lmcache and offload: vLLM takes one connector, so keep one of the two")
    if "lmcache" in case:
        return (Lmcache(**case["lmcache"]),)
    if "offload" in case:
        return (Offload(**case["offload"]),)
    if not (gib := offload_gib(flags)):
        return ()
    return (Lmcache(gib=gib) if offloads_to_lmcache(flags) else Offload(gib=gib),)


def offloads_to_lmcache(flags: tuple[Flag, ...]) -> bool:
    backend = last_of(flags, _BACKEND_FLAG)
    return backend is not None and backend.values == ("lmcache",)


def offload_gib(flags: tuple[Flag, ...]) -> float | None:
    if not (flag := last_of(flags, OFFLOAD_FLAG)) or flag.values == ("None",):
        return None
    try:
        gib = float(" ".join(flag.values))
    except ValueError:
        gib = math.nan
    if not 0 < gib <= limits.TIER_GIB:
        raise InputError(f"{OFFLOAD_FLAG} takes a number of GiB above 0, not {' '.join(flag.values)!r}")
    return gib


def _ranks(flags: tuple[Flag, ...]) -> int:
    text = " ".join(flag.values) if (flag := last_of(flags, RANKS_FLAG)) else "1"
    if text not in map(str, range(1, limits.RANKS + 1)):
        raise InputError(
            f"{RANKS_FLAG}: a case has 1 to {limits.RANKS} ranks, not {text!r}. Its key dp overrides this."
        )
    return int(text)


def _asks_for_events(flags: tuple[Flag, ...]) -> bool:
    key, is_on = "enable_kv_cache_events", False
    for flag in flags:
        if flag.name == _EVENTS_FLAG and flag.values:
            config = parse_json(" ".join(flag.values), flag.name)
            is_on = isinstance(config, dict) and bool(config.get(key))
        elif flag.name.replace("-", "_").endswith(f".{key}"):
            is_on = " ".join(flag.values).lower() in ("true", "1")
    return is_on
