"""The rules for which of the user's flags and environment variables a weightless server is started with.

docs/guides/write-cases.md lists those that are overridden or refused.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kvconform.deployments.capacity import with_cache_size
from kvconform.deployments.deployment import (
    CACHING_FLAG,
    MEMORY_FLAG,
    QUANTIZATION_FLAG,
    SIZE_FLAGS,
    TP_FLAG,
    Deployment,
)
from kvconform.deployments.utilization import (
    ELASTIC_FLAG,
    EXTENSIBLE_FLAG,
    UTILIZATION_FLAG,
    default_utilization,
    extensible_cache_flag,
)
from kvconform.errors import InputError
from kvconform.flags.masking import flag_hashes
from kvconform.flags.parsing import (
    Flag,
    find_abbreviations,
    flag_text,
    last_flag,
    map_speculative_key,
    merge_flags,
    parse_flags,
    parse_size_flag,
    resolve_draft_model,
    resolve_local_folder,
)
from kvconform.flags.reserved import ALWAYS_RESERVED, RESERVED_IN_CASES, flags_with_reason, is_ignored
from kvconform.flags.variables import Variables, as_variables, is_engine_variable, why_left_out
from kvconform.flags.vetting import is_safe_variable, vet_flag
from kvconform.models.shape import splits_over
from kvconform.support.documents import Document
from kvconform.support.files import user_path

_ALREADY_ON = ("--enforce-eager", "--enable-prompt-tokens-details")
_REFUSED = {
    **flags_with_reason(
        "a KV connector can only be set in a case, by its flags or its `offload` or `lmcache` key",
        "kv-offloading-size kv-transfer-config",
    ),
    **flags_with_reason("it runs no multimodal encoder", "ec-transfer-config"),
}
_REFUSED_UNLESS_1 = flags_with_reason(
    "data parallelism can only be set in a case, by its flags or its `dp` key", "data-parallel-size"
)
_NOT_PASSED_ON = (QUANTIZATION_FLAG, EXTENSIBLE_FLAG, ELASTIC_FLAG)
_FIXED_FOR_PROBES = (SIZE_FLAGS["num_blocks"], SIZE_FLAGS["max_model_len"])
_RUST_FRONTEND = "VLLM_USE_RUST_FRONTEND"
_SCHEDULER_FLAG = "--scheduler-cls"
_ADAPTIVE_VERIFICATION_KEY = "enable_adaptive_verification"


@dataclass(frozen=True)
class ExtraFlags:
    """`ExtraFlags` are the serve flags from --vllm-arg, with the engine variables of kvconform's shell.

    A case's flags override those in `config`, and are overridden by those in `direct`.
    """

    config: tuple[Flag, ...] = ()
    """The flags from a --config file that --vllm-arg names."""
    direct: tuple[Flag, ...] = ()
    """The flags that --vllm-arg gives directly."""
    files: tuple[Path, ...] = ()
    inherited: Variables = ()
    """The VLLM_* and LMCACHE_* variables in the environment that kvconform runs in."""

    @classmethod
    def parse(cls, arguments: Sequence[str], folder: Path) -> "ExtraFlags":
        """Parse the values of --vllm-arg. Paths in them are relative to `folder`."""
        files = []

        def find(name: str) -> Path:
            files.append(folder / user_path(name))
            return files[-1]

        def locate(name: str) -> str:
            return resolve_local_folder(folder, name)

        try:
            all_flags = resolve_draft_model(parse_flags(arguments, find), locate)
            direct = resolve_draft_model(parse_flags(arguments, None), locate)
            _reject_unsupported(all_flags)
        except InputError as error:
            raise InputError(f"--vllm-arg: {error}") from None
        inherited = as_variables(
            {name: value for name, value in os.environ.items() if is_engine_variable(name)}
        )
        return cls(tuple(flag for flag in all_flags if flag not in direct), direct, tuple(files), inherited)


def resolve_deployment(deployment: Deployment, extra: ExtraFlags, vllm: str | None = None) -> Deployment:
    """Return the deployment with the final flags, variables and sizes that a weightless server gets.

    A cache size from `engine.cache` follows kvconform's rules for the release `vllm`, until a launcher asks
    the release itself. Raises InputError for a flag that a weightless server cannot honour.
    """
    resolved = deployment.for_each_pool(lambda pool: _resolve_pool(pool, extra, vllm))
    if not (decode := resolved.decode):
        return resolved
    return replace(resolved, uncovered=tuple(dict.fromkeys((*resolved.uncovered, *decode.uncovered))))


def _resolve_pool(deployment: Deployment, extra: ExtraFlags, vllm: str | None) -> Deployment:
    notes: list[str] = []
    stated = _case_flags(deployment, extra, notes)
    _reject_unsupported(stated, deployment)
    direct = [
        flag for flag in extra.direct if not (deployment.is_probe and flag.setting in _FIXED_FOR_PROBES)
    ]
    resolved = _resolve_cache_size(_with_flags(deployment, merge_flags(stated, direct)), vllm, notes)
    vetted = [
        (flag, vet_flag(flag)) for flag in _drop_reserved(stated, RESERVED_IN_CASES | ALWAYS_RESERVED, notes)
    ]
    flags = merge_flags(
        [result.flag for _, result in vetted if result.flag],
        _drop_reserved(direct, ALWAYS_RESERVED, notes),
        [flag for flag in resolved.flags if flag.setting == MEMORY_FLAG],
    )
    caching = last_flag(direct, CACHING_FLAG)
    env = _server_variables(deployment.env, extra.inherited, notes)
    direct_settings = {flag.setting for flag in direct}
    unsafe_flags = [
        flag for flag, result in vetted if result.withheld and flag.setting not in direct_settings
    ]
    withheld = [name for flag, result in vetted if flag in unsafe_flags for name in result.withheld]
    withheld += [name for name, _ in deployment.env if name not in env and not why_left_out(name)]
    for name in withheld:
        fix = "give it with --vllm-arg" if name.startswith("-") else "set it in the shell that runs kvconform"
        notes.append(
            f"{name} is left out, because its value could name code or a file. If you trust it, {fix}."
        )
    uncovered = [*deployment.uncovered, *withheld]
    if env.pop(_RUST_FRONTEND, "0") != "0":
        uncovered.append("the Rust frontend")
    if last_flag(stated, _SCHEDULER_FLAG) and _SCHEDULER_FLAG not in direct_settings:
        uncovered.append(_SCHEDULER_FLAG)
    dropped = [
        *(flag for flag in stated if is_ignored(flag.setting) or flag.setting in _NOT_PASSED_ON),
        *(flag for flag in direct if flag.setting in ALWAYS_RESERVED),
    ]
    if resolved.cache:  # The extensible KV cache's flag then takes effect through the cache's size.
        dropped = [flag for flag in dropped if flag.setting != EXTENSIBLE_FLAG]
    overridden = {
        *direct_settings,
        *(flag.setting for flag in dropped),
        *dict(deployment.env).keys() - env.keys(),
    }
    if not resolved.cache_origin:
        overridden.add(UTILIZATION_FLAG)
    return replace(
        resolved,
        flags=_disable_adaptive_verification(flags, notes),
        tp=resolved.gpus,
        prefix_caching=caching.is_on if caching else resolved.prefix_caching,
        env=as_variables(env),
        uncovered=tuple(dict.fromkeys(uncovered)),
        abbreviations=(*deployment.abbreviations, *find_abbreviations((*extra.config, *direct))),
        flags_needing_choices=tuple(
            flag.setting
            for flag, result in vetted
            if result.needs_choices and flag.setting not in direct_settings
        ),
        setting_hashes=tuple((dict(deployment.setting_hashes) | flag_hashes(dropped)).items()),
        overridden=deployment.overridden | overridden,
        notes=tuple(dict.fromkeys(notes)),
    )


def _case_flags(deployment: Deployment, extra: ExtraFlags, notes: list[str]) -> tuple[Flag, ...]:
    """Return the case's flags, with its keys turned into flags, on top of a config file from --vllm-arg."""
    sizes = [
        Flag(name, (str(size),)) for key, name in SIZE_FLAGS.items() if (size := getattr(deployment, key))
    ]
    # No flag is added to turn prefix caching on, so that a release that turns it off by default fails.
    caching = [] if deployment.prefix_caching else [Flag("--no-enable-prefix-caching")]
    config = [
        flag
        for flag in extra.config
        if flag.setting != SIZE_FLAGS["max_model_len"] or not deployment.num_blocks
    ]
    stated = merge_flags(config, deployment.flags, sizes, caching)
    tp = deployment.tp
    if tp > 1 and not splits_over(deployment.profile.config, tp):
        notes.append(f"The KV cache is laid out as for TP 1, because {tp} does not divide the model's heads.")
    elif tp > 1:
        if (flag := last_flag(stated, TP_FLAG)) and flag.values != (str(tp),):
            notes.append(f"{TP_FLAG} is overridden by the case's `tp` key.")
        stated = merge_flags(stated, [Flag(TP_FLAG, (str(tp),))])
    return stated


