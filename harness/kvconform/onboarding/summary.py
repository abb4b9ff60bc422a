"""The summary that `init` prints: what it found in the deployment, and what it assumed."""

from collections.abc import Iterable, Iterator

from kvconform.cases.engine import EngineKey, parse_load
from kvconform.deployments.capacity import GIB, depends_on_default_utilization
from kvconform.deployments.deployment import MEMORY_FLAG, Deployment
from kvconform.deployments.files.fleet import DescribedDeployment
from kvconform.deployments.utilization import UTILIZATION_FLAG, default_utilization
from kvconform.flags.masking import mask_flag, mask_variables
from kvconform.flags.parsing import (
    MODEL_FLAG,
    TEMPLATE_FLAG,
    Flag,
    last_flag,
    merge_flags,
    parse_flags,
    parse_size_flag,
)
from kvconform.flags.reserved import is_ignored
from kvconform.installation import images
from kvconform.models.hardware import DEFAULT_HARDWARE
from kvconform.models.shape import non_full_attention_kind
from kvconform.onboarding.user_cases import DraftedCase, cache_capacity_tokens, deployments_per_cache_size
from kvconform.onboarding.user_deployment import UserDeployment, release_of
from kvconform.releases import TESTED_VLLM, is_newer_than_known_rules
from kvconform.reports.model import Report, Table
from kvconform.support.documents import Document


def summary_report(user_deployment: UserDeployment, cache: Document, cases: dict[str, DraftedCase]) -> Report:
    """Return the report of what `init` found and assumed. `cases` maps a row's label to a drafted case."""
    engine = user_deployment.engine()
    deployments = deployments_per_cache_size(user_deployment, cache)
    described = engine.described
    served = deployments[0]
    router = described.router or described.routing or "round_robin"
    routing = f", routing {router}" if described.replicas > 1 else ""
    pools = f" for decode and {described.prefill_replicas} for prefill" if described.prefill_replicas else ""
    rows = {
        "Model": _model_name(user_deployment),
        "Release": release_of(user_deployment) or "not stated",
        "Replicas": f"{described.replicas}{pools}{routing}",
        "GPUs": _describe_gpus(served)
        + (f" for prefill, and {_describe_gpus(served.decode)} for decode" if served.decode else ""),
        "Flags": " ".join(word for flag in _shown_flags(user_deployment, described) for word in flag.words),
        "Decode flags": " ".join(
            word for flag in _shown_flags(user_deployment, described.decode) for word in flag.words
        )
        if described.decode
        else None,
        "Environment": " ".join(f"{name}={value}" for name, value in mask_variables(served.env).items()),
        "Max length": f"{served.longest_request:,} tokens",
        "Cache": _describe_cache(deployments),
        "KV connector": served.connector and served.connector.name + _describe_sharing(engine),
        "Not covered": ", ".join(served.uncovered),
        **{label: case.summary for label, case in cases.items()},
        "Gate time": next((case.gate_time for case in cases.values() if case.gate_time), None),
    }
    notes = [
        note for note in (*engine.deployment.notes, *served.notes) if not note.startswith(f"{MODEL_FLAG} ")
    ]
    if user_deployment.options.file:
        headline = f"Read {user_deployment.options.file.name} as {described.kind}."
    elif user_deployment.options.has_startup_log:
        headline = "Read the deployment from its start-up log."
    else:
        headline = "No deployment file was given."
    return Report(
        headline,
        None,
        [
            Table("Found", (), [(label, text) for label, text in rows.items() if text]),
            Table(
                "Assumed", (), [(line,) for line in _all_assumptions(user_deployment, cache, cases.values())]
            ),
            Table("On a weightless server", (), [(note,) for note in notes]),
        ],
    )


def summary_document(
    user_deployment: UserDeployment, cache: Document, cases: Iterable[DraftedCase]
) -> Document:
    """Return what `init --json` prints. docs/guides/your-deployment.md has its keys."""
    described = user_deployment.engine().described
    served = deployments_per_cache_size(user_deployment, cache)[0]
    return {
        "model": _model_name(user_deployment),
        "release": release_of(user_deployment),
        "replicas": described.replicas,
        "prefill_replicas": described.prefill_replicas,
        "routing": described.router or described.routing or "round_robin",
        "hardware": served.hardware_name,
        "flags": _flag_texts(_shown_flags(user_deployment, described)),
        **(
            {"decode_flags": _flag_texts(_shown_flags(user_deployment, described.decode))}
            if described.decode
            else {}
        ),
        "env": mask_variables(served.env),
        "assumed": _all_assumptions(user_deployment, cache, cases),
        "not_covered": list(served.uncovered),
    }


