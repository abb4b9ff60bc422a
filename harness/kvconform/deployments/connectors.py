"""The tier that a team's flags and variables ask for."""

import math
from dataclasses import dataclass

from kvconform.errors import InputError
from kvconform.flags.parsing import Flag, json_of, text_of
from kvconform.flags.variables import Variables
from kvconform.support import limits
from kvconform.tiers.lmcache import Lmcache
from kvconform.tiers.offload import OFFLOAD_FLAG, Offload
from kvconform.tiers.tier import TierRequest

_BACKEND_FLAG, _TRANSFER_FLAG = "--kv-offloading-backend", "--kv-transfer-config"
TIER_FLAGS = (OFFLOAD_FLAG, _BACKEND_FLAG, _TRANSFER_FLAG)
_AMPLE = "LMCache's size is its server's --l1-size-gb, which is not given, so it has ample room."


@dataclass(frozen=True)
class AskedTier:
    name: str | None = None
    request: TierRequest | None = None
    """None for one that kvconform cannot run."""
    notes: tuple[str, ...] = ()


def tier_in(flags: tuple[Flag, ...], env: Variables, lmcache_gib: float | None) -> AskedTier:
    """`lmcache_gib` is the size of an LMCache server beside vLLM."""
    config, variables = json_of(flags, _TRANSFER_FLAG), dict(env)
    connector, extra = config.get("kv_connector"), config.get("kv_connector_extra_config") or {}
    gib = _gib(extra["cpu_bytes_to_use"], "cpu_bytes_to_use", 2**30) if "cpu_bytes_to_use" in extra else None
    if (size := text_of(flags, OFFLOAD_FLAG, "None")) != "None":
        is_simple = variables.get("VLLM_USE_SIMPLE_KV_OFFLOAD", "0") != "0"
        native = "SimpleCPUOffloadConnector" if is_simple else "OffloadingConnector"
        connector = native if text_of(flags, _BACKEND_FLAG, "native") == "native" else "LMCacheMPConnector"
        gib = _gib(size, OFFLOAD_FLAG, 1)
    sized = f" of {gib:g} GiB" if gib else ""
    match connector:
        case None:
            return AskedTier()
        case "OffloadingConnector":
            is_plain = gib and extra.keys() <= {"cpu_bytes_to_use"}
            return AskedTier(f"a CPU tier{sized}", TierRequest(Offload, gib) if is_plain else None)
        case "SimpleCPUOffloadConnector":
            return AskedTier(f"the simple CPU tier{sized}")
        case "LMCacheMPConnector":
            name = "LMCache's server" + (f" with {lmcache_gib:g} GiB" if lmcache_gib else "")
            return AskedTier(name, TierRequest(Lmcache, lmcache_gib), () if lmcache_gib else (_AMPLE,))
        case "LMCacheConnectorV1" | "LMCacheConnectorV1Dynamic":
            size = variables.get("LMCACHE_MAX_LOCAL_CPU_SIZE", "")
            return AskedTier("LMCache in process" + (f" with {size} GiB" if size.isdecimal() else ""))
    return AskedTier(str(connector) if str(connector).isidentifier() else "a KV connector")


def _gib(value: object, name: str, per_gib: int) -> float:
    try:
        gib = float(str(value)) / per_gib
    except ValueError:
        gib = math.nan
    if not 0 < gib <= limits.TIER_GIB:
        raise InputError(
            f"{name} takes a number of {'GiB' if per_gib == 1 else 'bytes'} above 0, not {value!r}"
        )
    return gib
