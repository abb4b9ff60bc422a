"""Reads a deployment's serve flags and environment variables from its start-up log alone."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from kvconform.connectors.in_engine import EXTRA_CONFIG_KEY, TRANSFER_FLAG
from kvconform.deployments.files.commands import SERVE
from kvconform.deployments.files.processes import DeclaredProcess, VisibleFiles
from kvconform.deployments.files.replicas import reduce_to_one_replica
from kvconform.deployments.files.startup_log import LoggedCacheSize
from kvconform.errors import InputError
from kvconform.flags.masking import is_shareable
from kvconform.flags.parsing import MODEL_FLAG, Flag, flag_json, resolve_draft_model
from kvconform.flags.reserved import is_ignored
from kvconform.flags.variables import Variables
from kvconform.support.documents import compact_json

_NO_VARIABLES = (
    "No vLLM environment variable is set, because a log does not show them. "
    "Set any that you use under engine.env in the cases."
)
_FEW_FLAGS = (
    "The log has no complete `non-default args` line, so it does not show the block size, a KV connector or "
    "most other flags. These have vLLM's defaults. Set any that you use with --vllm-arg=FLAG=VALUE."
)
_LMCACHE_DEFAULTS = "LMCache has its default settings, since the log does not show them."


@dataclass(frozen=True)
class LoggedDeployment:
    """The flags and variables that a start-up log shows, and what kvconform assumed about the rest."""

    flags: tuple[Flag, ...] = ()
    env: Variables = ()
    assumed: tuple[str, ...] = ()


def logged_deployment(logged_size: LoggedCacheSize, overridden: Collection[str]) -> LoggedDeployment:
    """Return the part of a logged deployment that the cases can store.

    `overridden` names the flags of --vllm-arg, which win over the log's. Raises InputError for a flag that
    could change hits, if its value cannot be read or may be private.
    """
    server, flags = reduce_to_one_replica(
        DeclaredProcess("", SERVE, {}, VisibleFiles(Path())), logged_size.flags
    )
    flags = tuple(
        _without_addresses(flag) if flag.name == TRANSFER_FLAG else flag
        for flag in flags
        if flag.name != MODEL_FLAG and not is_ignored(flag.setting) and flag.setting not in overridden
    )
    # The name of a draft model is needed, and read_user_deployment refuses a name with a password in it.
    missing = [flag.name for flag in resolve_draft_model(flags, lambda _: "1") if not is_shareable(flag)]
    missing += [name for name in logged_size.unread_flags if not is_ignored(name) and name not in overridden]
    if missing:
        options = " ".join(f"--vllm-arg={name}=VALUE" for name in missing)
        raise InputError(
            f"the log's value of {', '.join(missing)} could change hits, and is not copied into the cases, "
            f"because it is free text or one of vLLM's objects. Add {options}"
        )
    has_lmcache = any("LMCache" in value for flag in flags for value in flag.values)
    assumed = [_NO_VARIABLES] if logged_size.has_all_flags else [_FEW_FLAGS, _NO_VARIABLES]
    if has_lmcache and not logged_size.lmcache:
        assumed.append(_LMCACHE_DEFAULTS)
    assumed += [f"Each process is a replica, in place of {part}." for part in server.uncovered]
    return LoggedDeployment(
        tuple(replace(flag, spelling=None) for flag in flags), logged_size.lmcache, tuple(assumed)
    )


def _without_addresses(flag: Flag) -> Flag:
    """Return a --kv-transfer-config flag without its hosts and ports, because kvconform sets those itself."""
    config = flag_json([flag], TRANSFER_FLAG)
    if isinstance(extra := config.get(EXTRA_CONFIG_KEY), dict):
        config[EXTRA_CONFIG_KEY] = {
            key: value for key, value in extra.items() if not key.endswith(("host", "port", "_ip"))
        }
    return replace(flag, values=(compact_json(config),))
