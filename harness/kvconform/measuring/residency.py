"""Works out which prefixes must have been in the GPU's cache when each request was looked up."""

import heapq
from collections.abc import Iterator

import numpy as np

from kvconform.layout import FULL_ATTENTION
from kvconform.measuring.observation import Observation
from kvconform.traces.trace import Ints
from kvconform.weightless.protocol import RequestResult


def can_follow_residency(observed: Observation) -> bool:
    """Return whether the cache is known to keep every block of a prompt, as `resident_tokens` assumes.

    That holds for full attention, but not for sliding-window attention or Mamba.
    """
    kinds = [group.kind for group in observed.layout.groups]
    return observed.layout.prefix_caching and kinds == [FULL_ATTENTION] and not observed.is_layout_assumed


def resident_tokens(
    observed: Observation, engine: int, requests: list[RequestResult]
) -> Iterator[tuple[RequestResult, int]]:
    """Yield each of one engine's requests, with the length of the prefix that must have been cached for it.

    A prompt is cached from the time of its first output token. It stays cached until the cache may be full,
    and after that for as long as its request holds its blocks.
    """
    trace = observed.trace
    layout = observed.layout
    may_evict_from_s = observed.engines[engine].may_evict_from_s
    cached_until = np.full(trace.key_count(layout.block_size), -np.inf)
    prefilled = [
        (request.first_token_s, request.index, request)
        for request in requests
        if request.first_token_s is not None
    ]
    heapq.heapify(prefilled)

    def blocks_of(request: RequestResult) -> Ints:
        length = request.prompt_tokens or trace.input_lengths[request.index]
        # The last token of a prompt is always computed.
        return trace.block_keys(request.index, layout.block_size)[: (length - 1) // layout.block_size]

    def earliest_lookup_s(request: RequestResult) -> float:
        # A request that waits for a KV connector was looked up some time before it starts.
        return request.sent_s if layout.tiers or request.start_s is None else request.start_s

    # A prefix that all requests share is never evicted, since a request holds it before taking a free block.
    holders = np.zeros(len(cached_until), dtype=np.int32)
    if layout.is_plain_attention:
        for request in requests:
            holders[blocks_of(request)] += 1

    for request in sorted(requests, key=earliest_lookup_s):
        while prefilled and prefilled[0][0] <= earliest_lookup_s(request):
            _, _, earlier = heapq.heappop(prefilled)
            until = np.inf if may_evict_from_s is None else max(may_evict_from_s, _held_until_s(earlier))
            blocks = blocks_of(earlier)
            cached_until[blocks] = np.maximum(cached_until[blocks], until)
            cached_until[blocks[holders[blocks] == len(requests)]] = np.inf
        latest_lookup_s = request.first_token_s if request.start_s is None else request.start_s
        yield (
            request,
            layout.block_size * int(np.count_nonzero(cached_until[blocks_of(request)] > latest_lookup_s)),
        )


def _held_until_s(request: RequestResult) -> float:
    """Return the time until which a request certainly held its blocks, or -inf if that is unknown.

    Only the engine's timing of a request that was never preempted counts. A client learns of the end too
    late.
    """
    is_timed_by_the_engine = request.start_s is not None
    return request.end_s if is_timed_by_the_engine and request.starts == 1 and request.end_s else -np.inf
