"""Parsing of the KV connector that the user's serve flags and environment variables configure."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kvconform.connectors import in_engine
from kvconform.connectors.base import Connector, ConnectorConfig
from kvconform.connectors.in_engine import EXTRA_CONFIG_KEY, OFFLOAD_FLAG, SIZE_KEY, TRANSFER_FLAG
from kvconform.connectors.lmcache import LmcacheServer
from kvconform.deployments.lmcache_server import NO_SERVER, LmcacheServerSettings, is_cache_setting
from kvconform.errors import InputError
from kvconform.flags.parsing import Flag, flag_json, flag_text, quote_if_numeric
from kvconform.flags.variables import Variables, as_variables, as_zero_or_one, lmcache_variables, why_left_out
from kvconform.flags.vetting import vet_document
from kvconform.support import limits
from kvconform.support.documents import Document, compact_json

_BACKEND_FLAG = "--kv-offloading-backend"
CONNECTOR_FLAGS = (OFFLOAD_FLAG, _BACKEND_FLAG, TRANSFER_FLAG)
_KINDS: dict[str, type[Connector]] = {
    **{kind.connector: kind for kind in (in_engine.Offloading, in_engine.SimpleOffloading, in_engine.Nixl)},
    **dict.fromkeys(("LMCacheConnectorV1", "LMCacheConnectorV1Dynamic"), in_engine.LmcacheInProcess),
}
_LMCACHE_SERVER = "LMCacheMPConnector"
_LMCACHE_KEY = "lmcache."
_MODE_KEY = "lmcache.mp.mp_transfer_mode"
_DEFAULT_FIELDS = {"kv_role": "kv_both", "kv_load_failure_policy": None}
_DEFAULT_GIB: dict[type[Connector], float] = {in_engine.SimpleOffloading: 8, in_engine.LmcacheInProcess: 5}
_UNBOUNDED_NOTE = (
    "LMCache is run as an unbounded cache, because its server's --l1-size-gb is not given. "
    "To limit it, set lmcache.gib in the case."
)
_UNSUPPORTED_LMCACHE_FEATURES = {
    "LMCACHE_REMOTE_URL": "LMCache's remote tier",
    "LMCACHE_ENABLE_P2P": "LMCache's sharing between engines",
    "LMCACHE_ENABLE_PD": "LMCache's P/D disaggregation",
    "LMCACHE_ENABLE_BLENDING": "LMCache's blending",
}


@dataclass(frozen=True)
class ParsedConnector:
    """A `ParsedConnector` is the KV connector that the user's flags configure, as far as it can be run."""

    config: ConnectorConfig | None = None
    """The connector to run, or None if there is none that kvconform can run."""
    uncovered: tuple[str, ...] = ()
    """The connectors and features that the flags also configure, but that kvconform cannot run."""
    notes: tuple[str, ...] = ()
    variables: Variables = ()
    """The LMCache settings that were in --kv-transfer-config, as LMCACHE_* variables."""


def parse_connector(
    flags: tuple[Flag, ...], env: Variables, server: LmcacheServerSettings = NO_SERVER, gpus: int = 1
) -> ParsedConnector:
    """Return the KV connector that serve flags and environment variables configure.

    `server` holds the settings of the user's LMCache server, and `gpus` is the number of GPUs of one engine.
    """
    config = flag_json(flags, TRANSFER_FLAG)
    variables = dict(env)
    # As in vLLM, --kv-offloading-size overrides --kv-transfer-config.
    if (size := flag_text(flags, OFFLOAD_FLAG, "None")) != "None":
        is_simple = variables.get(in_engine.SIMPLE_VARIABLE, "0") != "0"
        kind = in_engine.SimpleOffloading if is_simple else in_engine.Offloading
        gib = _parse_gib(size, OFFLOAD_FLAG, 1)
        if flag_text(flags, _BACKEND_FLAG, "native") != "native":
            config = {"kv_connector": _LMCACHE_SERVER}
        elif not config:
            return ParsedConnector(ConnectorConfig(kind, gib, is_from_user_flags=True))
        else:
            extra = _extra_config(config) | {SIZE_KEY: int(gib * 2**30)}
            config |= {"kv_connector": kind.connector, "kv_role": "kv_both", EXTRA_CONFIG_KEY: extra}
    if config.get("kv_connector") == _LMCACHE_SERVER:
        return _parse_lmcache_server_connector(config, server)
    if not config.get("kv_connector"):
        return ParsedConnector()
    lmcache_env = _lmcache_settings(config)
    return replace(
        _parse_in_process_connectors(config, variables | lmcache_env, gpus),
        variables=as_variables(lmcache_env),
    )


