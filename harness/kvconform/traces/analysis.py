"""Statistics of a trace, including its hit rate at every cache size, computed in one pass."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvconform.support.documents import Document
from kvconform.support.progress import progress
from kvconform.traces.trace import Floats, Ints, Trace


@dataclass(frozen=True)
class BlockReuse:
    """The reuses of complete blocks in a trace. Each array has one entry per reuse."""

    distances: Ints
    """The size in blocks of the smallest LRU cache in which each reuse hits."""
    gaps_s: Floats
    """The seconds since the block was last used."""


class _RunningTotals:
    """A Fenwick tree, which updates a count or sums a range of counts in logarithmic time."""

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
        """Return the sum of the counts at positions after `index`."""
        total = self._total
        index += 1
        while index:
            total -= self._tree[index]
            index &= index - 1
        return total


def measure_reuse(trace: Trace) -> BlockReuse:
    """Measure the LRU distance and the time gap of every reuse of a complete block.

    Blocks are touched from tail to head, as engines do, so that a prefix outlives the blocks that extend it.
    The blocks that were last used by the same request are adjacent in LRU order, so they are counted per
    request. A request therefore costs one step for each earlier request that it reuses, not for each block.
    """
    last_request = np.full(trace.node_count, -1)
    blocks_last_used_by = _RunningTotals(len(trace))
    distances, gaps = [np.empty(0, dtype=np.int64)], [np.empty(0)]
    for index in progress(range(len(trace)), "analyzing"):
        blocks = trace.path(index)[: trace.input_lengths[index] // trace.block_size]
        sources = last_request[blocks]
        sources = sources[sources >= 0]
        # Later blocks of a path were last used by older requests, so newest first is also block order.
        source_counts = list(
            zip(*(part[::-1].tolist() for part in np.unique(sources, return_counts=True)), strict=True)
        )
        distances += [
            blocks_last_used_by.after(source) + np.arange(1, count + 1) for source, count in source_counts
        ]
        gaps.append(trace.arrivals[index] - trace.arrivals[sources])
        for source, count in source_counts:
            blocks_last_used_by.add(source, -count)
        blocks_last_used_by.add(index, len(blocks))
        last_request[blocks] = index
    return BlockReuse(np.concatenate(distances), np.concatenate(gaps))


def hit_rate(trace: Trace, reuse: BlockReuse, cache_blocks: float = np.inf) -> float:
    """Return the fraction of prompt tokens that hit in an LRU cache of `cache_blocks` blocks."""
    return float((reuse.distances <= cache_blocks).sum() * trace.block_size / trace.input_lengths.sum())


def distributions(trace: Trace, reuse: BlockReuse) -> dict[str, NDArray[np.number]]:
    """Return the samples of each distribution that `kvconform analyze` reports, by name."""
    return {
        "input_tokens": trace.input_lengths,
        "output_tokens": trace.output_lengths,
        "requests_per_session": np.bincount(trace.sessions),
        "arrival_gap_s": np.diff(trace.arrivals),
        "reuse_gap_s": reuse.gaps_s,
        "reuse_distance_tokens": reuse.distances * trace.block_size,
    }


def cache_sizes(reuses: list[BlockReuse]) -> list[int]:
    """Return cache sizes of 1, 2, 5, 10, 20, ... blocks, up to the first in which every reuse hits."""
    largest = max(int(reuse.distances.max(initial=1)) for reuse in reuses)
    sizes = [step * 10**power for power in range(len(str(largest)) + 1) for step in (1, 2, 5)]
    return sizes[: next(position for position, size in enumerate(sizes) if size >= largest) + 1]


def summarize(trace: Trace, reuse: BlockReuse, sizes: list[int], kv_bytes_per_token: int | None) -> Document:
    """Return a trace's totals, distributions and hit rate at each cache size, as a JSON object."""
    duration = float(trace.arrivals[-1] - trace.arrivals[0])
    return {
        "requests": len(trace),
        "sessions": int(trace.sessions.max()) + 1,
        "prompt_tokens": int(trace.input_lengths.sum()),
        "block_size": trace.block_size,
        "duration_s": duration,
        "requests_per_s": len(trace) / duration if duration else None,
        "ideal_hit_rate": hit_rate(trace, reuse),
        "distributions": {
            name: _mean_and_percentiles(values) for name, values in distributions(trace, reuse).items()
        },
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


def _mean_and_percentiles(values: NDArray[np.number]) -> dict[str, float] | None:
    if not len(values):
        return None
    ranks = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
    return {"mean": float(values.mean())} | {
        name: float(np.percentile(values, rank)) for name, rank in ranks.items()
    }


def ks_distance(first: Ints, second: Ints) -> float:
    """Return the Kolmogorov-Smirnov distance, the largest gap between the CDFs of two samples."""
    values = np.union1d(first, second)
    shares = [np.sort(sample).searchsorted(values, "right") / len(sample) for sample in (first, second)]
    return float(np.abs(shares[0] - shares[1]).max())
