"""Which of a team's serve flags a weightless server takes. docs/cases.md lists the others."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kvconform.deployments.deployment import CACHING_FLAG, SIZE_FLAGS, TP_FLAG, Deployment
from kvconform.errors import InputError
from kvconform.flags.parsing import (
    Flag,
    last_of,
    local_folder,
    merged,
    parse_flags,
    size_in,
    with_draft_model,
)
from kvconform.layout import tier_name
from kvconform.models.shape import has_only_windows, is_simple, splits_over, unusual_layers
from kvconform.support.documents import Document
from kvconform.support.files import user_path


def _because(reason: str, names: str) -> dict[str, str]:
    return {f"--{name}": reason for name in names.split()}


_ALWAYS_OURS = {
    **_because("kvconform chooses the address", "host port uds root-path api-key grpc enable-ssl-refresh"),
    **_because(
        "kvconform chooses the address", "ssl-keyfile ssl-certfile ssl-ca-certs ssl-cert-reqs ssl-ciphers"
    ),
    **_because("the profile is the model", "model served-model-name"),
    **_because("one process stands for every GPU", "distributed-executor-backend api-server-count headless"),
    **_because("one process stands for every GPU", "nnodes node-rank master-addr master-port"),
    **_because(
        "all ranks run on this machine, behind one balancer",
        "data-parallel-size-local data-parallel-rank data-parallel-start-rank data-parallel-address "
        "data-parallel-rpc-port data-parallel-backend data-parallel-hybrid-lb data-parallel-external-lb",
    ),
}
_OURS_IN_A_CASE = {
    **_because(
        "the profile is the model",
        "tokenizer revision tokenizer-revision code-revision hf-config-path hf-token config-format "
        "tokenizer-mode skip-tokenizer-init trust-remote-code",
    ),
    **_because("kvconform brings its own", "scheduler-cls worker-cls worker-extension-cls lora-modules"),
    **_because(
        "the checks read the usage, the metrics and the log",
        "enable-prompt-tokens-details disable-log-stats log-config-file",
    ),
    **_because(
        "there are no weights or kernels",
        "enforce-eager load-format download-dir model-loader-extra-config compilation-config device "
        "quantization attention-backend",
    ),
    **_because(
        "it names a file, code or an address outside the case",
        "chat-template middleware tool-parser-plugin reasoning-parser-plugin logits-processors "
        "io-processor-plugin tool-server allowed-local-media-path otlp-traces-endpoint "
        "collect-detailed-traces kv-events-config profiler-config",
    ),
}
_ALREADY_ON = ("--enforce-eager", "--enable-prompt-tokens-details")
_REFUSED_IN_A_CASE = {
    **_because(
        "its only connectors are those of a case's `lmcache` and `offload` keys",
        "kv-transfer-config ec-transfer-config",
    ),
    **_because("only a case's own flags, or its `offload` key, can ask for a tier", "kv-offloading-size"),
}
_REFUSED_WITH_A_TIER = _because("the KV that is held for a tier has no drafts", "speculative-config")
_ONLY_ONE = {
    **_because("each engine runs in one process", "pipeline-parallel-size"),
    **_because("only a case's own flags, or its `dp` key, can ask for ranks", "data-parallel-size"),
}
_NO_EFFECT = _because(
    "there is no GPU. Give --kv-cache-memory-bytes or engine.num_blocks", "gpu-memory-utilization"
)
_OF_A_PROBE = (SIZE_FLAGS["num_blocks"], SIZE_FLAGS["max_model_len"])
_KNOWN = [*_ALWAYS_OURS, *_OURS_IN_A_CASE, *_REFUSED_IN_A_CASE, *_ONLY_ONE, *SIZE_FLAGS.values()]


@dataclass(frozen=True)
class ExtraFlags:
    """From --vllm-arg. A case's own flags win over a config file named there, and lose to the rest."""

    config: tuple[Flag, ...] = ()
    direct: tuple[Flag, ...] = ()
    files: tuple[Path, ...] = ()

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
            extra = cls(tuple(flag for flag in everything if flag not in direct), direct, tuple(files))
            _refuse(map(_in_full, everything), _REFUSED_IN_A_CASE)
        except InputError as error:
            raise InputError(f"--vllm-arg: {error}") from None
        return extra


