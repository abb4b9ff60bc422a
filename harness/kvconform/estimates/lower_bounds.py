"""The least that a working cache hits, by no release's rules.

docs/concepts/cache-models.md gives the reasoning.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from kvconform.layout import FULL_ATTENTION, MAMBA, SLIDING_WINDOW, Layout
from kvconform.traces.trace import Ints, Trace
from kvconform.weightless.protocol import KvCacheGroup

# A request may leave a point to resume at where it parts from another, and at the ends of prompt and output.
_POINTS_OF_A_REQUEST = 3
_SHARE_THAT_A_TIER_KEEPS = 0.5  # LMCache evicts long before it is full
_LEAST_SHARE = 0.6  # docs/concepts/cache-models.md has what working releases reach
_NEVER = -1


def shortfalls(what: str, trace: Trace, hits: Sequence[int], layout: Layout) -> Iterator[str]:
    """Describe each cache in which sequential requests hit far less than its lower bound."""
    own, in_tiers = own_floor(trace, layout), tier_floor(trace, layout)
    for cache, floor in (("the cache", own), ("only its second tier", in_tiers * (in_tiers > own))):
        given = np.minimum(hits, floor)
        if given.sum() < _LEAST_SHARE * floor.sum():
            yield (
                f"{what} reused {given.sum():,} of the {floor.sum():,} repeated tokens that {cache} has room "
                f"for. {np.count_nonzero((floor > 0) & (given == 0))} of {np.count_nonzero(floor)} repeats "
                "hit nothing."
            )


def own_floor(trace: Trace, layout: Layout) -> Ints:
    """For each request, sent one at a time, what vLLM's own cache has room to give."""
    if not layout.prefix_caching:
        return np.zeros(len(trace), dtype=np.int64)
    lengths = trace.input_lengths + trace.output_lengths
    kept = np.sum([_blocks_kept(group, lengths) for group in layout.groups], axis=0)
    in_steps = np.sum([_blocks_in_steps(group, lengths, layout) for group in layout.groups], axis=0)
    room = None if layout.num_blocks is None else layout.num_blocks - 1 - in_steps
    blocks = _repeated_blocks(trace, layout.block_size, _oldest_with_room(kept, room), layout)
    return blocks * layout.block_size


def tier_floor(trace: Trace, layout: Layout) -> Ints:
    """The same for the tiers behind it."""
    floor = np.zeros(len(trace), dtype=np.int64)
    for tier in layout.tiers:
        kept = -(-(trace.input_lengths + trace.output_lengths) // tier.chunk_size)
        kept *= 1 if tier.kind == "lmcache" else len(layout.groups)  # vLLM's tiers count each group's chunks
        room = tier.num_chunks and int(tier.num_chunks * _SHARE_THAT_A_TIER_KEEPS)
        chunks = _repeated_blocks(trace, tier.chunk_size, _oldest_with_room(kept, room), layout)
        floor = np.maximum(floor, chunks * tier.chunk_size)
    return floor


def _reach(group: KvCacheGroup) -> int | None:
    """The blocks that it needs to resume at one point. None for all that come before it."""
    if group.kind == SLIDING_WINDOW and group.window:
        return -(-group.window // group.block_size) + 1
    return 1 if group.kind == MAMBA and not group.saves_every_state else None


def _blocks_kept(group: KvCacheGroup, lengths: Ints) -> Ints:
    whole, reach = -(-lengths // group.block_size), _reach(group)
    # The windows before the two ends overlap, so one is enough for both.
    points = _POINTS_OF_A_REQUEST - (group.kind == SLIDING_WINDOW)
    return whole if reach is None else np.minimum(whole, points * reach)


def _blocks_in_steps(group: KvCacheGroup, lengths: Ints, layout: Layout) -> Ints:
    """What a request holds only while it runs."""
    drafts = layout.speculation.drafts if layout.speculation else 0
    passing = np.minimum(lengths, layout.prefill_chunk) if group.kind == SLIDING_WINDOW else lengths * 0
    return -(-(passing + drafts) // group.block_size) + group.spare_blocks + (group.kind == MAMBA)


def _oldest_with_room(kept: Ints, room: Ints | int | None) -> Ints:
    """For each request, the first from which all up to itself fit together, even if they shared nothing."""
    if room is None:
        return np.zeros(len(kept), dtype=np.int64)
    after = np.cumsum(kept)
    return np.searchsorted(after - kept, after - room)


def _repeated_blocks(trace: Trace, size: int, oldest: Ints, layout: Layout) -> Ints:
    resumes_anywhere = all(group.kind == FULL_ATTENTION for group in layout.groups) and not layout.unknowns
    last_sent, last_point = (np.full(trace.key_count(size), _NEVER, dtype=np.int32) for _ in range(2))
    blocks = np.zeros(len(trace), dtype=np.int64)
    for index, length in enumerate(trace.input_lengths.tolist()):
        keys = trace.block_keys(index, size)[: (length - 1) // size]  # the last token is always computed
        shared = keys[: np.count_nonzero(last_sent[keys] >= oldest[index])]
        points = np.flatnonzero(last_point[shared] >= oldest[index])
        blocks[index] = len(shared) if resumes_anywhere else points.max(initial=-1) + 1
        last_sent[keys] = last_point[keys[-1:]] = last_point[shared[-1:]] = index
    # With draft layers, some releases give up the last block.
    may_drop = layout.unknowns or (layout.speculation and layout.speculation.has_draft_layers)
    return np.maximum(blocks - bool(may_drop), 0)
