"""A team's own two cases: its log under load, and a small sample of it that is served."""

from dataclasses import dataclass

from kvconform.cases.engine import GUESS_ENDS
from kvconform.deployments.capacity import spare_tokens
from kvconform.deployments.deployment import Deployment
from kvconform.deployments.step_times import default_speed
from kvconform.onboarding import sample as samples
from kvconform.onboarding.cache_size import stated_keys
from kvconform.onboarding.time_window import ServingModel, TimeWindow, stretch_of
from kvconform.onboarding.user_deployment import UserDeployment
from kvconform.records.metric_changes import FEWEST_SEEDS
from kvconform.support.documents import Document
from kvconform.traces.trace import Trace

_LENGTH_STEP = 1024
_USERS_FOR_AN_ENGINE = 16
_GENERATED = {
    "generator": "agent",
    "turns": 6,
    "prefix_tokens": 1024,
    "turn_tokens": 500,
    "reply_tokens": 100,
}


@dataclass(frozen=True)
class UserLog:
    trace: Trace
    keys: Document
    """Of a case that has it as its source."""


@dataclass(frozen=True)
class DraftedCase:
    document: Document
    account: str
    assumed: tuple[str, ...] = ()


def at_each_end(team: UserDeployment, cache: Document) -> list[Deployment]:
    """As it is served. There are two where the cache's size is a guess."""
    ends = [cache | {"cache": end} for end in GUESS_ENDS] if cache.get("cache") == "guess" else [cache]
    return list(map(team.served, ends))


def generated_load(team: UserDeployment, cache: Document) -> DraftedCase:
    users = _USERS_FOR_AN_ENGINE * team.engine().described.replicas * team.engine().deployment.dp
    document = {
        "description": "Generated agents on our own deployment. Make our log the source.",
        "kind": "trace",
        "source": _GENERATED | {"sessions": 2 * users},
        "over_length": "drop",
        "engine": team.with_keys(cache),
        "load": {"users": users, "think_s": 1, "replies": "reused", **team.told.load_keys},
    }
    return DraftedCase(
        document, f"{users} generated users", ("The traffic is generated. -i FILE gives your log.",)
    )


def logged_load(team: UserDeployment, cache: Document, log: UserLog, minutes: float) -> DraftedCase:
    ends, trace, asked = at_each_end(team, cache), log.trace, team.engine()
    served, engines = ends[-1], asked.described.replicas * asked.deployment.dp
    speed = default_speed(served)
    step_ms = speed.step_ms + (speed.experts.read_ms * speed.experts.share if speed.experts else 0)
    users = None if trace.arrivals[-1] > trace.arrivals[0] else _USERS_FOR_AN_ENGINE * engines
    room = engines * max(tokens_in(served), served.tier_tokens or 0)
    serving = ServingModel(engines, step_ms / 1000, users, served.longest_request, room)
    stretch = stretch_of(trace, serving, 60 * minutes / (FEWEST_SEEDS * len(ends)))
    is_whole = stretch.requests == len(trace)
    load = {"users": users, "warmup": stretch.warmup, **team.told.load_keys}
    document = {
        "description": f"{'All' if is_whole else 'A time window'} of our log, on our own deployment.",
        "kind": "trace",
        **log.keys,
        **({} if is_whole else {"window": {"skip": stretch.skip, "requests": stretch.requests}}),
        "over_length": "drop",
        "engine": team.with_keys(cache),
        "load": {key: value for key, value in load.items() if value},
    }
    assumed = [f"The log has no times, so {users} users send it. Set load.users."] if users else []
    if not stretch.fills_the_caches:
        assumed.append("The warm-up ends before the caches are full. A larger --minutes gives a longer one.")
    return DraftedCase(document, _account(trace, stretch, serving, minutes), tuple(assumed))


def _account(trace: Trace, stretch: TimeWindow, serving: ServingModel, minutes: float) -> str:
    part = slice(stretch.skip, stretch.skip + stretch.requests)
    dropped = int((~trace.fits(serving.longest)[part]).sum())
    over = (
        f" {dropped:,} of them are over the length of {serving.longest:,} tokens, and are left out."
        * bool(dropped)
    )
    if stretch.requests == len(trace):
        return f"all {len(trace):,} requests{'' if serving.users else ', at their own times'}.{over}"
    start, end = (trace.arrivals[part][[0, -1]] - trace.arrivals[0]) / 60
    when = "" if serving.users else f", from minute {start:.1f} to {end:.1f}"
    return (
        f"requests {stretch.skip + 1:,} to {part.stop:,} of {len(trace):,}{when}: "
        f"as much as a gate runs in about {minutes:g} minutes (--minutes). The first {stretch.warmup:,} "
        f"are a warm-up. The others have an ideal hit rate of {stretch.ideal_rates[1]:.1%}, and the log "
        f"has {samples.ideal_rate(trace):.1%}.{over}"
    )


def tokens_in(served: Deployment) -> int:
    if served.num_blocks:
        return served.num_blocks * (served.block_size or 16) * served.context_shards
    return served.cache_tokens


def served_sample(team: UserDeployment, cache: Document, log: UserLog, most_requests: int) -> DraftedCase:
    served, trace, replicas = at_each_end(team, cache)[0], log.trace, team.engine().described.replicas
    sample = samples.fair_sample(trace, min(most_requests, samples.MOST_REQUESTS), served.longest_request)
    longest = int((sample.trace.input_lengths + sample.trace.output_lengths).max())
    length = min(-(-longest // _LENGTH_STEP) * _LENGTH_STEP, served.longest_request)
    whole, least = replicas * tokens_in(served), 2 * length + spare_tokens(served)
    scaled = samples.scaled_cache_tokens(whole, trace, sample.trace)
    sizes = stated_keys(team.engine().deployment, max(scaled, least)) | {"max_model_len": length}
    document = {
        "description": (
            "Whole sessions of our log, one request at a time, in a cache that is scaled to match."
        ),
        "kind": "trace",
        "cost": "advisory",
        **log.keys,
        **({"window": sample.window} if sample.window else {}),
        "over_length": "drop",
        "engine": team.with_keys(sizes),
    }
    if served.tier and served.tier_tokens:
        tier_tokens = samples.scaled_cache_tokens(replicas * served.tier_tokens, trace, sample.trace)
        document[served.tier.kind.key] = {"num_tokens": max(tier_tokens, least)}
    raised = ", and raised to hold its longest request" if scaled < least else ""
    return DraftedCase(
        document,
        f"it has {len(sample.trace):,} of {len(trace):,} requests. Its ideal hit rate is "
        f"{samples.ideal_rate(sample.trace):.1%}, and the whole trace's is {samples.ideal_rate(trace):.1%}. "
        f"Its cache holds {max(scaled, least):,} tokens, scaled from {whole:,}{raised}.",
    )
