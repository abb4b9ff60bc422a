"""From a server's replies, log and metrics to an observation."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from kvconform.cases.request_bodies import SendOptions
from kvconform.clients.metrics import COUNTERS, Metrics
from kvconform.engines.logs import EngineLog, RequestId
from kvconform.engines.replies import Reply
from kvconform.engines.target import Target, lacking, out_of_reach
from kvconform.layout import Layout
from kvconform.measuring.observation import Observation, ObservationPart, local_hit, why_kv_is_unchecked
from kvconform.traces.trace import Trace
from kvconform.weightless.protocol import EngineTotals, RequestResult

T = TypeVar("T")


@dataclass(frozen=True)
class Exchange:
    """One request and its reply, with the client's times."""

    directions: SendOptions
    reply: Reply
    sent_s: float
    first_token_s: float
    end_s: float


@dataclass(frozen=True)
class RawPass:
    """All that a server said during one pass of requests."""

    name: str
    salt: str
    exchanges: Sequence[Exchange]
    before: Metrics
    after: Metrics
    log: EngineLog
    had_other_traffic: bool


def request_id(pass_name: str, index: int) -> str:
    return f"{pass_name}n{index}"


def observation_of(raw: RawPass, target: Target, trace: Trace | None) -> Observation:
    layout, exchanges = target.layout, raw.exchanges
    ranks = [str(rank) for rank in range(layout.ranks)]
    is_pinned = all(one.directions.rank is not None for one in exchanges)
    is_by_rank = layout.ranks > 1 and is_pinned and raw.after.engines == set(ranks)
    requests = list(_results(raw, target, trace, knows_ranks=is_by_rank or layout.ranks == 1))
    engines = []
    for number, rank in enumerate(ranks if is_by_rank else [None]):
        grown = raw.after.of_engine(rank).since(raw.before.of_engine(rank))
        fallen = (f"{COUNTERS[key][0]} fell by {-count:,}" for key, count in grown.items() if count < 0)
        engines.append(
            EngineTotals(
                counters=grown,
                negative_counter=next(fallen, None),
                may_evict_from_s=_when_full([one for one in requests if one.engine == number], layout),
            )
        )
    asked_tier = target.started_as.tier if target.started_as else None
    tier = asked_tier or (target.tier.rules if target.tier else None)
    return Observation(
        layout=layout,
        requests=requests,
        engines=engines,
        per_request=[one.reply.hit for one in exchanges],
        unmeasured=dict(_reasons(raw, target)),
        sent=trace,
        had_other_traffic=raw.had_other_traffic,
        is_layout_assumed=bool(layout.unknowns) and not target.is_ours,
        tier_counts_the_last_token=tier is not None and tier.counts_the_last_token,
        pass_name=raw.name,
        salt=raw.salt,
        prompt_ids=[one.reply.prompt_ids for one in exchanges],
    )


def _results(raw: RawPass, target: Target, trace: Trace | None, knows_ranks: bool) -> Iterator[RequestResult]:
    def by_request(logged: Mapping[RequestId, T]) -> list[T | None]:
        found = {str(key).partition(raw.name)[2].partition("-")[0]: value for key, value in logged.items()}
        return [found.get(request_id("", index)) for index in range(len(raw.exchanges))]

    log = raw.log
    logged = by_request(log.starts), by_request(log.kv_checks), by_request(log.external_hits)
    for index, (one, starts, kv_check, external) in enumerate(zip(raw.exchanges, *logged, strict=True)):
        reply = one.reply
        asked = reply.completion_tokens if trace is None else int(trace.output_lengths[index])
        if one.directions.api == "messages" and not target.weightless:  # this API cannot make a model go on
            asked = min(asked, reply.completion_tokens)
        result = RequestResult(
            index=index,
            engine=(one.directions.rank or 0) % target.layout.ranks if knows_ranks else None,
            sent_s=one.sent_s,
            first_token_s=one.first_token_s,
            end_s=one.end_s,
            asked_tokens=asked,
            output_tokens=reply.completion_tokens,
            reported_prompt_tokens=reply.prompt_tokens,
            reported_hit=reply.hit,
            external_hit=None if target.tier else 0,
        )
        if reply.by_tier:
            result.external_hit, result.found_in_tier = reply.hit - reply.own_hit, reply.by_tier.external
        # With such a tier, the reply's split is taken from the counters, so it could never contradict them.
        if external is not None and target.has_a_tier_in_the_engine:
            # Older releases count the last token of a whole prompt as fetched, and leave it out of the usage.
            has_the_last_token = reply.own_hit + external == reply.prompt_tokens == reply.hit + 1
            result.external_hit = external - 1 if has_the_last_token else external
        if starts:
            result.starts, result.prompt_tokens = len(starts), starts[0].prompt_tokens
            result.hit = starts[0].computed_tokens
        if kv_check:
            result.kv_checked_tokens, result.wrong_kv = kv_check
        yield result


def _when_full(requests: list[RequestResult], layout: Layout) -> float | None:
    """Return when the request was sent with which one engine's requests may fill its cache."""
    unused = layout.usable_tokens
    for one in sorted(requests, key=lambda one: one.sent_s):
        reused = 0 if one.external_hit is None else local_hit(one)
        # A request's last block is partly empty, and speculative tokens may take another.
        unused -= (one.reported_prompt_tokens or 0) - reused + one.output_tokens + 2 * layout.block_size
        if unused <= 0:
            return one.sent_s
    return None


def _reasons(raw: RawPass, target: Target) -> Iterator[tuple[ObservationPart, Exception]]:
    """Yield each part that the server did not show, with the reason and the fix."""
    replies, grown = [one.reply for one in raw.exchanges], raw.after.since(raw.before)
    # Null details mean a miss only if some reply has details, or if the counters saw no hit either.
    may_have_hit = grown.get("hits", 1) + grown.get("external_hits", 0)
    if may_have_hit and all(reply.cached_tokens is None for reply in replies):
        fix = "Start vLLM with --enable-prompt-tokens-details."
        yield ObservationPart.HITS, lacking(target, "the usage has no prompt_tokens_details", fix)
    elif not target.tier and grown.get("external_queries"):
        fix = "If it is LMCache, give --lmcache VERSION."
        yield ObservationPart.HITS, lacking(target, "the server has a KV connector", fix)
    if target.tier and not all(reply.by_tier for reply in replies):
        fix = "It takes the LMCacheMPConnector of a release that reports them."
        yield ObservationPart.HITS_BY_TIER, out_of_reach(target, "replies have no cached_token_stats", fix)
    if raw.had_other_traffic:
        yield (
            ObservationPart.COUNTERS,
            lacking(target, "the server had other traffic", "Run against an idle server."),
        )
    if not raw.log.starts:
        fix = (
            "Start vLLM with the logging scheduler (docs/guides/run-the-checks.md), "
            "and give its output with --vllm-log."
        )
        causes = "".join(f" ({hook.name}: {hook.problem})" for hook in target.hooks if hook.problem)
        yield (
            ObservationPart.STARTS,
            out_of_reach(target, f"no scheduler log has this run's starts{causes}", fix),
        )
    if reason := why_kv_is_unchecked(target.unfollowed, raw.log.kv_unchecked):
        yield ObservationPart.KV, reason
    elif not raw.log.kv_checks:
        fix = "Gate the release with --vllm, or give a weightless server's log with --vllm-log."
        yield ObservationPart.KV, out_of_reach(target, "no log has the shadow KV's checks", fix)
