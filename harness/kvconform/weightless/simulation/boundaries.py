"""Finds the decode steps in which a request may allocate, cache or free a block."""

from dataclasses import dataclass
from typing import NamedTuple

from ..protocol import KvCacheGroup

# The scheduler and its KV connector may act on a full block for this many steps after it has filled.
_STEPS_AFTER_A_BOUNDARY = 3


@dataclass(frozen=True)
class DecodeShape:
    """What one decode step does for each request, and how far the scheduler works ahead of it."""

    scheduled: int
    """The tokens that a step computes, including the speculative tokens."""
    output: int
    steps_in_flight: int
    """The steps that are scheduled while their output is not handled: 1 with async scheduling, else 0."""
    frees_behind: int
    """The tokens in flight that the release does not count when it frees blocks behind a sliding window."""
    allocates_ahead: int
    hashes_ahead: int

    @property
    def is_speculative(self) -> bool:
        return self.scheduled > 1 or self.allocates_ahead > 0


class Boundary(NamedTuple):
    """A step from token p is on this boundary if a multiple of `unit` lies in (p + `low`, p + `high`]."""

    unit: int
    low: int
    high: int


def boundaries_of(group: KvCacheGroup, unit: int, shape: DecodeShape, with_margin: bool) -> set[Boundary]:
    """Return the boundaries of a KV cache group whose blocks hold `unit` tokens.

    Without speculation, a request allocates, caches and frees a block in one step each, and these steps
    mostly coincide. Everything else gets a margin of several steps on both sides.
    """
    is_known = group.kind in ("full_attention", "mamba") or (
        group.kind == "sliding_window" and (group.window or 0) >= 2 * unit
    )
    if with_margin or shape.is_speculative or not is_known:
        low = -_STEPS_AFTER_A_BOUNDARY * shape.scheduled - shape.hashes_ahead
        high = shape.scheduled + shape.allocates_ahead
        return {Boundary(unit, offset + low, offset + high) for offset in (0, 1 - (group.window or 1))}
    allocation, caching = 0, 1 - shape.steps_in_flight
    # A Mamba state is freed when the next state is complete, or else once the next block has a token.
    windows = (1, 2) if group.kind == "mamba" else filter(None, [group.window])
    offsets = allocation, caching, *(1 - window - shape.frees_behind for window in windows)
    return {Boundary(unit, offset % unit - 1, offset % unit) for offset in offsets}


def steps_before(boundary: Boundary, positions: list[int], tokens_per_step: int) -> int:
    """Return how many steps the requests at these token positions take before one is on the boundary."""
    unit, low, high = boundary
    past = [(position + high) % unit for position in positions]
    if min(past) < high - low:
        return 0
    return (unit - 1 - max(past)) // tokens_per_step + 1
