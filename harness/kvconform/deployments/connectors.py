"""The tier that a team's flags and variables ask for."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kvconform.connectors import in_engine
from kvconform.connectors.base import Connector, ConnectorConfig
from kvconform.connectors.in_engine import EXTRA, OFFLOAD_FLAG, SIZE_KEY, TRANSFER_FLAG
from kvconform.connectors.lmcache import LmcacheServer
from kvconform.deployments.lmcache_server import NO_SERVER, LmcacheServerSettings, is_a_setting
from kvconform.errors import InputError
from kvconform.flags.parsing import Flag, json_of, refused_value, text_of
from kvconform.flags.variables import Variables, as_variables, lmcache_variables, off_or_on, why_left_out
from kvconform.flags.vetting import vet_document
from kvconform.support import limits
from kvconform.support.documents import Document, compact_json

_BACKEND_FLAG = "--kv-offloading-backend"
TIER_FLAGS = (OFFLOAD_FLAG, _BACKEND_FLAG, TRANSFER_FLAG)
_KINDS: dict[str, type[Connector]] = {
    **{kind.connector: kind for kind in (in_engine.Offloading, in_engine.SimpleOffloading, in_engine.Nixl)},
    **dict.fromkeys(("LMCacheConnectorV1", "LMCacheConnectorV1Dynamic"), in_engine.LmcacheInProcess),
}
_LMCACHE_SERVER, _LMCACHE_KEY = "LMCacheMPConnector", "lmcache."
_MODE_KEY = "lmcache.mp.mp_transfer_mode"
_USUAL_FIELDS = {"kv_role": "kv_both", "kv_load_failure_policy": None}
_DEFAULT_GIB: dict[type[Connector], float] = {in_engine.SimpleOffloading: 8, in_engine.LmcacheInProcess: 5}
_AMPLE = "LMCache's size is its server's --l1-size-gb, which is not given, so it has ample room."
_BEYOND_LMCACHE = {
    "LMCACHE_REMOTE_URL": "LMCache's remote tier",
    "LMCACHE_ENABLE_P2P": "LMCache's sharing between engines",
    "LMCACHE_ENABLE_PD": "LMCache's split of prefill and decode",
    "LMCACHE_ENABLE_BLENDING": "LMCache's blending",
}


@dataclass(frozen=True)
class ParsedConnector:
    request: ConnectorConfig | None = None
    uncovered: tuple[str, ...] = ()
    """What it also asks for, and kvconform cannot run."""
    notes: tuple[str, ...] = ()
    variables: Variables = ()
    """LMCache's settings that stood in the flag."""


def tier_in(
    flags: tuple[Flag, ...], env: Variables, server: LmcacheServerSettings = NO_SERVER, gpus: int = 1
) -> ParsedConnector:
    config, variables = json_of(flags, TRANSFER_FLAG), dict(env)
    if (size := text_of(flags, OFFLOAD_FLAG, "None")) != "None":  # it wins, as in vLLM
        is_simple = variables.get(in_engine.SIMPLE_VARIABLE, "0") != "0"
        kind, gib = (
            in_engine.SimpleOffloading if is_simple else in_engine.Offloading,
            _gib(size, OFFLOAD_FLAG, 1),
        )
        if text_of(flags, _BACKEND_FLAG, "native") != "native":
            config = {"kv_connector": _LMCACHE_SERVER}
        elif not config:
            return ParsedConnector(ConnectorConfig(kind, gib, is_as_written=True))
        else:
            extra = _extra(config) | {SIZE_KEY: int(gib * 2**30)}
            config |= {"kv_connector": kind.connector, "kv_role": "kv_both", EXTRA: extra}
    if config.get("kv_connector") == _LMCACHE_SERVER:
        return _with_its_server(config, server)
    if not config.get("kv_connector"):
        return ParsedConnector()
    lifted = _lmcache_settings(config)
    return replace(_as_written(config, variables | lifted, gpus), variables=as_variables(lifted))


def _with_its_server(config: Document, server: LmcacheServerSettings) -> ParsedConnector:
    settings = {key: value for key, value in _extra(config).items() if is_a_setting(key, value)}
    mode = settings.pop(_MODE_KEY, None)
    own = {key: config[key] for key, usual in _USUAL_FIELDS.items() if config.get(key, usual) != usual}
    whole = {"kv_connector": _LMCACHE_SERVER, "kv_role": "kv_both", **own, EXTRA: settings}
    whole, withheld = _vetted(whole)
    request = ConnectorConfig(
        LmcacheServer,
        server.gib,
        transfer_mode=None if mode == "auto" else mode,
        args=server.options,
        config=compact_json(whole) if settings or own else None,
        is_as_written=True,
    )
    return ParsedConnector(request, (*server.uncovered, *withheld), () if server.gib else (_AMPLE,))


