"""A trace's shape, and its hit rate at every cache size from one pass."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvconform.support.documents import Document
from kvconform.support.progress import progress
from kvconform.traces.trace import Floats, Ints, Trace


@dataclass(frozen=True)
class BlockReuse:
    """One entry for each time a complete block is used again."""

    distances: Ints
    """The smallest LRU cache, in blocks, in which that use hits."""
    gaps_s: Floats


class _RunningTotals:
    """A Fenwick tree."""

    def __init__(self, size: int) -> None:
        self._tree = [0] * (size + 1)
        self._total = 0

    def add(self, index: int, amount: int) -> None:
        self._total += amount
        index += 1
        while index < len(self._tree):
            self._tree[index] += amount
            index += index & -index

    def after(self, index: int) -> int:
        total, index = self._total, index + 1
        while index:
            total -= self._tree[index]
            index &= index - 1
        return total


def measure_reuse(trace: Trace) -> BlockReuse:
    """Blocks are touched tail to head, as engines do, so that a prefix outlives what extends it.

    The blocks that one request used last lie together in the LRU order. So it is enough to count them by
    request, and a request costs a step for each earlier one that it draws on, not for each block.
    """
    last_user = np.full(trace.node_count, -1)
    still_last = _RunningTotals(len(trace))
    distances, gaps = [np.empty(0, dtype=np.int64)], [np.empty(0)]
    for index in progress(range(len(trace)), "analyzing"):
        blocks = trace.path(index)[: trace.input_lengths[index] // trace.block_size]
        users = last_user[blocks]
        users = users[users >= 0]
        # Along a path the last users only get older, so this is also the order of the blocks.
        drawn_on = list(
            zip(*(part[::-1].tolist() for part in np.unique(users, return_counts=True)), strict=True)
        )
        distances += [still_last.after(user) + np.arange(1, count + 1) for user, count in drawn_on]
        gaps.append(trace.arrivals[index] - trace.arrivals[users])
        for user, count in drawn_on:
            still_last.add(user, -count)
        still_last.add(index, len(blocks))
        last_user[blocks] = index
    return BlockReuse(np.concatenate(distances), np.concatenate(gaps))


def hit_rate(trace: Trace, reuse: BlockReuse, cache_blocks: float = np.inf) -> float:
    return float((reuse.distances <= cache_blocks).sum() * trace.block_size / trace.input_lengths.sum())


def distributions(trace: Trace, reuse: BlockReuse) -> dict[str, NDArray[np.number]]:
    return {
        "input_tokens": trace.input_lengths,
        "output_tokens": trace.output_lengths,
        "requests_per_session": np.bincount(trace.sessions),
        "arrival_gap_s": np.diff(trace.arrivals),
        "reuse_gap_s": reuse.gaps_s,
        "reuse_distance_tokens": reuse.distances * trace.block_size,
    }


def cache_sizes(reuses: list[BlockReuse]) -> list[int]:
    """1, 2, 5, 10, 20, ... blocks, up to the first size that holds every reuse."""
    largest = max(int(reuse.distances.max(initial=1)) for reuse in reuses)
    sizes = [step * 10**power for power in range(len(str(largest)) + 1) for step in (1, 2, 5)]
    return sizes[: next(place for place, size in enumerate(sizes) if size >= largest) + 1]


def summarize(trace: Trace, reuse: BlockReuse, sizes: list[int], kv_bytes_per_token: int | None) -> Document:
    duration = float(trace.arrivals[-1] - trace.arrivals[0])
    return {
        "requests": len(trace),
        "sessions": int(trace.sessions.max()) + 1,
        "prompt_tokens": int(trace.input_lengths.sum()),
        "block_size": trace.block_size,
        "duration_s": duration,
        "requests_per_s": len(trace) / duration if duration else None,
        "ideal_hit_rate": hit_rate(trace, reuse),
        "distributions": {name: _spread(values) for name, values in distributions(trace, reuse).items()},
        "hit_rate_by_cache_size": [
            {
                "blocks": blocks,
                "tokens": blocks * trace.block_size,
                "gib": blocks * trace.block_size * kv_bytes_per_token / 2**30 if kv_bytes_per_token else None,
                "hit_rate": hit_rate(trace, reuse, blocks),
            }
            for blocks in sizes
        ],
    }


def _spread(values: NDArray[np.number]) -> dict[str, float] | None:
    if not len(values):
        return None
    ranks = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
    return {"mean": float(values.mean())} | {
        name: float(np.percentile(values, rank)) for name, rank in ranks.items()
    }


def ks_distance(one: Ints, other: Ints) -> float:
    """The largest gap between the two cumulative distributions."""
    values = np.union1d(one, other)
    shares = [np.sort(sample).searchsorted(values, "right") / len(sample) for sample in (one, other)]
    return float(np.abs(shares[0] - shares[1]).max())
