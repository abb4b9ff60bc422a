"""Works out which prefixes must have been in a cache when each request was looked up.

A prefix is resident once it has been computed, and for as long as everything that the engine has handled
since then would fit in the cache. docs/concepts/cache-models.md gives the reasoning.
"""

import heapq
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from kvconform.estimates.lower_bounds import (
    USABLE_TIER_SHARE,
    blocks_at_most,
    reusable_tokens,
    tier_chunks_at_most,
)
from kvconform.layout import Layout
from kvconform.measuring.observation import Observation, local_hit
from kvconform.traces.trace import Floats, Ints
from kvconform.weightless.protocol import RequestResult

Residency = Iterator[tuple[RequestResult, int]]
"""Requests, each with the tokens that a cache must have been able to supply to it."""


def resident_in_the_gpu(observed: Observation, engine: int, requests: list[RequestResult]) -> Residency:
    """Yield each of one engine's requests, with the hit that the GPU's cache must have given it.

    A prompt is cached from the time of its first output token. With full attention alone, it also stays
    cached until the cache may be full, and for as long as its request holds its blocks.
    """
    layout, trace = observed.layout, observed.trace
    if not layout.prefix_caching or observed.is_layout_assumed:
        return
    size = layout.block_size
    safe_since = _safe_in_the_gpu_since(observed, requests)
    has_one_group = layout.resumes_anywhere and len(layout.groups) == 1
    may_evict_from_s = observed.engines[engine].may_evict_from_s
    used_at, cached_until = np.full((2, trace.key_count(size)), -np.inf)
    prompt_ends = _PromptEnds(observed, size)

    # A prefix that all requests share is never evicted, since a request holds it before taking a free block.
    holders = np.zeros(len(used_at), dtype=np.int32)
    if layout.is_plain_attention:
        for request in requests:
            holders[_keys(observed, request, size)[: (_length(observed, request) - 1) // size]] += 1

    for request, prefilled in _in_order(requests, layout, lambda earlier: earlier.first_token_s):
        for earlier in prefilled:
            keys, length = _keys(observed, earlier, size), _length(observed, earlier)
            blocks = keys[: (length - 1) // size]  # The last token of a prompt is always computed.
            used_at[blocks] = np.maximum(used_at[blocks], _looked_up_from_s(earlier, layout))
            prompt_ends.add(earlier, keys, len(blocks), _looked_up_from_s(earlier, layout))
            if has_one_group:
                until = np.inf if may_evict_from_s is None else max(may_evict_from_s, _held_until_s(earlier))
                cached_until[blocks] = np.maximum(cached_until[blocks], until)
                cached_until[blocks[holders[blocks] == len(requests)]] = np.inf
        keys, usable = _keys(observed, request, size), (_length(observed, request) - 1) // size
        since = safe_since[request.index]
        if layout.resumes_anywhere:
            blocks = keys[:usable]
            count = _leading((used_at[blocks] > since) | (cached_until[blocks] > _looked_up_by_s(request)))
        else:
            count = prompt_ends.latest(request, keys, usable, since)
            prompt_ends.note_use(keys)
        yield request, reusable_tokens(count * size, size, layout)


def resident_in_the_tier(observed: Observation, engine: int, requests: list[RequestResult]) -> Residency:
    """Yield each of one engine's requests, with the length to which the tier must have extended its hit.

    Only the request that computed a chunk counts as its use, since a tier need not learn of other hits.
    """
    layout, trace, tier = observed.layout, observed.trace, observed.layout.cache_tier
    stored_s = _stored_s(observed, engine, requests)
    if not (tier and stored_s and observed.has_a_predictable_tier):
        return
    size = layout.tier_unit
    # Data-parallel ranks may share a tier.
    users = observed.prefilled_requests if layout.ranks > 1 or observed.is_tier_shared else requests
    capacity = tier.num_chunks and int(tier.num_chunks * USABLE_TIER_SHARE)
    safe_since = _safe_since(
        users, tier_chunks_at_most(_total_lengths(observed, users), layout), capacity, layout
    )
    computed_at = np.full(trace.key_count(size), -np.inf)
    prompt_ends = _PromptEnds(observed, size)
    for request, stored in _in_order(requests, layout, stored_s):
        for earlier in stored:
            keys = _keys(observed, earlier, size)
            first, stop = -(-_hit(earlier) // size), (_length(observed, earlier) - 1) // size
            computed_at[keys[first:stop]] = earlier.sent_s
            if first < stop:
                prompt_ends.add(earlier, keys, stop, earlier.sent_s)
        since = safe_since[request.index]
        if tier.evicts_by_other_rule and since > -np.inf:
            continue
        keys, usable = _keys(observed, request, size), (_length(observed, request) - 1) // size
        # With sliding windows or Mamba, only the GPU's own hit shows how far all groups had the prefix.
        first = (_hit(request) if layout.resumes_anywhere else max(local_hit(request), 0)) // size
        count = first + _leading(computed_at[keys[first:usable]] > since)
        if not layout.resumes_anywhere:
            count = prompt_ends.latest(request, keys, count, since)
        yield request, reusable_tokens(count * size, size, layout)


class _PromptEnds:
    """The points at which earlier prompts ended, where sliding-window attention and Mamba can resume."""

    def __init__(self, observed: Observation, size: int) -> None:
        layout, self._trace, self._size = observed.layout, observed.trace, size
        self._is_needed = not layout.resumes_anywhere
        self._is_superseded_by_use = layout.has_mamba_state
        self._has_draft_layers = bool(layout.speculation and layout.speculation.has_draft_layers)
        self._used_at = np.full(self._trace.key_count(size) if self._is_needed else 0, -np.inf)
        self._blocks, self._next_token_ids = np.zeros((2, len(self._used_at)), dtype=np.int64)

    def add(self, request: RequestResult, keys: Ints, blocks: int, time: float) -> None:
        """Record that a prompt with the whole blocks `keys` can be resumed after `blocks` of them."""
        if self._is_needed and blocks:
            self._used_at[keys[-1]], self._blocks[keys[-1]] = time, blocks
            if self._has_draft_layers:
                self._next_token_ids[keys[-1]] = self._ids_of_next_tokens(request, np.array([blocks]))[0]

    def latest(self, request: RequestResult, keys: Ints, usable: int, since: float) -> int:
        """Return a prompt's last point within `usable` blocks that was used after `since`, in blocks."""
        ends = keys[(self._used_at[keys] > since) & (self._blocks[keys] <= usable)]
        if self._has_draft_layers:
            # A draft layer's KV depends on the next token, and no earlier point need have been kept.
            ends = ends[self._next_token_ids[ends] == self._ids_of_next_tokens(request, self._blocks[ends])]
        return int(self._blocks[ends].max(initial=0))

    def _ids_of_next_tokens(self, request: RequestResult, blocks: Ints) -> Ints:
        last = self._trace.input_lengths[request.index] - 1  # A faulty server may report a longer prompt.
        return self._trace.prefix_ids(request.index, np.minimum(blocks * self._size, last))

    def note_use(self, keys: Ints) -> None:
        """Forget the Mamba states that a longer prompt goes past, since a release may drop those early."""
        if self._is_superseded_by_use:
            self._used_at[keys[:-1]] = -np.inf


def _in_order(
    requests: list[RequestResult], layout: Layout, cached_s: Callable[[RequestResult], float | None]
) -> Iterator[tuple[RequestResult, list[RequestResult]]]:
    """Yield the requests in the order of their lookups, each with those that were cached since the last."""
    pending = [(time, one.index, one) for one in requests if (time := cached_s(one)) is not None]
    heapq.heapify(pending)
    for request in sorted(requests, key=lambda one: _looked_up_from_s(one, layout)):
        cached = []
        while pending and pending[0][0] <= _looked_up_from_s(request, layout):
            cached.append(heapq.heappop(pending)[2])
        yield request, cached


def _safe_in_the_gpu_since(observed: Observation, requests: list[RequestResult]) -> dict[int, float]:
    """Return `_safe_since` for the GPU's cache. Until it may be full, a hit there takes no further block."""
    layout = observed.layout
    capacity = layout.num_blocks and layout.num_blocks - 1
    lengths = _total_lengths(observed, requests)
    local_hits = np.array([0 if one.external_hit is None else max(local_hit(one), 0) for one in requests])
    # A request may take all its blocks again after each preemption.
    blocks = blocks_at_most(lengths, layout)
    restarts = blocks * np.array([max(one.starts - 1, 0) for one in requests])
    used = _safe_since(requests, blocks + restarts, capacity, layout)
    taken = _safe_since(requests, blocks_at_most(lengths - local_hits, layout) + restarts, capacity, layout)
    return {index: since if taken[index] > -np.inf else -np.inf for index, since in used.items()}


def _safe_since(
    requests: Sequence[RequestResult], sizes: Ints, capacity: int | None, layout: Layout
) -> dict[int, float]:
    """Return for each request's index the time after which nothing that was used can have been evicted.

    All requests that ran between that time and the request's lookup fit in `capacity`, even if they share
    nothing.
    """
    begins = np.array([_looked_up_from_s(request, layout) for request in requests])
    ends = np.array([np.inf if request.end_s is None else request.end_s for request in requests])
    lookups = np.array([_looked_up_by_s(request) for request in requests])
    begun = _total_until(begins, sizes, lookups)
    by_end = np.argsort(ends)
    excess = begun - (np.inf if capacity is None else capacity)
    # The requests that ended first are left out until the rest fit.
    last_left_out = np.minimum(np.cumsum(sizes[by_end]).searchsorted(excess), len(ends) - 1)
    since = np.where(excess > 0, ends[by_end][last_left_out], -np.inf)
    return dict(zip((request.index for request in requests), since.tolist(), strict=True))


def _total_until(times: Floats, sizes: Ints, limits: Floats) -> Ints:
    order = np.argsort(times)
    totals: Ints = np.append(0, np.cumsum(sizes[order]))[times[order].searchsorted(limits, "right")]
    return totals


def _stored_s(
    observed: Observation, engine: int, requests: list[RequestResult]
) -> Callable[[RequestResult], float | None] | None:
    """Return a function that says by when a request's KV was certainly in the tier, or None if none can.

    An engine starts a store in one step and learns of its end in another, and an idle engine takes no step.
    So under load, two further requests must have ended, with time for the slowest copy after each.
    """
    if observed.is_sequential:
        return lambda request: request.end_s
    if (copy_s := observed.engines[engine].longest_copy_s) is None:
        return None
    ended = sorted((one.sent_s, one.end_s) for one in requests if one.end_s is not None)
    sent_times = np.array([sent_s for sent_s, _ in ended])
    first_ends = np.append(np.minimum.accumulate([end_s for _, end_s in reversed(ended)])[::-1], np.inf)

    def stored_s(request: RequestResult) -> float:
        time = np.inf if request.end_s is None else request.end_s
        for _ in range(2):
            time = first_ends[sent_times.searchsorted(time + copy_s)]
        return float(time)

    return stored_s


def _leading(flags: NDArray[np.bool_]) -> int:
    """Return the number of true values before the first false one."""
    return len(flags) if flags.all() else int(flags.argmin())


def _length(observed: Observation, request: RequestResult) -> int:
    return request.prompt_tokens or int(observed.trace.input_lengths[request.index])


def _keys(observed: Observation, request: RequestResult, size: int) -> Ints:
    return observed.trace.block_keys(request.index, size)[: _length(observed, request) // size]


def _hit(request: RequestResult) -> int:
    return request.hit if request.starts else request.reported_hit or 0


def _total_lengths(observed: Observation, requests: Sequence[RequestResult]) -> Ints:
    return np.array([_length(observed, request) + request.output_tokens for request in requests])


def _looked_up_from_s(request: RequestResult, layout: Layout) -> float:
    """Return the earliest time of a request's lookup. One that waits for a KV connector starts later."""
    return request.sent_s if layout.tiers or request.start_s is None else request.start_s


def _looked_up_by_s(request: RequestResult) -> float:
    latest = request.first_token_s if request.start_s is None else request.start_s
    return np.inf if latest is None else latest


def _held_until_s(request: RequestResult) -> float:
    """Return the time until which a request certainly held its blocks, or -inf if that is unknown.

    Only the engine's timing of a request that was never preempted counts. A client learns of the end too
    late.
    """
    is_timed_by_the_engine = request.start_s is not None
    return request.end_s if is_timed_by_the_engine and request.starts == 1 and request.end_s else -np.inf
