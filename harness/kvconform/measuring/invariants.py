"""The invariants of a prefix cache. They hold for any release, whatever it keeps, evicts or preempts.

Each is a function of an observation that yields one message for each violation. Where it needs a part that
was not measured, it raises that part's reason. violations.py applies them.
"""

from collections.abc import Callable, Iterator

import numpy as np

from kvconform.clients.metrics import counter_problems
from kvconform.estimates.lower_bounds import shortfalls
from kvconform.estimates.upper_bounds import upper_bounds
from kvconform.measuring.observation import Observation, ObservationPart, local_hit
from kvconform.measuring.residency import can_follow_residency, resident_tokens
from kvconform.weightless.protocol import RequestResult

Invariant = Callable[[Observation], Iterator[str]]


def every_request_ends(observed: Observation) -> Iterator[str]:
    """The engine neither crashes nor stalls, and each request that is not aborted gets its tokens."""
    if observed.fault:
        yield observed.fault
        return
    has_failed_fetches = any(engine.failed_fetches for engine in observed.engines)
    for one in observed.all_requests:
        may_end_early = one.cut_short_by == "abort" or (one.cut_short_by == "error" and has_failed_fetches)
        if one.output_tokens != one.asked_tokens and not may_end_early:
            yield f"request {one.index} ended with {one.output_tokens} of its {one.asked_tokens} tokens"


def prompts_arrive_whole(observed: Observation) -> Iterator[str]:
    """Each prompt has the length that it was sent with, in its usage and as it reaches the model.

    A prefill pool is exempt, because it may leave the end of a prompt to the decode pool.
    """
    for one in observed.requests:
        sent = int(observed.trace.input_lengths[one.index])
        start = f"request {one.index} was sent with {sent:,} prompt tokens"
        if one.reported_prompt_tokens not in (None, sent):
            yield f"{start}, but its usage has {one.reported_prompt_tokens:,}"
        elif one.starts and one.prompt_tokens != sent:
            yield f"{start}, but {one.prompt_tokens:,} reached the model"
    observed.require(ObservationPart.END)


def usage_is_true(observed: Observation) -> Iterator[str]:
    """Each request's usage has the prompt and the hit of its first start."""
    observed.require(ObservationPart.END, ObservationPart.STARTS, ObservationPart.HITS)
    for one in observed.all_requests:
        reported = one.reported_hit or 0
        # Some KV connectors count the last token of a prompt, although the engine computes it again.
        is_supplied_in_full = one.external_hit != 0 and reported == one.hit + 1 == one.prompt_tokens
        if not one.starts:
            yield f"request {one.index} has a usage, but was never seen to start"
        elif one.reported_prompt_tokens not in (None, one.prompt_tokens):
            yield (
                f"request {one.index} started with {one.prompt_tokens:,} prompt tokens, "
                f"and reports {one.reported_prompt_tokens:,}"
            )
        elif reported != one.hit and not (is_supplied_in_full and observed.tier_counts_the_last_token):
            yield f"request {one.index} reused {one.hit} tokens at its first start, and reports {reported}"


def counters_add_up(observed: Observation) -> Iterator[str]:
    """Each engine's counters grow by the sums of its requests' usage, with local and external hits apart."""
    observed.require(
        ObservationPart.END, ObservationPart.COUNTERS, ObservationPart.HITS, ObservationPart.HITS_BY_TIER
    )
    is_alone = len(observed.engines) == 1
    for number, engine in enumerate(observed.engines):
        requests = [one for one in observed.all_requests if is_alone or one.engine == number]
        # A request in a prefill pool has no usage, and counts the part of its prompt that it got.
        prompts = sum(one.reported_prompt_tokens or one.prompt_tokens for one in requests)
        local = sum(map(local_hit, requests))
        expected = {"queries": prompts if observed.layout.prefix_caching else 0, "hits": local}
        if observed.layout.tiers:
            expected["external_queries"] = prompts - local
            expected["external_hits"] = sum(one.external_hit or 0 for one in requests)
        for problem in counter_problems(engine.counters, expected):
            yield problem if is_alone else f"on engine {number}, {problem}"


def no_counter_goes_down(observed: Observation) -> Iterator[str]:
    """Nothing adds a negative number to a counter, which would end the API server."""
    yield from filter(None, (engine.negative_counter for engine in observed.engines))
    observed.require(ObservationPart.END)


def _measured_hits(observed: Observation, request: RequestResult) -> list[int]:
    """Return the hit that the model saw and the hit in the usage, since both must keep to the bounds."""
    hits = [request.hit] if request.starts else []
    # After a reset, a request's usage may be that of a later start.
    if request.reported_hit is not None and not observed.has_injected_faults:
        hits.append(request.reported_hit)
    return hits


