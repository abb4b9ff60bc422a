"""What a weightless server gets of a team's flags and variables.

docs/guides/write-cases.md lists what it does not.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kvconform.deployments.capacity import with_its_capacity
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
    extensible_cache_in,
)
from kvconform.errors import InputError
from kvconform.flags.masking import flag_hashes
from kvconform.flags.parsing import (
    Flag,
    abbreviations_in,
    last_of,
    local_folder,
    merged,
    parse_flags,
    size_in,
    text_of,
    with_draft_model,
    with_speculation,
)
from kvconform.flags.reserved import ALWAYS_OURS, OURS_IN_A_CASE, because, is_ignored
from kvconform.flags.variables import Variables, as_variables, is_engines, why_left_out
from kvconform.flags.vetting import is_safe_variable, vet_flag
from kvconform.models.shape import splits_over
from kvconform.support.documents import Document
from kvconform.support.files import user_path

_ALREADY_ON = ("--enforce-eager", "--enable-prompt-tokens-details")
_REFUSED = {
    **because(
        "only a case's own flags, or its `offload` or `lmcache` key, can ask for a tier",
        "kv-offloading-size kv-transfer-config",
    ),
    **because("it has no encoder", "ec-transfer-config"),
}
_ONLY_ONE = {
    **because("each engine runs in one process", "pipeline-parallel-size"),
    **because("only a case's own flags, or its `dp` key, can ask for ranks", "data-parallel-size"),
}
_NOT_PASSED_ON = (QUANTIZATION_FLAG, EXTENSIBLE_FLAG, ELASTIC_FLAG)
_OF_A_PROBE = (SIZE_FLAGS["num_blocks"], SIZE_FLAGS["max_model_len"])
_RUST_FRONTEND = "VLLM_USE_RUST_FRONTEND"
_SCHEDULER_FLAG = "--scheduler-cls"
_ADAPTIVE = "enable_adaptive_verification"


@dataclass(frozen=True)
class ExtraFlags:
    """From --vllm-arg. A case's own flags win over a config file named there, and lose to the rest."""

    config: tuple[Flag, ...] = ()
    direct: tuple[Flag, ...] = ()
    files: tuple[Path, ...] = ()
    inherited: Variables = ()
    """vLLM's and LMCache's variables in our own environment."""

    @classmethod
    def parse(cls, arguments: Sequence[str], folder: Path) -> "ExtraFlags":
        files = []

        def find(name: str) -> Path:
            files.append(folder / user_path(name))
            return files[-1]

        def locate(name: str) -> str:
            return local_folder(folder, name)

        try:
            everything = with_draft_model(parse_flags(arguments, find), locate)
            direct = with_draft_model(parse_flags(arguments, None), locate)
            _refuse(everything)
        except InputError as error:
            raise InputError(f"--vllm-arg: {error}") from None
        inherited = as_variables({name: value for name, value in os.environ.items() if is_engines(name)})
        return cls(tuple(flag for flag in everything if flag not in direct), direct, tuple(files), inherited)


def as_served(deployment: Deployment, extra: ExtraFlags, vllm: str | None = None) -> Deployment:
    """With all the flags that a weightless server gets, and the sizes that they come to.

    A size from `engine.cache` follows kvconform's rules for the release `vllm`, until a launcher asks it.
    Raises InputError for what such a server cannot honour.
    """
    notes: list[str] = []
    stated = _stated(deployment, extra, notes)
    _refuse(stated, deployment)
    direct = [flag for flag in extra.direct if not (deployment.is_probe and flag.setting in _OF_A_PROBE)]
    asked = _with_its_cache(_with_flags(deployment, merged(stated, direct)), vllm, notes)
    vetted = [(flag, vet_flag(flag)) for flag in _kept(stated, OURS_IN_A_CASE | ALWAYS_OURS, notes)]
    flags = merged(
        [one.flag for _, one in vetted if one.flag],
        _kept(direct, ALWAYS_OURS, notes),
        [flag for flag in asked.flags if flag.setting == MEMORY_FLAG],
    )
    caching, env = last_of(direct, CACHING_FLAG), _variables(deployment.env, extra.inherited, notes)
    given = {flag.setting for flag in direct}
    unsafe_flags = [flag for flag, one in vetted if one.withheld and flag.setting not in given]
    withheld = [name for flag, one in vetted if flag in unsafe_flags for name in one.withheld]
    withheld += [name for name, _ in deployment.env if name not in env and not why_left_out(name)]
    notes += [
        f"{name} is left out, because its value could name code or a file. If you trust it, give it with "
        f"{'--vllm-arg' if name.startswith('-') else 'the environment that kvconform runs in'}."
        for name in withheld
    ]
    uncovered = [*deployment.uncovered, *withheld]
    if env.pop(_RUST_FRONTEND, "0") != "0":
        uncovered.append("the Rust frontend")
    if last_of(stated, _SCHEDULER_FLAG) and _SCHEDULER_FLAG not in given:
        uncovered.append(_SCHEDULER_FLAG)
    dropped = [
        *(flag for flag in stated if is_ignored(flag.setting) or flag.setting in _NOT_PASSED_ON),
        *(flag for flag in direct if flag.setting in ALWAYS_OURS),
    ]
    if asked.cache:  # it takes effect through the cache's size
        dropped = [flag for flag in dropped if flag.setting != EXTENSIBLE_FLAG]
    overridden = {*given, *(flag.setting for flag in dropped), *dict(deployment.env).keys() - env.keys()}
    if not asked.cache_origin:
        overridden.add(UTILIZATION_FLAG)
    return replace(
        asked,
        flags=_without_adaptive_drafts(flags, notes),
        tp=asked.gpus,
        prefix_caching=caching.is_on if caching else asked.prefix_caching,
        env=as_variables(env),
        uncovered=tuple(dict.fromkeys(uncovered)),
        abbreviations=(*deployment.abbreviations, *abbreviations_in((*extra.config, *direct))),
        unvouched=tuple(
            flag.setting for flag, one in vetted if one.needs_choices and flag.setting not in given
        ),
        stated=tuple((dict(deployment.stated) | flag_hashes(dropped)).items()),
        overridden=deployment.overridden | overridden,
        notes=tuple(dict.fromkeys(notes)),
    )