def _model_name(user_deployment: UserDeployment) -> str:
    """Return the model's name, or the profile's if the model is a URL, which may be private."""
    return user_deployment.profile.name if "://" in user_deployment.model else user_deployment.model


def _describe_gpus(pool: Deployment) -> str:
    stages = f", {pool.stages} pipeline stages" if pool.stages > 1 else ""
    ranks = f", {pool.dp} data-parallel ranks" if pool.dp > 1 else ""
    return f"TP {pool.gpus}{stages}{ranks}, on {pool.hardware_name}"


def _describe_sharing(engine: EngineKey) -> str:
    connector = engine.deployment.connector
    if not (connector and connector.can_be_shared and engine.described.replicas > 1):
        return ""
    return (
        ", shared by the replicas"
        if parse_load({"load": {}}, engine).shared_tier
        else ", one for each replica"
    )


def _flag_texts(flags: list[Flag]) -> list[str]:
    return [f"{flag.name}={' '.join(flag.values)}" if flag.values else flag.words[0] for flag in flags]


def _shown_flags(user_deployment: UserDeployment, pool: DescribedDeployment) -> list[Flag]:
    """Return a pool's serve flags to show in the summary, with private values masked."""
    flags = merge_flags(pool.flags, parse_flags(user_deployment.engine_keys.get("args", ()), None))
    return [
        mask_flag(flag)
        for flag in flags
        if flag.name not in (MODEL_FLAG, TEMPLATE_FLAG) and not is_ignored(flag.setting)
    ]


def _all_assumptions(
    user_deployment: UserDeployment, cache: Document, cases: Iterable[DraftedCase]
) -> list[str]:
    return [
        *user_deployment.assumed,
        *_deployment_assumptions(user_deployment, cache),
        *(line for case in cases for line in case.assumed),
    ]


def _describe_cache(deployments: list[Deployment]) -> str:
    """Return the size of the KV cache and where it is from, as a range if it is a guess."""
    served = deployments[0]
    if served.num_blocks:
        return f"{served.num_blocks:,} blocks, as stated"
    flags = filter(None, (last_flag(deployment.flags, MEMORY_FLAG) for deployment in deployments))
    gib = _range_text(f"{(parse_size_flag(flag, 2**63) or 0) / GIB:.4g}" for flag in flags)
    tokens = _range_text(f"{cache_capacity_tokens(deployment):,}" for deployment in deployments)
    origin = "a guess from the hardware and the weights" if len(deployments) > 1 else served.cache_origin
    if non_full_attention_kind(served.profile.config):
        return f"{gib} GiB on each GPU: {origin}"
    return f"{tokens} tokens for each engine, in {gib} GiB on each GPU: {origin}"


def _range_text(values: Iterable[str]) -> str:
    """Return "A to B", or only "A" if both ends are equal."""
    return " to ".join(dict.fromkeys(values))


def _deployment_assumptions(user_deployment: UserDeployment, cache: Document) -> Iterator[str]:
    """Yield a sentence for each assumption about the GPU, the routing, the cache and the release."""
    engine = user_deployment.engine()
    described = engine.described
    if not engine.deployment.hardware:
        yield f"The GPU is an {DEFAULT_HARDWARE}. Name another with --hardware."
    if described.replicas > 1 and not (described.routing or described.router):
        yield "Requests are routed to the replicas round robin. Choose another policy with --routing."
    if cache.get("cache") == "guess":
        yield (
            "The KV cache's size is not stated, so the cases run with both a low and a high guess. "
            "Give the real size with --startup-log or --vllm-url."
        )
    served = deployments_per_cache_size(user_deployment, cache)[0]
    if depends_on_default_utilization(served):
        release = release_of(user_deployment)
        known = release if release and not is_newer_than_known_rules(release) else TESTED_VLLM[-1]
        yield (
            f"The cache's size is for the default {UTILIZATION_FLAG} of vLLM {known}, which is "
            f"{default_utilization(served, release):g}. Each run takes the default of its own release."
        )
    if "max_model_len" in cache:
        yield (
            f"Requests have at most {cache['max_model_len']:,} tokens, which is less than the model's full "
            "length. Set another limit with --vllm-arg=--max-model-len=N."
        )
    if described.image and not release_of(user_deployment):
        yield (
            f"The image {images.short_name(described.image)} names no release. "
            "Give `kvconform gate` the version of vLLM that is in the image."
        )