def _with_flags(deployment: Deployment, flags: tuple[Flag, ...]) -> Deployment:
    """Return the deployment with these flags, and with the fields that mirror a flag updated to match."""
    sizes: Document = {
        key: parse_size_flag(flag) for key, name in SIZE_FLAGS.items() if (flag := last_flag(flags, name))
    }
    changed = replace(
        deployment,
        flags=flags,
        quantization=flag_text(flags, QUANTIZATION_FLAG, ""),
        extensible_cache=extensible_cache_flag(flags),
        **sizes,
    )
    return replace(changed, tp=changed.gpus)


def _resolve_cache_size(deployment: Deployment, vllm: str | None, notes: list[str]) -> Deployment:
    """Return the deployment with its KV cache size settled: as stated, or else from `engine.cache`."""
    if deployment.num_blocks or last_flag(deployment.flags, MEMORY_FLAG):
        return replace(deployment, cache=None, cache_origin="as stated")
    if deployment.cache:
        return with_cache_size(deployment, default_utilization(deployment, vllm))
    if last_flag(deployment.flags, UTILIZATION_FLAG):
        notes.append(
            f"{UTILIZATION_FLAG} has no effect, because a weightless server has no GPU. To size the KV "
            f"cache, give {MEMORY_FLAG} or engine.cache."
        )
    return deployment


