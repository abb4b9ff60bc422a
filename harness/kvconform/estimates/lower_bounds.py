"""Computes a lower bound on the hits of any working cache, without using any release's rules.

docs/concepts/cache-models.md gives the reasoning.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from kvconform.layout import MAMBA, SLIDING_WINDOW, Layout
from kvconform.traces.trace import Ints, Trace
from kvconform.weightless.protocol import KvCacheGroup

# A request may cache three points to resume at: where it diverges from another request, the end of its
# prompt, and the end of its output.
_RESUME_POINTS = 3
USABLE_TIER_SHARE = 0.5  # LMCache evicts long before it is full.
_MIN_REUSED_SHARE = 0.6  # docs/concepts/cache-models.md gives the shares that working releases reach.
_NEVER = -1


def reusable_tokens(cached: int, unit: int, layout: Layout) -> int:
    """Return the hit that any working release gives for a cached prefix, where hits come in whole units."""
    return max(cached // unit - _units_given_up(layout), 0) * unit


def _units_given_up(layout: Layout) -> int:
    """Return 1 if a hit may lose its last unit, and otherwise 0.

    The KV of a draft layer depends on the next token, which need not be the same in the next request.
    """
    if layout.speculation:
        return 1 if layout.speculation.has_draft_layers else 0
    # A running server does not say whether it has draft layers.
    return 1 if layout.unknowns and not layout.match_unit else 0


def blocks_at_most(lengths: Ints, layout: Layout) -> Ints:
    """Return the most blocks that a request of each length, with its output, can take from the GPU's pool."""
    scheduled = lengths + layout.speculative_tokens + (1 if layout.speculation else 0)
    copies = 2 if layout.match_unit else 0  # A partial block is copied when it is hit, and when it is cached.
    blocks: Ints = np.sum(
        [
            -(-scheduled // group.block_size) + group.spare_blocks + int(group.saves_in_step) + copies
            for group in layout.groups
        ],
        axis=0,
    )
    return blocks


def tier_chunks_at_most(lengths: Ints, layout: Layout) -> Ints:
    """Return the most chunks that a request of each length, with its output, can take in the tier."""
    tier = layout.cache_tier
    assert tier
    sizes = [group.block_size for group in layout.groups]
    if tier.kind == "lmcache":
        sizes = [tier.chunk_size]
    elif len(set(sizes)) == 1:  # vLLM's built-in tiers count each group's chunks separately.
        sizes = [tier.chunk_size] * len(sizes)
    chunks: Ints = np.sum([-(-lengths // size) for size in sizes], axis=0)
    return chunks


def describe_shortfalls(
    what: str, trace: Trace, hits: Sequence[int], layout: Layout, with_tier: bool = True
) -> Iterator[str]:
    """Describe each cache in which sequential requests hit far less than its lower bound."""
    gpu_bound = local_lower_bound(trace, layout)
    tier_bound = tier_lower_bound(trace, layout) if with_tier else gpu_bound
    tier_only = np.where(tier_bound > gpu_bound, tier_bound, 0)
    for cache, bound in (("the cache", gpu_bound), ("only the second cache tier", tier_only)):
        reused = np.minimum(hits, bound)
        if reused.sum() < _MIN_REUSED_SHARE * bound.sum():
            yield (
                f"{what} reused {reused.sum():,} of the {bound.sum():,} repeated tokens that {cache} is "
                f"large enough to keep. {np.count_nonzero((bound > 0) & (reused == 0))} of the "
                f"{np.count_nonzero(bound)} requests that repeat such tokens hit nothing."
            )


def local_lower_bound(trace: Trace, layout: Layout) -> Ints:
    """Return a lower bound on each sequential request's hit in vLLM's GPU cache."""
    if not layout.prefix_caching:
        return np.zeros(len(trace), dtype=np.int64)
    lengths = trace.input_lengths + trace.output_lengths
    kept = np.sum([_blocks_kept(group, lengths) for group in layout.groups], axis=0)
    while_running = np.sum([_blocks_while_running(group, lengths, layout) for group in layout.groups], axis=0)
    capacity = None if layout.num_blocks is None else layout.num_blocks - 1 - while_running
    blocks = _repeated_blocks(trace, layout.block_size, _oldest_that_fits(kept, capacity), layout)
    return blocks * layout.block_size


def tier_lower_bound(trace: Trace, layout: Layout) -> Ints:
    """Return a lower bound on each sequential request's hit in the cache tier behind the GPU cache."""
    if not (tier := layout.cache_tier):
        return np.zeros(len(trace), dtype=np.int64)
    kept = tier_chunks_at_most(trace.input_lengths + trace.output_lengths, layout)
    capacity = None if tier.num_chunks is None else int(tier.num_chunks * USABLE_TIER_SHARE)
    unit = layout.tier_unit
    return _repeated_blocks(trace, unit, _oldest_that_fits(kept, capacity), layout) * unit


def _blocks_to_resume(group: KvCacheGroup) -> int | None:
    """Return how many blocks a group needs to resume at one point, or None if it needs all earlier blocks."""
    if group.kind == SLIDING_WINDOW and group.window:
        return -(-group.window // group.block_size) + 1
    return 1 if group.kind == MAMBA and not group.saves_every_state else None


def _blocks_kept(group: KvCacheGroup, lengths: Ints) -> Ints:
    """Return how many blocks each request may leave cached in a group."""
    all_blocks = -(-lengths // group.block_size)
    blocks_per_point = _blocks_to_resume(group)
    # The sliding windows before the prompt's end and the output's end overlap, so they count as one.
    points = _RESUME_POINTS - 1 if group.kind == SLIDING_WINDOW else _RESUME_POINTS
    return all_blocks if blocks_per_point is None else np.minimum(all_blocks, points * blocks_per_point)


def _blocks_while_running(group: KvCacheGroup, lengths: Ints, layout: Layout) -> Ints:
    """Return how many more blocks each request holds in a group only while it runs."""
    if group.kind == SLIDING_WINDOW:
        step_tokens = np.minimum(lengths, layout.prefill_chunk)
    else:
        step_tokens = np.zeros_like(lengths)
    state_blocks = 1 if group.kind == MAMBA else 0
    step_blocks: Ints = -(-(step_tokens + layout.speculative_tokens) // group.block_size)
    return step_blocks + group.spare_blocks + state_blocks


def _oldest_that_fits(kept: Ints, capacity: Ints | int | None) -> Ints:
    """Return, for each request, the oldest request that cannot have been evicted yet.

    All requests from that one to this one fit into `capacity` together, even if they share nothing.
    """
    if capacity is None:
        return np.zeros(len(kept), dtype=np.int64)
    cumulative = np.cumsum(kept)
    return np.searchsorted(cumulative - kept, cumulative - capacity)


def _repeated_blocks(trace: Trace, size: int, oldest: Ints, layout: Layout) -> Ints:
    """Return how many blocks each request must be able to reuse from the requests since `oldest`."""
    last_sent, last_point = (np.full(trace.key_count(size), _NEVER, dtype=np.int32) for _ in range(2))
    blocks = np.zeros(len(trace), dtype=np.int64)
    for index, length in enumerate(trace.input_lengths.tolist()):
        keys = trace.block_keys(index, size)[: (length - 1) // size]  # The last token is always computed.
        shared = keys[: np.count_nonzero(last_sent[keys] >= oldest[index])]
        points = np.flatnonzero(last_point[shared] >= oldest[index])
        blocks[index] = len(shared) if layout.resumes_anywhere else points.max(initial=-1) + 1
        last_sent[keys] = last_point[keys[-1:]] = last_point[shared[-1:]] = index
    return np.maximum(blocks - _units_given_up(layout), 0)