def _lmcache_settings(config: Document) -> dict[str, str]:
    """They win over its variables, and can name a host or hold a secret just as those can."""
    stated = {
        key.removeprefix(_LMCACHE_KEY): value
        for part in _parts(config)
        for key, value in _extra(part).items()
        if key.startswith(_LMCACHE_KEY) and key.count(".") == 1
    }
    return {
        name: off_or_on(value) if why_left_out(name) else value
        for name, value in lmcache_variables(stated).items()
    }


def _without_lmcache_settings(config: Document) -> Document:
    rest = {key: value for key, value in _extra(config).items() if not key.startswith(_LMCACHE_KEY)}
    return config | {EXTRA: rest} if EXTRA in config else config


def _as_written(config: Document, variables: dict[str, str], gpus: int) -> ParsedConnector:
    """Of several connectors, those that can be run are."""
    parts = list(_parts(config))
    kept = [_without_lmcache_settings(part) for part in parts if not _why_not_run(part)]
    uncovered = [name for part in parts if (name := _why_not_run(part))]
    kinds = [_KINDS[part["kv_connector"]] for part in kept]
    if in_engine.LmcacheInProcess in kinds:
        uncovered += [
            what for name, what in _BEYOND_LMCACHE.items() if off_or_on(variables.get(name, "")) == "1"
        ]
    if not kept:
        return ParsedConnector(None, tuple(uncovered))
    is_one = parts == [config]
    whole = kept[0] if is_one else config | {EXTRA: _extra(config) | {"connectors": kept}}
    whole, withheld = _vetted(whole)
    sizes = [
        gib for kind, part in zip(kinds, kept, strict=True) if (gib := _size_of(kind, part, variables, gpus))
    ]
    request = ConnectorConfig(
        kinds[0] if is_one else in_engine.Multi,
        max(sizes, default=None),
        config=compact_json(whole),
        is_as_written=True,
    )
    return ParsedConnector(request, (*uncovered, *withheld))


def _vetted(config: Document) -> tuple[Document, list[str]]:
    """Return a connector's config without its unsafe values, and the names of those that may matter."""
    config, withheld = vet_document((TRANSFER_FLAG,), config)
    return config, [name for name in withheld if not name.endswith(("_ip", "_host", "_port"))]


def _extra(config: Document) -> Document:
    if not isinstance(extra := config.get(EXTRA) or {}, dict):
        raise InputError(f"{TRANSFER_FLAG}: {EXTRA} takes a JSON object")
    return extra


def _parts(config: object) -> Iterator[Document]:
    if not isinstance(config, dict):
        raise InputError(f"{TRANSFER_FLAG}: each of its connectors is a JSON object")
    if config.get("kv_connector") != in_engine.Multi.connector:
        yield config
        return
    for part in _extra(config).get("connectors") or ():
        yield from _parts(part)


def _why_not_run(config: Document) -> str | None:
    """Its name, for the verdict. No code is loaded that the flag names outside LMCache."""
    name, extra = str(config.get("kv_connector")), _extra(config)
    if name not in _KINDS:
        return name if name.isidentifier() else "a KV connector"
    if name == in_engine.Nixl.connector and extra.get("transfer_mode", "pull") != "pull":
        return f"{name} that pushes"
    modules = [str(value) for key, value in (config | extra).items() if key.endswith("module_path") and value]
    if not all(module.startswith("lmcache.") for module in modules):
        return f"{name} with a module of your own"
    return (
        None
        if extra.get("spec_name", "CPUOffloadingSpec") == "CPUOffloadingSpec"
        else f"{name} with further tiers"
    )


def _size_of(kind: type[Connector], config: Document, variables: dict[str, str], gpus: int) -> float | None:
    extra = _extra(config)
    if kind is in_engine.SimpleOffloading and in_engine.RANK_SIZE_KEY in extra:  # it wins, as in vLLM
        return gpus * _gib(extra[in_engine.RANK_SIZE_KEY], in_engine.RANK_SIZE_KEY, 2**30)
    if SIZE_KEY in extra:
        return _gib(extra[SIZE_KEY], SIZE_KEY, 2**30)
    if kind.is_sized_for_one_gpu and (size := variables.get(in_engine.CPU_SIZE_VARIABLE)):
        return _gib(size, in_engine.CPU_SIZE_VARIABLE, 1)
    return _DEFAULT_GIB.get(kind)


def _gib(value: object, name: str, per_gib: int) -> float:
    try:
        gib = float(str(value)) / per_gib
    except ValueError:
        gib = math.nan
    if not 0 < gib <= limits.TIER_GIB:
        unit = "GiB" if per_gib == 1 else "bytes"
        raise InputError(f"{name} takes a number of {unit} above 0, not {refused_value(str(value))}")
    return gib
