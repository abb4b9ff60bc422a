"""Builds an `Observation` from a server's replies, log and metrics during one pass of requests."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from kvconform.cases.request_bodies import SendOptions
from kvconform.clients.metrics import COUNTERS, Metrics
from kvconform.engines.logs import EngineLog, RequestId
from kvconform.engines.replies import Reply
from kvconform.engines.target import Target, missing_feature_error, missing_interface_error
from kvconform.layout import Layout
from kvconform.measuring.observation import Observation, ObservationPart, local_hit, why_kv_is_unchecked
from kvconform.traces.trace import Trace
from kvconform.weightless.protocol import EngineTotals, RequestResult

T = TypeVar("T")


@dataclass(frozen=True)
class Exchange:
    """One request and its reply, with the client's times."""

    send_options: SendOptions
    reply: Reply
    sent_s: float
    first_token_s: float
    end_s: float


@dataclass(frozen=True)
class RawPass:
    """The replies, metrics and log entries that a server produced during one pass of requests."""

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
    """Return the `Observation` of a pass, with totals for each rank if every request's rank is known."""
    layout = target.layout
    exchanges = raw.exchanges
    ranks = [str(rank) for rank in range(layout.ranks)]
    is_pinned = all(exchange.send_options.rank is not None for exchange in exchanges)
    is_by_rank = layout.ranks > 1 and is_pinned and raw.after.engines == set(ranks)
    requests = list(_request_results(raw, target, trace, knows_ranks=is_by_rank or layout.ranks == 1))
    engines = []
    for number, rank in enumerate(ranks if is_by_rank else [None]):
        grown = raw.after.for_rank(rank).since(raw.before.for_rank(rank))
        decreases = (
            f"{COUNTERS[key][0]} fell by {-count:,}, but a Prometheus counter must never decrease"
            for key, count in grown.items()
            if count < 0
        )
        engines.append(
            EngineTotals(
                counters=grown,
                negative_counter=next(decreases, None),
                may_evict_from_s=_earliest_full_s(
                    [request for request in requests if request.engine == number], layout
                ),
            )
        )
    requested_connector = target.started_as.connector if target.started_as else None
    connector = requested_connector or (target.connector.rules if target.connector else None)
    return Observation(
        layout=layout,
        requests=requests,
        engines=engines,
        per_request=[exchange.reply.hit for exchange in exchanges],
        unmeasured=dict(_unmeasured_parts(raw, target)),
        sent_trace=trace,
        had_other_traffic=raw.had_other_traffic,
        is_layout_assumed=bool(layout.unknowns) and not target.started_by_kvconform,
        connector_counts_the_last_token=connector is not None and connector.counts_the_last_token,
        pass_name=raw.name,
        salt=raw.salt,
        prompt_ids=[exchange.reply.prompt_ids for exchange in exchanges],
        prompt_digests=[exchange.reply.prompt_digest for exchange in exchanges],
    )


def _request_results(
    raw: RawPass, target: Target, trace: Trace | None, knows_ranks: bool
) -> Iterator[RequestResult]:
    """Yield each request's result, merged from its reply and from the server's log."""

    def by_request(logged: Mapping[RequestId, T]) -> list[T | None]:
        """Return the logged value for each request of this pass in order, or None where there is none."""
        by_suffix = {
            str(key).partition(raw.name)[2].partition("-")[0]: value for key, value in logged.items()
        }
        return [by_suffix.get(request_id("", index)) for index in range(len(raw.exchanges))]

    log = raw.log
    logged = by_request(log.starts), by_request(log.kv_checks), by_request(log.external_hits)
    for index, (exchange, starts, kv_check, external) in enumerate(zip(raw.exchanges, *logged, strict=True)):
        reply = exchange.reply
        max_tokens = reply.completion_tokens if trace is None else int(trace.output_lengths[index])
        # The Messages API cannot force a real model to generate up to max_tokens.
        if exchange.send_options.api == "messages" and not target.weightless:
            max_tokens = min(max_tokens, reply.completion_tokens)
        result = RequestResult(
            index=index,
            engine=(exchange.send_options.rank or 0) % target.layout.ranks if knows_ranks else None,
            sent_s=exchange.sent_s,
            first_token_s=exchange.first_token_s,
            end_s=exchange.end_s,
            requested_tokens=max_tokens,
            output_tokens=reply.completion_tokens,
            reported_prompt_tokens=reply.prompt_tokens,
            reported_hit=reply.hit,
            external_hit=None if target.connector else 0,
        )
        if reply.hits_by_source:
            result.external_hit = reply.hit - reply.local_hit
            result.found_in_tier = reply.hits_by_source.external
        # With an in-process KV connector, the reply's external hit was derived from the counters. Prefer the
        # logged value, because otherwise the check of the counters would compare them with themselves.
        if external is not None and target.has_in_process_connector:
            # Older releases count the last token of a whole prompt as fetched, and leave it out of the usage.
            has_the_last_token = reply.local_hit + external == reply.prompt_tokens == reply.hit + 1
            result.external_hit = external - 1 if has_the_last_token else external
        if starts:
            result.starts = len(starts)
            result.prompt_tokens = starts[0].prompt_tokens
            result.hit = starts[0].computed_tokens
        if kv_check:
            result.kv_checked_tokens, result.wrong_kv = kv_check
        yield result


