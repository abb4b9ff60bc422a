"""The invariants of a prefix cache, which hold for any release, whatever it keeps, evicts or preempts.

Each invariant is a function that takes an `Observation` and yields one message for each violation. If it
needs a part of the observation that was not measured, it raises the error that says why. violations.py
applies the invariants.
"""

from collections.abc import Callable, Iterator

import numpy as np

from kvconform.clients.metrics import counter_problems
from kvconform.estimates.lower_bounds import describe_shortfalls
from kvconform.estimates.upper_bounds import upper_bounds
from kvconform.measuring.observation import Observation, ObservationPart, local_hit
from kvconform.measuring.residency import resident_in_the_gpu, resident_in_the_tier
from kvconform.support.wording import agreeing, count_text
from kvconform.weightless.protocol import RequestResult

Invariant = Callable[[Observation], Iterator[str]]


def every_request_ends(observed: Observation) -> Iterator[str]:
    """Check that the engine neither crashes nor stalls, and that each request gets all its output tokens.

    An aborted request may end early, and so may one that fails after an injected fetch failure.
    """
    if observed.fault:
        yield observed.fault
        return
    has_failed_fetches = any(engine.failed_fetches for engine in observed.engines)
    for request in observed.all_requests:
        may_end_early = request.cut_short_by == "abort" or (
            request.cut_short_by == "error" and has_failed_fetches
        )
        if request.output_tokens != request.requested_tokens and not may_end_early:
            yield (
                f"request {request.index} ended with {request.output_tokens} output tokens, "
                f"although it asked for exactly {request.requested_tokens}"
            )


def prompts_arrive_whole(observed: Observation) -> Iterator[str]:
    """Check that each prompt has the length that was sent, both in its usage and as the model receives it.

    With P/D disaggregation the prefill pool is exempt, because it may leave the end of a prompt to the decode
    pool.
    """
    for request in observed.requests:
        sent_tokens = int(observed.trace.input_lengths[request.index])
        if request.reported_prompt_tokens not in (None, sent_tokens):
            yield (
                f"request {request.index} was sent with {sent_tokens:,} prompt tokens, "
                f"but its usage reports {request.reported_prompt_tokens:,} prompt tokens"
            )
        elif request.starts and request.prompt_tokens != sent_tokens:
            yield (
                f"request {request.index} was sent with {sent_tokens:,} prompt tokens, "
                f"but {request.prompt_tokens:,} reached the model"
            )
    observed.require(ObservationPart.END)


def usage_is_true(observed: Observation) -> Iterator[str]:
    """Check that each request's usage reports the prompt length and the hit of its first scheduling."""
    observed.require(ObservationPart.END, ObservationPart.STARTS, ObservationPart.HITS)
    for request in observed.all_requests:
        reported = request.reported_hit or 0
        # Some KV connectors count the last token of a prompt, although the engine computes it again.
        is_supplied_in_full = (
            request.external_hit != 0 and reported == request.hit + 1 == request.prompt_tokens
        )
        if not request.starts:
            yield f"request {request.index} returned usage, but kvconform never saw the scheduler start it"
        elif request.reported_prompt_tokens not in (None, request.prompt_tokens):
            yield (
                f"request {request.index} was scheduled with {request.prompt_tokens:,} prompt tokens, "
                f"but its usage reports {request.reported_prompt_tokens:,} prompt tokens"
            )
        elif reported != request.hit and not (
            is_supplied_in_full and observed.connector_counts_the_last_token
        ):
            yield (
                f"request {request.index} reused {request.hit} cached tokens when it was first scheduled, "
                f"but its usage reports cached_tokens={reported}"
            )


def counters_add_up(observed: Observation) -> Iterator[str]:
    """Check that each engine's prefix-cache counters grow by the sums of its requests' usage.

    Local hits and hits through a KV connector are counted separately.
    """
    observed.require(
        ObservationPart.END, ObservationPart.COUNTERS, ObservationPart.HITS, ObservationPart.HITS_BY_SOURCE
    )
    is_only_engine = len(observed.engines) == 1
    for number, engine in enumerate(observed.engines):
        requests = [
            request for request in observed.all_requests if is_only_engine or request.engine == number
        ]
        # A request in a prefill pool has no usage, so use the prompt length that the engine received.
        prompt_tokens = sum(request.reported_prompt_tokens or request.prompt_tokens for request in requests)
        local_hits = sum(map(local_hit, requests))
        expected = {"queries": prompt_tokens if observed.layout.prefix_caching else 0, "hits": local_hits}
        if observed.layout.tiers:
            expected["external_queries"] = prompt_tokens - local_hits
            expected["external_hits"] = sum(request.external_hit or 0 for request in requests)
        for problem in counter_problems(engine.counters, expected):
            yield problem if is_only_engine else f"on engine {number}, {problem}"


