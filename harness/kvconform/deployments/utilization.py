"""The fraction of GPU memory that vLLM uses: --gpu-memory-utilization, or else the release's default.

A run asks the release for its default. `init` starts no engine, so it uses the rules in this module.
"""

import json
import re
from collections.abc import Iterator, Sequence

from kvconform.connectors.base import ConnectorConfig
from kvconform.connectors.in_engine import EXTRA_CONFIG_KEY
from kvconform.connectors.lmcache import LmcacheServer
from kvconform.deployments.deployment import Deployment
from kvconform.errors import InputError
from kvconform.flags.parsing import Flag, flag_text, last_flag, quote_if_numeric
from kvconform.releases import memory_rules
from kvconform.support.documents import Document

UTILIZATION_FLAG = "--gpu-memory-utilization"
EXTENSIBLE_FLAG = "--enable-extensible-kv-cache"
ELASTIC_FLAG = "--enable-elastic-ep"
_LMCACHE_SERVER = "LMCacheMPConnector"
_CUSTOM_POOL = "custom_mem_pool"
# A KV connector whose name starts with one of these turns the extensible KV cache off. NIXL does so on a
# machine without an IMEX channel, and LMCache's server does so in LMCache 0.5.7 and earlier.
_DISABLING_ON_ANY_GPU = ("Nixl", _LMCACHE_SERVER, _CUSTOM_POOL)
_DISABLING_ON_AMD = ("Mooncake", "MoRIIO", "UMBP")


def stated_utilization(deployment: Deployment) -> float | None:
    """Return the deployment's --gpu-memory-utilization, or None if its flags do not set it."""
    text = flag_text(deployment.flags, UTILIZATION_FLAG, "None")
    if text == "None":
        return None
    if not (re.fullmatch(r"\d?\.?\d+", text) and 0 < float(text) <= 1):
        raise InputError(
            f"{UTILIZATION_FLAG} takes a fraction above 0 and up to 1, not {quote_if_numeric(text)}"
        )
    return float(text)


def default_utilization(deployment: Deployment, vllm: str | None) -> float:
    """Return the default --gpu-memory-utilization that the release `vllm` would use for a deployment.

    The deployment must come from `resolve_deployment`. If `vllm` is None, the newest known release is
    assumed.
    """
    rules = memory_rules(vllm)
    is_extensible = extensible_cache_choice(deployment)
    if is_extensible is None:
        is_extensible = not _disables_extensible_cache(connector_names(deployment.connector), deployment)
    return 1.0 if rules.has_extensible_cache and is_extensible else rules.utilization


def extensible_cache_flag(flags: Sequence[Flag]) -> bool | None:
    """Return whether serve flags turn the extensible KV cache on or off, or None if they do neither."""
    if flag := last_flag(flags, EXTENSIBLE_FLAG):
        return flag.is_on
    elastic = last_flag(flags, ELASTIC_FLAG)
    return False if elastic and elastic.is_on else None


def extensible_cache_choice(deployment: Deployment) -> bool | None:
    """Return whether the extensible KV cache is on or off because of settings that the engine never sees.

    Those are the flags and KV connectors that kvconform does not pass on. None means that they do not decide
    it.
    """
    if deployment.extensible_cache is None and _disables_extensible_cache(
        deployment.left_out_connectors, deployment
    ):
        return False
    return deployment.extensible_cache


def _disables_extensible_cache(connectors: Sequence[str], deployment: Deployment) -> bool:
    prefixes = (
        (*_DISABLING_ON_ANY_GPU, *_DISABLING_ON_AMD) if deployment.gpu.is_amd else _DISABLING_ON_ANY_GPU
    )
    return any(name.startswith(prefixes) for name in connectors)


def connector_names(connector: ConnectorConfig | None) -> tuple[str, ...]:
    """Return the names of the KV connectors in a `ConnectorConfig` that access the KV cache on the GPU."""
    if connector is None:
        return ()
    if connector.kind is LmcacheServer:
        return (_LMCACHE_SERVER,)
    return (
        tuple(connector_names_in_json(json.loads(connector.transfer_config)))
        if connector.transfer_config
        else (connector.kind.connector,)
    )


def connector_names_in_json(config: Document) -> Iterator[str]:
    """Yield the names of the KV connectors in a --kv-transfer-config that access the KV cache on the GPU."""
    extra = config.get(EXTRA_CONFIG_KEY) or {}
    if extra.get(_CUSTOM_POOL):
        yield _CUSTOM_POOL
    if config.get("kv_connector") == "MultiConnector":
        for part in extra.get("connectors") or ():
            yield from connector_names_in_json(part)
    elif config.get("kv_connector") and config.get("kv_buffer_device") != "cpu":
        yield str(config["kv_connector"])