def no_hit_exceeds_what_was_computed(observed: Observation) -> Iterator[str]:
    """A request reuses only whole blocks that another request can have computed by then."""
    observed.require(ObservationPart.HITS)
    for one in observed.all_requests:
        if one.overreach:
            yield f"request {one.index} reused {one.overreach} tokens that nothing had computed"
    if requests := sorted(observed.prefilled_requests, key=lambda one: one.sent_s):
        next_sent_s = [*(one.sent_s for one in requests[1:]), np.inf]
        first_token_s = [np.inf if one.first_token_s is None else one.first_token_s for one in requests]
        sent = observed.trace.select(np.array([one.index for one in requests]))
        bounds = upper_bounds(sent, observed.layout, np.greater(first_token_s, next_sent_s))
        hits = [max(_measured_hits(observed, one), default=0) for one in requests]
        for one, hit, most in zip(requests, hits, bounds.per_request, strict=True):
            if hit > most and not one.overreach:
                yield f"request {one.index} reused {hit:,} tokens, but at most {most:,} can have been cached"
        # Where each step was followed, `overreach` has already shown which request computed each block.
        if sum(hits) > bounds.total and all(one.overreach is None for one in requests):
            yield f"the hits add up to {sum(hits):,} tokens, but no order gives more than {bounds.total:,}"
    observed.require(ObservationPart.END)


def cached_prefixes_hit(observed: Observation) -> Iterator[str]:
    """A request reuses a prefix that cannot have been evicted, and repeats that have room mostly hit."""
    observed.require(ObservationPart.HITS)
    sent = observed.trace.input_lengths
    if any((one.reported_prompt_tokens or np.inf) < sent[one.index] for one in observed.requests):
        return  # the server rendered less than the traffic repeats, which prompts_arrive_whole reports
    for number in range(len(observed.engines)):
        requests = [one for one in observed.prefilled_requests if one.engine == number]
        hits = {one.index: min(found) for one in requests if (found := _measured_hits(observed, one))}
        requests = [one for one in requests if one.index in hits]
        if requests and observed.is_sequential:
            name = observed.traffic_name + (f" to engine {number}" if observed.engines[1:] else "")
            trace = observed.trace.select(np.array(list(hits)))
            yield from shortfalls(name, trace, list(hits.values()), observed.layout)
        if requests and can_follow_residency(observed):
            # With speculative tokens, a release may recompute the last blocks of a hit.
            allowance = 0 if observed.layout.is_plain else 2 * observed.layout.block_size
            for one, cached in resident_tokens(observed, number, requests):
                if hits[one.index] < cached - allowance:
                    yield (
                        f"request {one.index} reused only {hits[one.index]:,} tokens, "
                        f"although the first {cached:,} tokens of its prompt were in the prefix cache"
                    )
    observed.require(ObservationPart.END)


def hit_rate_is_at_least(least: float) -> Invariant:
    """Return the invariant that at least this share of the prompt tokens is reused."""

    def invariant(observed: Observation) -> Iterator[str]:
        observed.require(ObservationPart.END, ObservationPart.HITS)
        hit = sum(observed.counted_hits.values())
        prompts = sum(one.reported_prompt_tokens or 0 for one in observed.requests[observed.warmup :])
        if hit < least * prompts:
            yield (
                f"the engine reused {hit:,} of {prompts:,} prompt tokens. "
                f"That is {hit / prompts:.4f}, under the min_hit_rate of {least}."
            )

    return invariant


def kv_is_true(observed: Observation) -> Iterator[str]:
    """Each slot that a request reads holds KV that was computed, and for the request's own prefix."""
    for one in observed.all_requests:
        if one.wrong_kv:
            reused = one.hit if one.kv_checked_tokens is None else one.kv_checked_tokens
            wrong = f"read missing or foreign KV for {one.wrong_kv}"
            yield f"request {one.index} reused {reused} tokens, and {wrong}"
    observed.require(ObservationPart.END, ObservationPart.KV)
    for one in observed.all_requests:
        if one.wrong_kv is None and (one.starts or not one.cut_short_by):
            yield f"the KV of request {one.index} was never checked"
        elif one.starts and one.kv_checked_tokens not in (None, one.hit):
            yield f"request {one.index} hit {one.hit} tokens, but its worker reused {one.kv_checked_tokens}"


def idle_engines_hold_no_block(observed: Observation) -> Iterator[str]:
    """An engine that has no request has all its blocks free."""
    for number, engine in enumerate(observed.engines):
        if engine.held_when_idle:
            yield f"engine {number} held {engine.held_when_idle:.2%} of its blocks with no request"
    observed.require(ObservationPart.END)


def idle_tiers_hold_no_lock(observed: Observation) -> Iterator[str]:
    """Once every request has ended, the tier can evict all that it has."""
    for number, engine in enumerate(observed.engines):
        if engine.locks:
            yield f"{engine.locks} chunks stay locked in the tier of engine {number}, which has no request"
    observed.require(ObservationPart.END)


LENGTHS = every_request_ends, prompts_arrive_whole
COUNTERS = counters_add_up, no_counter_goes_down
BY_LOAD_CHECK: dict[str, Invariant] = {
    "test_every_request_ends_under_load": every_request_ends,
    "test_prompts_arrive_whole_under_load": prompts_arrive_whole,
    "test_no_hit_exceeds_what_was_computed": no_hit_exceeds_what_was_computed,
    "test_a_cache_with_room_hits_under_load": cached_prefixes_hit,
    "test_usage_has_the_true_hits_under_load": usage_is_true,
    "test_counters_add_up_under_load": counters_add_up,
    "test_an_idle_engine_holds_no_block": idle_engines_hold_no_block,
    "test_an_idle_tier_holds_no_lock": idle_tiers_hold_no_lock,
    "test_no_counter_goes_down": no_counter_goes_down,
    "test_kv_stays_true_under_load": kv_is_true,
}
"""The invariant that each check under load asserts. The gate applies these to the seeds that it adds."""