def _parse_lmcache_server_connector(config: Document, server: LmcacheServerSettings) -> ParsedConnector:
    """Parse a --kv-transfer-config for LMCacheMPConnector, whose capacity is that of the LMCache server."""
    settings = {key: value for key, value in _extra_config(config).items() if is_cache_setting(key, value)}
    mode = settings.pop(_MODE_KEY, None)
    changed_fields = {
        key: config[key] for key, default in _DEFAULT_FIELDS.items() if config.get(key, default) != default
    }
    transfer_config = {
        "kv_connector": _LMCACHE_SERVER,
        "kv_role": "kv_both",
        **changed_fields,
        EXTRA_CONFIG_KEY: settings,
    }
    transfer_config, withheld = _remove_unsafe_values(transfer_config)
    connector = ConnectorConfig(
        LmcacheServer,
        server.gib,
        transfer_mode=None if mode == "auto" else mode,
        args=server.options,
        transfer_config=compact_json(transfer_config) if settings or changed_fields else None,
        is_from_user_flags=True,
    )
    return ParsedConnector(
        connector, (*server.uncovered, *withheld), () if server.gib else (_UNBOUNDED_NOTE,)
    )


def _lmcache_settings(config: Document) -> dict[str, str]:
    """Return the `lmcache.*` settings in a --kv-transfer-config as LMCACHE_* variables.

    They override LMCache's variables. Like those, they can name a host or hold a secret, so the same rules
    apply.
    """
    stated = {
        key.removeprefix(_LMCACHE_KEY): value
        for part in _flatten_connectors(config)
        for key, value in _extra_config(part).items()
        if key.startswith(_LMCACHE_KEY) and key.count(".") == 1
    }
    return {
        name: as_zero_or_one(value) if why_left_out(name) else value
        for name, value in lmcache_variables(stated).items()
    }


def _without_lmcache_settings(config: Document) -> Document:
    rest = {key: value for key, value in _extra_config(config).items() if not key.startswith(_LMCACHE_KEY)}
    return config | {EXTRA_CONFIG_KEY: rest} if EXTRA_CONFIG_KEY in config else config


def _parse_in_process_connectors(config: Document, variables: dict[str, str], gpus: int) -> ParsedConnector:
    """Parse a --kv-transfer-config whose connectors run in vLLM's process.

    Of the connectors in a MultiConnector, those that kvconform can run are kept, and the rest are named as
    not covered.
    """
    parts = list(_flatten_connectors(config))
    kept = [_without_lmcache_settings(part) for part in parts if not _why_not_run(part)]
    uncovered = [name for part in parts if (name := _why_not_run(part))]
    kinds = [_KINDS[part["kv_connector"]] for part in kept]
    if in_engine.LmcacheInProcess in kinds:
        uncovered += [
            feature
            for name, feature in _UNSUPPORTED_LMCACHE_FEATURES.items()
            if as_zero_or_one(variables.get(name, "")) == "1"
        ]
    if not kept:
        return ParsedConnector(None, tuple(uncovered))
    is_single = parts == [config]
    transfer_config = (
        kept[0] if is_single else config | {EXTRA_CONFIG_KEY: _extra_config(config) | {"connectors": kept}}
    )
    transfer_config, withheld = _remove_unsafe_values(transfer_config)
    sizes = [
        gib
        for kind, part in zip(kinds, kept, strict=True)
        if (gib := _capacity_gib(kind, part, variables, gpus))
    ]
    connector = ConnectorConfig(
        kinds[0] if is_single else in_engine.Multi,
        max(sizes, default=None),
        transfer_config=compact_json(transfer_config),
        is_from_user_flags=True,
    )
    return ParsedConnector(connector, (*uncovered, *withheld))


