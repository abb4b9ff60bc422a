"""What `init` found, and what it assumed."""

from collections.abc import Iterable, Iterator

from kvconform.deployments.capacity import GIB, depends_on_the_default
from kvconform.deployments.deployment import MEMORY_FLAG, Deployment
from kvconform.deployments.utilization import UTILIZATION_FLAG, default_utilization
from kvconform.flags.masking import masked_flag, masked_variables
from kvconform.flags.parsing import MODEL_FLAG, TEMPLATE_FLAG, Flag, last_of, merged, parse_flags, size_in
from kvconform.flags.reserved import is_ignored
from kvconform.installation import images
from kvconform.models.hardware import DEFAULT_HARDWARE
from kvconform.models.shape import unusual_layers
from kvconform.onboarding.user_cases import DraftedCase, at_each_end, tokens_in
from kvconform.onboarding.user_deployment import UserDeployment, release_of
from kvconform.releases import GATED_VLLM, is_newer_than_our_rules
from kvconform.reports.model import Report, Table
from kvconform.support.documents import Document


def account(team: UserDeployment, cache: Document, cases: dict[str, DraftedCase]) -> Report:
    """`cases` has the team's own, each under the label of its row."""
    engine, ends = team.engine(), at_each_end(team, cache)
    described, served = engine.described, ends[0]
    router = described.router or described.routing or "round_robin"
    routing = f", routing {router}" if described.replicas > 1 else ""
    pools = f" that decode and {described.prefill_replicas} for prefill" if described.prefill_replicas else ""
    ranks = f", {served.dp} data-parallel ranks" if served.dp > 1 else ""
    rows = {
        "Model": _model(team),
        "Release": release_of(team) or "not stated",
        "Replicas": f"{described.replicas}{pools}{routing}",
        "GPUs": f"TP {served.gpus}{ranks}, on {served.hardware_name}",
        "Flags": " ".join(word for flag in _shown_flags(team) for word in flag.words),
        "Environment": " ".join(f"{name}={value}" for name, value in masked_variables(served.env).items()),
        "Length": f"{served.longest_request:,} tokens",
        "Cache": _cache(ends),
        "Tier": served.tier and served.tier.name,
        "Not covered": ", ".join(served.uncovered),
        **{label: case.account for label, case in cases.items()},
    }
    notes = [
        note for note in (*engine.deployment.notes, *served.notes) if not note.startswith(f"{MODEL_FLAG} ")
    ]
    return Report(
        f"Read {team.told.file.name} as {described.kind}."
        if team.told.file
        else "Read the deployment from its start-up log."
        if team.told.has_a_log
        else "No deployment file was given.",
        None,
        [
            Table("Found", (), [(label, text) for label, text in rows.items() if text]),
            Table("Assumed", (), [(line,) for line in _all_assumed(team, cache, cases.values())]),
            Table("On a weightless server", (), [(note,) for note in notes]),
        ],
    )


def account_as_document(team: UserDeployment, cache: Document, cases: Iterable[DraftedCase]) -> Document:
    """Return what `init --json` prints. docs/guides/your-deployment.md has its keys."""
    described, served = team.engine().described, at_each_end(team, cache)[0]
    return {
        "model": _model(team),
        "release": release_of(team),
        "replicas": described.replicas,
        "prefill_replicas": described.prefill_replicas,
        "routing": described.router or described.routing or "round_robin",
        "hardware": served.hardware_name,
        "flags": [
            f"{flag.name}={' '.join(flag.values)}" if flag.values else flag.words[0]
            for flag in _shown_flags(team)
        ],
        "env": masked_variables(served.env),
        "assumed": _all_assumed(team, cache, cases),
        "not_covered": list(served.uncovered),
    }


def _model(team: UserDeployment) -> str:
    return team.profile.name if "://" in team.model else team.model


def _shown_flags(team: UserDeployment) -> list[Flag]:
    asked = merged(team.engine().described.flags, parse_flags(team.keys.get("args", ()), None))
    return [
        masked_flag(flag)
        for flag in asked
        if flag.name not in (MODEL_FLAG, TEMPLATE_FLAG) and not is_ignored(flag.setting)
    ]


def _all_assumed(team: UserDeployment, cache: Document, cases: Iterable[DraftedCase]) -> list[str]:
    return [*team.assumed, *_assumed(team, cache), *(line for case in cases for line in case.assumed)]


def _cache(ends: list[Deployment]) -> str:
    served = ends[0]
    if served.num_blocks:
        return f"{served.num_blocks:,} blocks, as stated"
    sizes = [size_in(flag, 2**63) or 0 for one in ends if (flag := last_of(one.flags, MEMORY_FLAG))]
    memory = f"{' to '.join(f'{size / GIB:.4g}' for size in sizes)} GiB on each GPU"
    tokens = f"{' to '.join(f'{tokens_in(one):,}' for one in ends)} tokens for each engine, in "
    origin = "a guess from the hardware and the weights" if ends[1:] else served.cache_origin
    return f"{'' if unusual_layers(served.profile.config) else tokens}{memory}: {origin}"


def _assumed(team: UserDeployment, cache: Document) -> Iterator[str]:
    engine = team.engine()
    described = engine.described
    if not engine.deployment.hardware:
        yield f"The GPU is an {DEFAULT_HARDWARE}. --hardware names another."
    if described.replicas > 1 and not (described.routing or described.router):
        yield "Requests go to the replicas in turn. --routing names another way."
    if cache.get("cache") == "guess":
        yield (
            "The cache's size is not stated, so both ends of a guess are run. "
            "--startup-log or --vllm-url gives it."
        )
    if depends_on_the_default(served := at_each_end(team, cache)[0]):
        release = release_of(team)
        known = release if release and not is_newer_than_our_rules(release) else GATED_VLLM[-1]
        yield (
            f"The cache's size is for the default {UTILIZATION_FLAG} of vLLM {known}, which is "
            f"{default_utilization(served, release):g}. Each run takes the default of its own release."
        )
    if "max_model_len" in cache:
        yield f"Requests have at most {cache['max_model_len']:,} tokens, and not the model's full length."
    if described.image and not release_of(team):
        yield (
            f"The image {images.short_name(described.image)} names no release. "
            "Give `gate` the one that it holds."
        )
