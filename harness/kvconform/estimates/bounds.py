"""What can be proved of the hits when the first request goes alone and the rest go in any order."""

from dataclasses import dataclass

import numpy as np

from kvconform.estimates.ideal import ideal_hits
from kvconform.layout import Layout
from kvconform.traces.trace import Trace


@dataclass(frozen=True)
class HitBounds:
    least: list[int]
    most: list[int]
    total: int


def hit_bounds(trace: Trace, layout: Layout) -> HitBounds:
    block_size = layout.block_size if not layout.unknowns else 1
    reusable = (trace.input_lengths - 1) // block_size * block_size * layout.prefix_caching
    earlier = ideal_hits(trace, block_size)
    later = ideal_hits(trace.select(np.arange(len(trace))[::-1]), block_size)[::-1]
    most = np.minimum(np.maximum(earlier, later), reusable)
    # Whoever takes a free block already holds the prefix that all share, so that is never evicted.
    least = np.full(len(trace), min(earlier[1:].min(initial=reusable.min()), reusable.min()))
    least *= layout.is_plain  # other layouts cache only some points of a prefix
    least[0] = most[0] = 0
    # Each distinct block is computed at least once, whichever request gets to it first.
    return HitBounds(least.tolist(), most.tolist(), int(earlier.sum()))
