"""The settings that a deployment file states, and which of them a case overrides.

A gate compares both between its old and new sides, so that it can name a difference that it did not test.
"""

from collections.abc import Iterable

from msgspec import to_builtins

from kvconform.connectors.base import CONNECTOR_KINDS
from kvconform.deployments.connectors import CONNECTOR_FLAGS
from kvconform.deployments.deployment import CACHING_FLAG, MEMORY_FLAG, SIZE_FLAGS, TP_FLAG
from kvconform.deployments.features import RANKS_FLAG
from kvconform.deployments.files.fleet import REPLICAS_SETTING, DescribedDeployment
from kvconform.deployments.lmcache_server import NO_SERVER, LmcacheServerSettings
from kvconform.deployments.utilization import UTILIZATION_FLAG
from kvconform.flags.masking import flag_hashes, short_hash
from kvconform.flags.parsing import Flag
from kvconform.flags.variables import may_be_secret
from kvconform.support.documents import Document

# Run records store these names and are compared by them, so their wording must stay stable.
_ROUTING = "the routing"
_ROUTER_SETTINGS = "the router's settings"
_DECODE_POOL = "the decode pool's settings"
_GPU = "the GPU"
_PREFILL_REPLICAS = "the number of prefill replicas"
_LMCACHE_SERVER = "LMCache's server"
CACHE_SIZE_FLAGS = (MEMORY_FLAG, SIZE_FLAGS["num_blocks"])


def hash_settings(described: DescribedDeployment) -> dict[str, str]:
    """Return a short hash of each setting of a deployment file, by the setting's name."""
    others = {
        REPLICAS_SETTING: described.replicas,
        _PREFILL_REPLICAS: described.prefill_replicas,
        _ROUTING: described.router or described.routing,
        _ROUTER_SETTINGS: to_builtins(described.router_settings),
        _DECODE_POOL: described.decode and sorted(hash_settings(described.decode).items()),
        _GPU: described.hardware or described.unknown_gpu,
        _LMCACHE_SERVER: None if described.lmcache == NO_SERVER else _text_to_hash(described.lmcache),
        **{name: value for name, value in described.env if not may_be_secret(name)},
    }
    return flag_hashes(described.flags) | {
        name: short_hash(str(value)) for name, value in others.items() if value
    }


def _text_to_hash(server: LmcacheServerSettings) -> str:
    """Return an LMCache server's settings in the fixed form whose hash run records store.

    The class's repr would change with any renaming, and equal settings would then differ between two records.
    """
    return f"LmcacheServer(gib={server.gib!r}, options={server.options!r}, uncovered={server.uncovered!r})"


def overridden_settings(case: Document, arguments: Iterable[Flag]) -> set[str]:
    """Return the names of the settings that a case file overrides. `arguments` are its `engine.args`."""
    engine = case["engine"]
    load = case.get("load")
    names = {flag.setting for flag in arguments} | set(engine.get("env", ()))
    names |= {flag for key, flag in SIZE_FLAGS.items() if key in engine}
    if names.intersection(CACHE_SIZE_FLAGS):
        names |= {*CACHE_SIZE_FLAGS, UTILIZATION_FLAG}
    if CONNECTOR_KINDS.keys() & case.keys():
        names |= {*CONNECTOR_FLAGS, _LMCACHE_SERVER}
    is_overridden = {
        CACHING_FLAG: "prefix_caching" in engine,
        TP_FLAG: case.get("tp", 1) > 1,
        RANKS_FLAG: "dp" in case,
        # A measured cache size stays the same when the file names another GPU.
        _GPU: "hardware" in engine or isinstance(engine.get("cache"), dict),
        REPLICAS_SETTING: load is None or "replicas" in load,
        _PREFILL_REPLICAS: load is None or "prefill_replicas" in load,
        _ROUTING: load is None or "routing" in load,
        _ROUTER_SETTINGS: load is None or "routing" in load,
        _DECODE_POOL: load is None,
    }
    return names | {name for name in is_overridden if is_overridden[name]}
