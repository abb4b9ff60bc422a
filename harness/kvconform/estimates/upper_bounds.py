"""Computes an upper bound on any cache's hits, whatever the order in which concurrent requests run."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvconform.estimates.ideal import ideal_hits
from kvconform.layout import Layout
from kvconform.traces.trace import Trace


@dataclass(frozen=True)
class UpperBounds:
    """The most tokens that each request can hit, and the most that all can hit together."""

    per_request: list[int]
    total: int


def upper_bounds(trace: Trace, layout: Layout, may_be_overtaken: NDArray[np.bool_]) -> UpperBounds:
    """Return the upper bounds for a trace whose requests are in the order of sending.

    A request that later requests may overtake can also reuse their prefixes.
    """
    if not (layout.prefix_caching or layout.tiers):
        return UpperBounds([0] * len(trace), 0)
    unit = 1 if layout.unknowns or layout.tiers else layout.block_size
    max_hits = earlier = ideal_hits(trace, unit, with_replies=True)
    if may_be_overtaken.any():
        later = ideal_hits(trace.select(np.arange(len(trace))[::-1]), unit, with_replies=True)[::-1]
        max_hits = np.where(may_be_overtaken, np.maximum(earlier, later), earlier)
    if not layout.tiers:  # The last token is always computed, although some KV connectors count it.
        max_hits = np.minimum(max_hits, (trace.input_lengths - 1) // unit * unit)
    # Each distinct block is computed at least once, whichever request gets to it first.
    return UpperBounds(max_hits.tolist(), int(earlier.sum()))