def as_served(deployment: Deployment, extra: ExtraFlags) -> Deployment:
    """With all the flags that a weightless server gets, and the sizes that they come to.

    Raises InputError for what such a server cannot honour.
    """
    _refuse_misrepresented(deployment)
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
    stated = merged(map(_in_full, config), map(_in_full, deployment.flags), sizes, caching)
    _refuse(stated, _REFUSED_IN_A_CASE | (_REFUSED_WITH_A_TIER if deployment.tier else {}), deployment)
    notes = []
    if deployment.tp > 1 and (reason := _why_tp_is_one(deployment)):
        notes.append(f"The layout is that of tp 1, as {reason}.")
    elif deployment.tp > 1:
        if (flag := last_of(stated, TP_FLAG)) and flag.values != (str(deployment.tp),):
            notes.append(f"{TP_FLAG} is overridden by the case's tp.")
        stated = merged(stated, [Flag(TP_FLAG, (str(deployment.tp),))])

    def kept(flags: Iterable[Flag], ours: dict[str, str]) -> list[Flag]:
        taken = []
        for flag in flags:
            if flag.setting in _NO_EFFECT:
                notes.append(f"{flag.setting} has no effect, as {_NO_EFFECT[flag.setting]}.")
            if flag.setting not in ours:
                taken.append(flag)
            elif flag.is_on != (flag.setting in _ALREADY_ON) or flag.values:
                notes.append(f"{flag.setting} is overridden, as {ours[flag.setting]}.")
        return taken

    direct = [
        flag
        for flag in map(_in_full, extra.direct)
        if not (deployment.is_probe and flag.setting in _OF_A_PROBE)
    ]
    flags = merged(kept(stated, _OURS_IN_A_CASE | _ALWAYS_OURS), kept(direct, _ALWAYS_OURS))
    changed: Document = {
        key: size_in(flag) for key, name in SIZE_FLAGS.items() if (flag := last_of(flags, name))
    }
    if flag := last_of(direct, CACHING_FLAG):
        changed["prefix_caching"] = flag.is_on
    return replace(deployment, flags=flags, notes=tuple(dict.fromkeys(notes)), **changed)


def _refuse_misrepresented(deployment: Deployment) -> None:
    config, tier = deployment.profile.config, deployment.tier
    if tier and not (is_simple(config) or (tier.kind.holds_windows and has_only_windows(config))):
        kind = unusual_layers(config) or "multi-head latent attention (MLA)"
        can_hold = "full and sliding-window" if tier.kind.holds_windows else "full"
        raise InputError(
            f"{deployment.profile.name} has {kind}, and for {tier_name(tier.kind.key)} a weightless server "
            f"holds the KV of {can_hold} attention only. {_way_out('tier', deployment)}"
        )


def _why_tp_is_one(deployment: Deployment) -> str | None:
    if deployment.tier:
        return "one worker holds the KV for a second tier"
    is_even = splits_over(deployment.profile.config, deployment.tp)
    return None if is_even else f"{deployment.tp} does not divide the model's heads"


def _in_full(flag: Flag) -> Flag:
    """vLLM takes any start of a name that only one flag has."""
    if flag.setting in _KNOWN or not flag.setting.startswith("--"):
        return flag
    fitting = [name for name in _KNOWN if name.startswith(flag.setting)]
    if len(fitting) != 1:
        return flag
    return Flag(flag.name.replace(flag.setting[2:], fitting[0][2:], 1), flag.values, flag.is_false)


def _way_out(cause: str, deployment: Deployment | None) -> str:
    """A running server is offered only where the case would not skip there."""
    if deployment and deployment.tier and not deployment.tier.is_ample:
        return f"Leave the {cause} out."
    return f"Leave the {cause} out, or gate a running server with --vllm-url."


def _refuse(flags: Iterable[Flag], reasons: dict[str, str], deployment: Deployment | None = None) -> None:
    for flag in flags:
        reason = _ONLY_ONE.get(flag.setting) if flag.values != ("1",) else None
        if reason := reason or reasons.get(flag.setting):
            fix = _way_out("flag", deployment)
            raise InputError(f"a weightless server cannot honour {flag.setting}, as {reason}. {fix}")