def no_counter_goes_down(observed: Observation) -> Iterator[str]:
    """Check that no Prometheus counter gets a negative increment, which would crash the API server."""
    yield from filter(None, (engine.negative_counter for engine in observed.engines))
    observed.require(ObservationPart.END)


def _measured_hits(observed: Observation, request: RequestResult) -> list[int]:
    """Return the hit that the model saw and the hit in the usage, since the bounds apply to both."""
    hits = [request.hit] if request.starts else []
    # After an injected cache reset, a request may be scheduled again and report that later hit.
    if request.reported_hit is not None and not observed.has_injected_faults:
        hits.append(request.reported_hit)
    return hits


def no_hit_exceeds_what_was_computed(observed: Observation) -> Iterator[str]:
    """Check that a request reuses only whole blocks that another request can have computed by then."""
    observed.require(ObservationPart.HITS)
    for request in observed.all_requests:
        if request.excess_hit_tokens:
            yield (
                f"request {request.index} got a false cache hit: "
                f"it reused {request.excess_hit_tokens} tokens whose KV no request had computed"
            )
    if requests := sorted(observed.prefilled_requests, key=lambda request: request.sent_s):
        next_sent_s = [*(request.sent_s for request in requests[1:]), np.inf]
        first_token_s = [
            np.inf if request.first_token_s is None else request.first_token_s for request in requests
        ]
        sent_trace = observed.trace.select(np.array([request.index for request in requests]))
        bounds = upper_bounds(sent_trace, observed.layout, np.greater(first_token_s, next_sent_s))
        hits = [max(_measured_hits(observed, request), default=0) for request in requests]
        for request, hit, upper_bound in zip(requests, hits, bounds.per_request, strict=True):
            if hit > upper_bound and not request.excess_hit_tokens:
                yield (
                    f"request {request.index} got an impossible cache hit: it reused {hit:,} tokens, "
                    f"but at most {upper_bound:,} tokens of its prompt can have been cached by then"
                )
        # A simulation tracks which request computed each block, which makes this test redundant there.
        if sum(hits) > bounds.total and all(request.excess_hit_tokens is None for request in requests):
            yield (
                f"the cache hits add up to {sum(hits):,} tokens, which is impossible: in whatever order "
                f"the requests run, their shared prefixes allow at most {bounds.total:,}"
            )
    observed.require(ObservationPart.END)


def cached_prefixes_hit(observed: Observation) -> Iterator[str]:
    """Check that the prefix cache hits at least as much as any working cache must.

    A request must reuse every prefix that a cache cannot have evicted. Sequential requests must also reuse
    most of the repeated prefixes that fit in the cache.
    """
    observed.require(ObservationPart.HITS)
    sent_lengths = observed.trace.input_lengths
    if any(
        (request.reported_prompt_tokens or np.inf) < sent_lengths[request.index]
        for request in observed.requests
    ):
        # The server shortened some prompts, so the bounds do not hold. prompts_arrive_whole reports this.
        return
    for number in range(len(observed.engines)):
        requests = [request for request in observed.prefilled_requests if request.engine == number]
        measured = {request.index: _measured_hits(observed, request) for request in requests}
        hits = {index: min(values) for index, values in measured.items() if values}
        requests = [request for request in requests if request.index in hits]
        if requests and observed.is_sequential:
            name = observed.traffic_name
            if len(observed.engines) > 1:
                name += f" to engine {number}"
            trace = observed.trace.select(np.array(list(hits)))
            yield from describe_shortfalls(
                name, trace, list(hits.values()), observed.layout, observed.has_a_predictable_tier
            )
        reported = set()
        for cache, resident in (("prefix cache", resident_in_the_gpu), ("tier", resident_in_the_tier)):
            for request, cached in resident(observed, number, requests) if requests else ():
                if hits[request.index] < cached and request.index not in reported:
                    reported.add(request.index)
                    yield (
                        f"request {request.index} reused only {hits[request.index]:,} tokens, "
                        f"although the first {cached:,} tokens of its prompt were in the {cache}"
                    )
    observed.require(ObservationPart.END)


def preemptions_free_blocks(observed: Observation) -> Iterator[str]:
    """Check that preempting a request returns its blocks to the pool, which is the only reason to do so."""
    futile = [request for request in observed.all_requests if request.futile_preemptions]
    if futile:
        count = sum(request.futile_preemptions for request in futile)
        yield (
            f"{count_text(count, 'preemption')} freed no block, so the scheduler stopped running requests "
            f"without relieving the shortage (the first is of request {futile[0].index})"
        )
    observed.require(ObservationPart.END, ObservationPart.PREEMPTIONS)