def _earliest_full_s(requests: list[RequestResult], layout: Layout) -> float | None:
    """Return the send time of the first request that may fill one engine's cache, or None if none can."""
    free_tokens = layout.usable_tokens
    for request in sorted(requests, key=lambda request: request.sent_s):
        reused = 0 if request.external_hit is None else local_hit(request)
        # A request's last block is partly empty, and speculative tokens may take another.
        free_tokens -= (
            (request.reported_prompt_tokens or 0) - reused + request.output_tokens + 2 * layout.block_size
        )
        if free_tokens <= 0:
            return request.sent_s
    return None


def _unmeasured_parts(raw: RawPass, target: Target) -> Iterator[tuple[ObservationPart, Exception]]:
    """Yield each part of the observation that the server did not expose, with an error that gives the fix."""
    replies = [exchange.reply for exchange in raw.exchanges]
    grown = raw.after.since(raw.before)
    # A null prompt_tokens_details means a miss only if another reply has it, or if the counters saw no hit.
    may_have_hit = grown.get("hits", 1) + grown.get("external_hits", 0)
    if may_have_hit and all(reply.cached_tokens is None for reply in replies):
        fix = "Start vLLM with --enable-prompt-tokens-details."
        problem = "the server's usage has no prompt_tokens_details, so hits are unknown"
        yield ObservationPart.HITS, missing_feature_error(target, problem, fix)
    elif not target.connector and grown.get("external_queries"):
        fix = "If it is LMCache, give --lmcache VERSION."
        problem = "the server has a KV connector that kvconform was not told about"
        yield ObservationPart.HITS, missing_feature_error(target, problem, fix)
    if target.connector and not all(reply.hits_by_source for reply in replies):
        fix = "Use the LMCacheMPConnector of an LMCache release that reports them."
        problem = "replies have no cached_token_stats, so local and external hits cannot be told apart"
        yield ObservationPart.HITS_BY_SOURCE, missing_interface_error(target, problem, fix)
    if raw.had_other_traffic:
        problem = "the server had other traffic, which also changed its counters"
        yield ObservationPart.COUNTERS, missing_feature_error(target, problem, "Run against an idle server.")
    if not raw.log.starts:
        fix = (
            "Start vLLM with the logging scheduler (docs/guides/run-the-checks.md), "
            "and give its output with --vllm-log."
        )
        causes = "".join(f" ({hook.name}: {hook.problem})" for hook in target.hooks if hook.problem)
        problem = f"no scheduler log shows when this run's requests were scheduled{causes}"
        yield ObservationPart.STARTS, missing_interface_error(target, problem, fix)
    if reason := why_kv_is_unchecked(target.shadow_kv_unsupported, raw.log.kv_unchecked):
        yield ObservationPart.KV, reason
    elif not raw.log.kv_checks:
        fix = "Gate the release with --vllm, or give a weightless server's log with --vllm-log."
        problem = "no log has the results of the shadow KV, which checks the KV that each request reads"
        yield ObservationPart.KV, missing_interface_error(target, problem, fix)