def _drop_reserved(flags: Iterable[Flag], reserved: dict[str, str], notes: list[str]) -> list[Flag]:
    """Return the flags that are not in `reserved`, and add a note for each one that is overridden.

    An on/off flag that already matches kvconform's choice gets no note.
    """
    kept = []
    for flag in flags:
        if flag.setting not in reserved:
            kept.append(flag)
        elif flag.is_on != (flag.setting in _ALREADY_ON) or flag.values:
            notes.append(f"{flag.setting} is overridden, because {reserved[flag.setting]}.")
    return kept


def _disable_adaptive_verification(flags: Sequence[Flag], notes: list[str]) -> tuple[Flag, ...]:
    """Return the flags with speculative decoding's adaptive verification off, and note if it was on."""

    def turn_off(value: object) -> object:
        if value in (True, "true"):
            notes.append(
                "Adaptive verification is turned off, because it needs a GPU to time CUDA graphs. "
                "All speculative tokens are verified."
            )
        return False

    return map_speculative_key(flags, _ADAPTIVE_VERIFICATION_KEY, turn_off)


def _server_variables(case_env: Variables, inherited: Variables, notes: list[str]) -> dict[str, str]:
    """Return the environment variables that a server gets, and add a note for each left out or inherited."""
    for name, _ in case_env:
        if reason := why_left_out(name):
            notes.append(f"{name} is left out, because {reason}.")
    for name, _ in inherited:
        if name not in dict(case_env) and not why_left_out(name):
            notes.append(
                f"{name} is inherited from this shell. To keep it with the case, set it in engine.env."
            )
    safe = [(name, value) for name, value in case_env if is_safe_variable(name, value)]
    return {name: value for name, value in (*inherited, *safe) if not why_left_out(name)}


def _advice_for_unsupported_flag(deployment: Deployment | None) -> str:
    """Return the next step after an unsupported flag.

    A running server is not suggested if the KV connector has a capacity, since the case would skip there.
    """
    if deployment and deployment.connector and not deployment.connector.is_unbounded:
        return "Leave the flag out."
    return "Leave the flag out, or gate a running server with --vllm-url."


def _reject_unsupported(flags: Iterable[Flag], deployment: Deployment | None = None) -> None:
    """Raise InputError for the first flag that a weightless server cannot honour."""
    for flag in flags:
        reason = _REFUSED_UNLESS_1.get(flag.setting) if flag.values != ("1",) else None
        reason = reason or _REFUSED.get(flag.setting)
        if reason:
            fix = _advice_for_unsupported_flag(deployment)
            raise InputError(f"a weightless server cannot honour {flag.setting}, because {reason}. {fix}")