def _remove_unsafe_values(config: Document) -> tuple[Document, list[str]]:
    """Return a connector's config without its unsafe values, and the names of those that may affect hits."""
    config, withheld = vet_document((TRANSFER_FLAG,), config)
    return config, [name for name in withheld if not name.endswith(("_ip", "_host", "_port"))]


def _extra_config(config: Document) -> Document:
    if not isinstance(extra := config.get(EXTRA_CONFIG_KEY) or {}, dict):
        raise InputError(f"{TRANSFER_FLAG}: {EXTRA_CONFIG_KEY} must be a JSON object")
    return extra


def _flatten_connectors(config: object) -> Iterator[Document]:
    """Yield the config of each single connector in a --kv-transfer-config, looking inside MultiConnectors."""
    if not isinstance(config, dict):
        raise InputError(f"{TRANSFER_FLAG}: each entry of `connectors` must be a JSON object")
    if config.get("kv_connector") != in_engine.Multi.connector:
        yield config
        return
    for part in _extra_config(config).get("connectors") or ():
        yield from _flatten_connectors(part)


def _why_not_run(config: Document) -> str | None:
    """Return the verdict's name for a connector that kvconform cannot run, or None if it can be run.

    A connector that names a module outside LMCache is never run, so that no such code is imported.
    """
    name = str(config.get("kv_connector"))
    extra = _extra_config(config)
    if name not in _KINDS:
        return name if name.isidentifier() else "a KV connector"
    if name == in_engine.Nixl.connector and extra.get("transfer_mode", "pull") != "pull":
        return f"{name} that pushes"
    modules = [str(value) for key, value in (config | extra).items() if key.endswith("module_path") and value]
    if not all(module.startswith("lmcache.") for module in modules):
        return f"{name} with a module of your own"
    spec = extra.get("spec_name", "CPUOffloadingSpec")
    has_more = spec != "CPUOffloadingSpec" or in_engine.TIERS_KEY in extra
    if has_more and not (spec == "TieringOffloadingSpec" and _has_one_plain_filesystem(extra)):
        return f"{name} with further tiers"
    return None


def _has_one_plain_filesystem(extra: Document) -> bool:
    """Return whether the only secondary tier is a filesystem, without backpressure, which needs real time."""
    match extra.get(in_engine.TIERS_KEY):
        case [{"type": "fs", "root_dir": str()} as tier]:
            return not any(key == "backpressure" or key.endswith("module_path") for key in (*extra, *tier))
    return False


def filesystem_root(flags: tuple[Flag, ...]) -> str | None:
    """Return the folder of the filesystem tier that serve flags configure, if there is one."""
    extras = map(_extra_config, _flatten_connectors(flag_json(flags, TRANSFER_FLAG)))
    roots = (
        extra[in_engine.TIERS_KEY][0]["root_dir"] for extra in extras if _has_one_plain_filesystem(extra)
    )
    return next(roots, None)


def _capacity_gib(
    kind: type[Connector], config: Document, variables: dict[str, str], gpus: int
) -> float | None:
    """Return the capacity of one connector's cache in GiB, or None if it has no stated or default size."""
    extra = _extra_config(config)
    # As in vLLM, a size for each rank overrides the total size.
    if kind is in_engine.SimpleOffloading and in_engine.RANK_SIZE_KEY in extra:
        return gpus * _parse_gib(extra[in_engine.RANK_SIZE_KEY], in_engine.RANK_SIZE_KEY, 2**30)
    if SIZE_KEY in extra:
        return _parse_gib(extra[SIZE_KEY], SIZE_KEY, 2**30)
    if kind.is_sized_for_one_gpu and (size := variables.get(in_engine.CPU_SIZE_VARIABLE)):
        return _parse_gib(size, in_engine.CPU_SIZE_VARIABLE, 1)
    return _DEFAULT_GIB.get(kind)


def _parse_gib(value: object, name: str, per_gib: int) -> float:
    """Return the value of the setting `name` in GiB, where `per_gib` of the setting's units make one GiB."""
    try:
        gib = float(str(value)) / per_gib
    except ValueError:
        gib = math.nan
    if not 0 < gib <= limits.TIER_GIB:
        unit = "GiB" if per_gib == 1 else "bytes"
        raise InputError(f"{name} takes a number of {unit} above 0, not {quote_if_numeric(str(value))}")
    return gib