def the_tier_is_asked_only_for_misses(observed: Observation) -> Iterator[str]:
    """Check that the KV connector's query counter grows by no more tokens than the GPU's cache missed."""
    observed.require(ObservationPart.END, ObservationPart.COUNTERS)
    counters = observed.counters
    if observed.layout.prefix_caching:
        missed = counters["queries"] - counters["hits"]
    else:
        missed = sum(
            request.reported_prompt_tokens or request.prompt_tokens for request in observed.all_requests
        )
    if (queried := counters.get("external_queries", 0)) > missed:
        yield (
            f"vllm:external_prefix_cache_queries_total grew by {queried} tokens, "
            f"but the GPU's cache missed only {missed}"
        )


def hit_rate_is_at_least(minimum: float) -> Invariant:
    """Return an invariant that checks that at least this share of the prompt tokens hit the cache."""

    def invariant(observed: Observation) -> Iterator[str]:
        observed.require(ObservationPart.END, ObservationPart.HITS)
        hit_tokens = sum(observed.counted_hits.values())
        prompt_tokens = sum(
            request.reported_prompt_tokens or 0 for request in observed.requests[observed.warmup :]
        )
        if hit_tokens < minimum * prompt_tokens:
            yield (
                f"the engine reused {hit_tokens:,} of {prompt_tokens:,} prompt tokens. "
                f"That is a hit rate of {hit_tokens / prompt_tokens:.4f}, "
                f"below the case's min_hit_rate of {minimum}. "
                "Use `kvconform gate` to compare with a release that reaches it, or lower min_hit_rate."
            )

    return invariant


def kv_is_true(observed: Observation) -> Iterator[str]:
    """Check that each KV slot that a request reads was computed, and computed for that request's prefix."""
    for request in observed.all_requests:
        if request.wrong_kv:
            reused = request.hit if request.kv_checked_tokens is None else request.kv_checked_tokens
            yield (
                f"request {request.index} reused {reused} tokens, and read missing or foreign KV for "
                f"{request.wrong_kv} tokens (KV that was never computed, or belongs to another prefix)"
            )
    observed.require(ObservationPart.END, ObservationPart.KV)
    for request in observed.all_requests:
        if request.wrong_kv is None and (request.starts or not request.cut_short_by):
            yield (
                f"the KV of request {request.index} was never checked against the shadow KV, "
                "so kvconform cannot tell whether its cache hit was correct"
            )
        elif request.starts and request.kv_checked_tokens not in (None, request.hit):
            yield (
                f"the scheduler gave request {request.index} a cache hit of {request.hit} tokens, "
                f"but the worker reused {request.kv_checked_tokens} tokens"
            )


def idle_engines_hold_no_block(observed: Observation) -> Iterator[str]:
    """Check that an engine with no request has all its KV cache blocks free."""
    for number, engine in enumerate(observed.engines):
        if engine.idle_cache_usage:
            yield (
                f"KV cache blocks leaked: engine {number} held {engine.idle_cache_usage:.2%} of its blocks "
                "while it had no request"
            )
    observed.require(ObservationPart.END)


def idle_tiers_hold_no_lock(observed: Observation) -> Iterator[str]:
    """Check that once all requests have ended, no chunk in a cache tier is locked against eviction."""
    for number, engine in enumerate(observed.engines):
        if engine.locks:
            yield (
                f"{count_text(engine.locks, 'chunk')} {agreeing(engine.locks, 'stay locked')} in the KV "
                f"connector of engine {number}, although all requests have ended. "
                "A locked chunk cannot be evicted."
            )
    observed.require(ObservationPart.END)


LENGTHS = every_request_ends, prompts_arrive_whole
COUNTERS = counters_add_up, no_counter_goes_down
INVARIANT_BY_LOAD_CHECK: dict[str, Invariant] = {
    "test_every_request_ends_under_load": every_request_ends,
    "test_prompts_arrive_whole_under_load": prompts_arrive_whole,
    "test_no_hit_exceeds_what_was_computed": no_hit_exceeds_what_was_computed,
    "test_a_cache_with_room_hits_under_load": cached_prefixes_hit,
    "test_a_preemption_frees_blocks": preemptions_free_blocks,
    "test_usage_has_the_true_hits_under_load": usage_is_true,
    "test_counters_add_up_under_load": counters_add_up,
    "test_an_idle_engine_holds_no_block": idle_engines_hold_no_block,
    "test_an_idle_tier_holds_no_lock": idle_tiers_hold_no_lock,
    "test_no_counter_goes_down": no_counter_goes_down,
    "test_kv_stays_true_under_load": kv_is_true,
}
"""The invariant that each check under load asserts. `gate` applies these to the extra seeds that it runs."""
