"""The share of a GPU's memory that vLLM takes: --gpu-memory-utilization, or else the release's default.

A run asks the release for its default. `init` starts no engine, so it goes by the rules here.
"""

import json
import re
from collections.abc import Iterator, Sequence

from kvconform.connectors.base import ConnectorConfig
from kvconform.connectors.in_engine import EXTRA
from kvconform.connectors.lmcache import LmcacheServer
from kvconform.deployments.deployment import Deployment
from kvconform.errors import InputError
from kvconform.flags.parsing import Flag, last_of, refused_value, text_of
from kvconform.releases import memory_rules
from kvconform.support.documents import Document

UTILIZATION_FLAG = "--gpu-memory-utilization"
EXTENSIBLE_FLAG = "--enable-extensible-kv-cache"
ELASTIC_FLAG = "--enable-elastic-ep"
_LMCACHE_SERVER, _OWN_POOL = "LMCacheMPConnector", "custom_mem_pool"
# The connectors that turn the extensible KV cache off, by the start of their names. NIXL does so on a
# machine without an IMEX channel, and LMCache's server does so through LMCache 0.5.7.
_ON_ANY_GPU = ("Nixl", _LMCACHE_SERVER, _OWN_POOL)
_ON_AMD = ("Mooncake", "MoRIIO", "UMBP")


def stated_utilization(deployment: Deployment) -> float | None:
    text = text_of(deployment.flags, UTILIZATION_FLAG, "None")
    if text == "None":
        return None
    if not (re.fullmatch(r"\d?\.?\d+", text) and 0 < float(text) <= 1):
        raise InputError(f"{UTILIZATION_FLAG} takes a share above 0 and up to 1, not {refused_value(text)}")
    return float(text)


def default_utilization(deployment: Deployment, vllm: str | None) -> float:
    """Return the default of a release for a deployment `as_served`, or that of the newest known release."""
    rules, is_extensible = memory_rules(vllm), extensible_cache_choice(deployment)
    if is_extensible is None:
        is_extensible = not _turn_it_off(connectors_of(deployment.tier), deployment)
    return 1.0 if rules.has_extensible_cache and is_extensible else rules.utilization


def extensible_cache_in(flags: Sequence[Flag]) -> bool | None:
    """Return whether serve flags turn the extensible KV cache on or off, or None if they do neither."""
    if flag := last_of(flags, EXTENSIBLE_FLAG):
        return flag.is_on
    elastic = last_of(flags, ELASTIC_FLAG)
    return False if elastic and elastic.is_on else None


def extensible_cache_choice(deployment: Deployment) -> bool | None:
    """Return how the extensible KV cache is set by the flags and connectors that the engine is not given."""
    if deployment.extensible_cache is None and _turn_it_off(deployment.left_out_connectors, deployment):
        return False
    return deployment.extensible_cache


def _turn_it_off(connectors: Sequence[str], deployment: Deployment) -> bool:
    starts = (*_ON_ANY_GPU, *_ON_AMD) if deployment.gpu.is_amd else _ON_ANY_GPU
    return any(name.startswith(starts) for name in connectors)


def connectors_of(tier: ConnectorConfig | None) -> tuple[str, ...]:
    """Return the names of a tier's connectors, as `connectors_in` does."""
    if tier is None:
        return ()
    if tier.kind is LmcacheServer:
        return (_LMCACHE_SERVER,)
    return tuple(connectors_in(json.loads(tier.config))) if tier.config else (tier.kind.connector,)


def connectors_in(config: Document) -> Iterator[str]:
    """Yield the names of the connectors in a --kv-transfer-config that reach the KV on the GPU."""
    extra = config.get(EXTRA) or {}
    if extra.get(_OWN_POOL):
        yield _OWN_POOL
    if config.get("kv_connector") == "MultiConnector":
        for part in extra.get("connectors") or ():
            yield from connectors_in(part)
    elif config.get("kv_connector") and config.get("kv_buffer_device") != "cpu":
        yield str(config["kv_connector"])
