"""Drafts the user's two cases: the log as a simulated load, and a small sample of it for a server."""

from dataclasses import dataclass

from kvconform.cases.engine import GUESS_ENDS
from kvconform.deployments.capacity import spare_tokens
from kvconform.deployments.deployment import Deployment
from kvconform.deployments.step_times import default_step_times
from kvconform.models.shape import non_full_attention_kind
from kvconform.onboarding import sample as samples
from kvconform.onboarding.cache_size import cache_size_args
from kvconform.onboarding.gate_time import ServingModel, gate_seconds, load_budget_s
from kvconform.onboarding.time_window import TimeWindow, choose_time_window
from kvconform.onboarding.user_deployment import UserDeployment
from kvconform.support.documents import Document
from kvconform.support.wording import duration_text
from kvconform.tokenization.sources import TraceSource
from kvconform.traces.trace import Trace

_LENGTH_STEP = 1024
_USERS_PER_ENGINE = 16
_SAMPLE_OUTPUT_TOKENS = 16
_GENERATED = {
    "generator": "agent",
    "turns": 6,
    "prefix_tokens": 1024,
    "turn_tokens": 500,
    "reply_tokens": 100,
}


@dataclass(frozen=True)
class UserLog:
    """The user's request log, as a trace and as the keys with which a case reads it."""

    trace: Trace
    keys: Document
    """The `source` key, and any `api` and `chat_template`, of a case that reads this log."""
    source: TraceSource


@dataclass(frozen=True)
class DraftedCase:
    """A case that `init` will write, with its row in the summary and what was assumed for it."""

    document: Document
    summary: str
    assumed: tuple[str, ...] = ()
    gate_time: str = ""
    """How long a gate with this case takes, if that was estimated."""


def deployments_per_cache_size(user_deployment: UserDeployment, cache: Document) -> list[Deployment]:
    """Return the deployment as it is served: once, or at the low and the high end of a guessed cache size."""
    deployments = [cache | {"cache": end} for end in GUESS_ENDS] if cache.get("cache") == "guess" else [cache]
    return list(map(user_deployment.served, deployments))


def draft_generated_load(user_deployment: UserDeployment, cache: Document) -> DraftedCase:
    """Return a case that runs generated agent traffic on the user's deployment, for a user with no log."""
    users = (
        _USERS_PER_ENGINE
        * user_deployment.engine().described.replicas
        * user_deployment.engine().deployment.dp
    )
    document = {
        "description": "Generated agent traffic on your deployment. Replace the source with your log.",
        "kind": "trace",
        "source": _GENERATED | {"sessions": 2 * users},
        "over_length": "drop",
        "engine": user_deployment.with_keys(cache),
        "load": {"users": users, "think_s": 1, "replies": "reused", **user_deployment.options.load_keys},
    }
    return DraftedCase(
        document,
        f"{users} generated users",
        ("The traffic is generated. To use your own, give a log with -i FILE.",),
    )


def draft_logged_load(
    user_deployment: UserDeployment, cache: Document, log: UserLog, minutes: float
) -> DraftedCase:
    """Return a case that simulates as much of the user's log as a gate can run in about `minutes`."""
    deployments = deployments_per_cache_size(user_deployment, cache)
    trace = log.trace
    engine = user_deployment.engine()
    served = deployments[-1]
    engines = engine.described.replicas * engine.deployment.dp
    speed = default_step_times(served)
    step_ms = speed.step_ms + (speed.experts.read_ms * speed.experts.share if speed.experts else 0)
    users = None if trace.arrivals[-1] > trace.arrivals[0] else _USERS_PER_ENGINE * engines
    total_capacity = engines * max(cache_capacity_tokens(served), served.tier_tokens or 0)
    is_hybrid = bool(non_full_attention_kind(served.profile.config))
    serving = ServingModel(
        engines,
        step_ms / 1000,
        users,
        served.longest_request,
        total_capacity,
        bool(served.connector),
        is_hybrid,
    )
    window = choose_time_window(trace, serving, load_budget_s(minutes) / len(deployments))
    is_whole = window.requests == len(trace)
    load = {"users": users, "warmup": window.warmup, **user_deployment.options.load_keys}
    document = {
        "description": f"{'All' if is_whole else 'A time window'} of your log, on your deployment.",
        "kind": "trace",
        **log.keys,
        **({} if is_whole else {"window": {"skip": window.skip, "requests": window.requests}}),
        "over_length": "drop",
        "engine": user_deployment.with_keys(cache),
        "load": {key: value for key, value in load.items() if value},
    }
    assumed = []
    if users:
        assumed.append(
            f"The log has no times, so {users} concurrent users send it. "
            "Set your own number as load.users in own-load.yaml."
        )
    if not window.warmup_fills_caches:
        assumed.append("The warm-up ends before the caches are full. Raise --minutes for a longer warm-up.")
    alike, different = map(duration_text, gate_seconds(window.run_s * len(deployments)))
    gate_time = f"about {alike} on two cores"
    if different != alike:
        gate_time += f", or {different} or more if the releases differ on this traffic"
    return DraftedCase(document, _describe_traffic(trace, window, serving), tuple(assumed), gate_time)