def _stated(deployment: Deployment, extra: ExtraFlags, notes: list[str]) -> tuple[Flag, ...]:
    """The case's own flags with its keys as flags, over those of a config file in --vllm-arg."""
    sizes = [
        Flag(name, (str(size),)) for key, name in SIZE_FLAGS.items() if (size := getattr(deployment, key))
    ]
    # Caching is asked for only by leaving it alone: a release that turned it off by default must fail.
    caching = [] if deployment.prefix_caching else [Flag("--no-enable-prefix-caching")]
    config = [
        flag
        for flag in extra.config
        if flag.setting != SIZE_FLAGS["max_model_len"] or not deployment.num_blocks
    ]
    stated, tp = merged(config, deployment.flags, sizes, caching), deployment.tp
    if tp > 1 and not splits_over(deployment.profile.config, tp):
        notes.append(f"The layout is that of tp 1, as {tp} does not divide the model's heads.")
    elif tp > 1:
        if (flag := last_of(stated, TP_FLAG)) and flag.values != (str(tp),):
            notes.append(f"{TP_FLAG} is overridden by the case's tp.")
        stated = merged(stated, [Flag(TP_FLAG, (str(tp),))])
    return stated


def _with_flags(deployment: Deployment, flags: tuple[Flag, ...]) -> Deployment:
    sizes: Document = {
        key: size_in(flag) for key, name in SIZE_FLAGS.items() if (flag := last_of(flags, name))
    }
    changed = replace(
        deployment,
        flags=flags,
        quantization=text_of(flags, QUANTIZATION_FLAG, ""),
        extensible_cache=extensible_cache_in(flags),
        **sizes,
    )
    return replace(changed, tp=changed.gpus)


def _with_its_cache(deployment: Deployment, vllm: str | None, notes: list[str]) -> Deployment:
    if deployment.num_blocks or last_of(deployment.flags, MEMORY_FLAG):
        return replace(deployment, cache=None, cache_origin="as stated")
    if deployment.cache:
        return with_its_capacity(deployment, default_utilization(deployment, vllm))
    if last_of(deployment.flags, UTILIZATION_FLAG):
        notes.append(
            f"{UTILIZATION_FLAG} has no effect, as there is no GPU. Give {MEMORY_FLAG} or engine.cache."
        )
    return deployment


def _kept(flags: Iterable[Flag], ours: dict[str, str], notes: list[str]) -> list[Flag]:
    taken = []
    for flag in flags:
        if flag.setting not in ours:
            taken.append(flag)
        elif flag.is_on != (flag.setting in _ALREADY_ON) or flag.values:
            notes.append(f"{flag.setting} is overridden, as {ours[flag.setting]}.")
    return taken


def _without_adaptive_drafts(flags: Sequence[Flag], notes: list[str]) -> tuple[Flag, ...]:
    def turned_off(value: object) -> object:
        if value in (True, "true"):
            notes.append(
                "Adaptive verification is turned off, as it times CUDA graphs. All drafts are verified."
            )
        return False

    return with_speculation(flags, _ADAPTIVE, turned_off)


def _variables(own: Variables, inherited: Variables, notes: list[str]) -> dict[str, str]:
    for name, _ in own:
        if reason := why_left_out(name):
            notes.append(f"{name} is left out, as {reason}.")
    for name, _ in inherited:
        if name not in dict(own) and not why_left_out(name):
            notes.append(
                f"{name} is inherited from this shell. To keep it with the case, state it in engine.env."
            )
    safe = [(name, value) for name, value in own if is_safe_variable(name, value)]
    return {name: value for name, value in (*inherited, *safe) if not why_left_out(name)}


def _way_out(cause: str, deployment: Deployment | None) -> str:
    """A running server is offered only where the case would not skip there."""
    if deployment and deployment.tier and not deployment.tier.is_ample:
        return f"Leave the {cause} out."
    return f"Leave the {cause} out, or gate a running server with --vllm-url."


def _refuse(flags: Iterable[Flag], deployment: Deployment | None = None) -> None:
    for flag in flags:
        reason = _ONLY_ONE.get(flag.setting) if flag.values != ("1",) else None
        if reason := reason or _REFUSED.get(flag.setting):
            fix = _way_out("flag", deployment)
            raise InputError(f"a weightless server cannot honour {flag.setting}, as {reason}. {fix}")