def _describe_traffic(trace: Trace, window: TimeWindow, serving: ServingModel) -> str:
    """Return the summary's row that says which of the log's requests the simulated case sends."""
    part = slice(window.skip, window.skip + window.requests)
    dropped = int((~trace.fits(serving.max_model_len)[part]).sum())
    dropped_note = ""
    if dropped:
        dropped_note = (
            f" {dropped:,} of the requests are over the length of {serving.max_model_len:,} tokens, "
            "and are left out."
        )
    if window.requests == len(trace):
        timing = "" if serving.users else ", at their original arrival times"
        return f"all {len(trace):,} requests{timing}.{dropped_note}"
    start, end = (trace.arrivals[part][[0, -1]] - trace.arrivals[0]) / 60
    when = "" if serving.users else f", from minute {start:.1f} to {end:.1f}"
    counted = "They"
    if window.warmup:
        counted = f"The first {window.warmup:,} are a warm-up. The others"
    return (
        f"requests {window.skip + 1:,} to {part.stop:,} of {len(trace):,}{when}: "
        f"as much as a gate runs within --minutes. {counted} "
        f"have an ideal hit rate of {window.ideal_rates[1]:.1%}, and the log "
        f"has {samples.ideal_hit_rate(trace):.1%}.{dropped_note}"
    )


def cache_capacity_tokens(served: Deployment) -> int:
    """Return the number of tokens that one engine's GPU KV cache holds."""
    if served.num_blocks:
        return served.num_blocks * (served.block_size or 16) * served.context_shards
    return served.cache_tokens


def draft_served_sample(
    user_deployment: UserDeployment, cache: Document, log: UserLog, max_requests: int
) -> DraftedCase:
    """Return a case that sends a sample of the user's log to a server, with a cache scaled to match."""
    served = deployments_per_cache_size(user_deployment, cache)[0]
    trace = log.trace
    # Decoding takes most of a server's time, and no prompt can hit an output that the log does not have.
    has_replies = bool(trace.tokens and trace.tokens.replies.any())
    shortens_outputs = not has_replies and trace.output_lengths.mean() > _SAMPLE_OUTPUT_TOKENS
    if shortens_outputs:
        trace = trace.with_output_length(_SAMPLE_OUTPUT_TOKENS)
    replicas = user_deployment.engine().described.replicas
    sample = samples.fair_sample(
        trace, min(max_requests, samples.MAX_SAMPLE_REQUESTS), served.longest_request
    )
    longest = int((sample.trace.input_lengths + sample.trace.output_lengths).max())
    length = min(-(-longest // _LENGTH_STEP) * _LENGTH_STEP, served.longest_request)
    full_size = replicas * cache_capacity_tokens(served)
    min_size = 2 * length + spare_tokens(served)
    scaled = samples.scaled_cache_tokens(full_size, trace, sample.trace)
    sizes = cache_size_args(user_deployment.engine().deployment, max(scaled, min_size)) | {
        "max_model_len": length
    }
    document = {
        "description": (
            "Whole sessions of your log, one request at a time, in a cache that is scaled to match."
        ),
        "kind": "trace",
        "cost": "advisory",
        **log.keys,
        **({"window": sample.window} if sample.window else {}),
        **({"output_tokens": _SAMPLE_OUTPUT_TOKENS} if shortens_outputs else {}),
        "over_length": "drop",
        "engine": user_deployment.with_keys(sizes),
    }
    if served.connector and served.tier_tokens:
        tier_tokens = samples.scaled_cache_tokens(replicas * served.tier_tokens, trace, sample.trace)
        document[served.connector.kind.key] = {"num_tokens": max(tier_tokens, min_size)}
    summary = _describe_sample(sample.trace, trace) + _describe_sample_cache(full_size, scaled, min_size)
    if shortens_outputs:
        summary += f" Each of its outputs has {_SAMPLE_OUTPUT_TOKENS} tokens."
    return DraftedCase(document, summary)


def _describe_sample(sample: Trace, trace: Trace) -> str:
    rate = samples.ideal_hit_rate(sample)
    if len(sample) == len(trace):
        return f"all {len(trace):,} requests. Their ideal hit rate is {rate:.1%}."
    return (
        f"{len(sample):,} of {len(trace):,} requests. Its ideal hit rate is {rate:.1%}, and the whole "
        f"trace's is {samples.ideal_hit_rate(trace):.1%}."
    )


def _describe_sample_cache(full_size: int, scaled_size: int, min_size: int) -> str:
    """Return a sentence on how the sample's cache differs from the deployment's, or "" if it does not."""
    size = max(scaled_size, min_size)
    if size == full_size:
        return ""
    if size > full_size:
        return f" Its cache holds {size:,} tokens, raised from {full_size:,} to hold its longest request."
    raised = ", and raised to hold its longest request" if scaled_size < min_size else ""
    return f" Its cache holds {size:,} tokens, scaled from {full_size:,}{raised}."
