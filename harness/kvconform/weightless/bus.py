"""Models the links over which KV is copied.

On a server a copy takes no time. In a simulation it takes time on the virtual clock.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from random import Random

FETCH, STORE, PEER, LOOKUP = "fetch", "store", "peer", "lookup"
DISK, DISK_WRITE = "disk", "disk write"
# Fault injection slows each copy, reports its end late, and fails a share of the fetches.
_MEAN_COPY_DELAY_S = 0.02
_MEAN_REPORT_DELAY_S = 0.03
_FAILING_SHARE = 0.08


@dataclass(eq=False)
class Copy:
    """One copy of KV that is in flight on a `Bus`."""

    end_s: float
    reported_s: float
    """When the last rank reports the copy as finished. Reports may arrive out of order."""
    on_end: Callable[[], object] | None
    """The callback that moves the data when the copy ends. None once it has run."""


class Bus:
    """The links of one engine, with a queue of copies for each lane (such as fetch or store) and rank."""

    def __init__(self) -> None:
        self.now = 0.0
        self.bytes_per_s: dict[str, float] = {}
        self.delay_rng: Random | None = None
        """The random source for injected delays, or None if that fault is off."""
        self.failure_rng: Random | None = None
        """The random source for injected fetch failures, or None if that fault is off."""
        self.failed_fetches = self.sent_copies = 0
        self.longest_copy_s = self._stalled_s = 0.0
        self._free_at: dict[tuple[str, int], float] = {}
        self._in_flight: list[Copy] = []

    def send(self, lane: str, size: int, on_end: Callable[[], object] | None = None, rank: int = 0) -> Copy:
        """Queue a copy of `size` bytes, and call `on_end` to move the data when the copy ends.

        The copies of one rank on one lane end in the order in which they were sent.
        """
        copy_delay_s = self.delay_rng.expovariate(1 / _MEAN_COPY_DELAY_S) if self.delay_rng else 0
        report_delay_s = self.delay_rng.expovariate(1 / _MEAN_REPORT_DELAY_S) if self.delay_rng else 0
        start = max(self._free_at.get((lane, rank), 0), self.now)
        end = self._free_at[lane, rank] = start + size / self.bytes_per_s.get(lane, math.inf) + copy_delay_s
        copy = Copy(end, end + report_delay_s, on_end)
        self._in_flight.append(copy)
        self.sent_copies += 1
        self.longest_copy_s = max(self.longest_copy_s, copy.reported_s - self.now)
        self.advance(self.now)
        return copy

    def advance(self, now: float) -> None:
        """Move the clock forward to `now`, and complete the copies that have ended by then."""
        self.now = max(self.now, now)
        if self._in_flight:
            for copy in sorted(self._in_flight, key=lambda queued: queued.end_s):
                if copy.on_end and copy.end_s <= self.now:
                    on_end, copy.on_end = copy.on_end, None
                    on_end()
            self._in_flight = [copy for copy in self._in_flight if not self.is_finished(copy)]

    def is_finished(self, copy: Copy) -> bool:
        return copy.reported_s <= self.now

    def wait(self, copies: Iterable[Copy]) -> None:
        """Advance the clock until all `copies` are reported, and count that time as a stall of the step."""
        until = max([self.now, *(copy.reported_s for copy in copies)])
        self._stalled_s += until - self.now
        self.advance(until)

    def take_stall_s(self) -> float:
        """Return the time spent waiting for copies since the last call."""
        stalled, self._stalled_s = self._stalled_s, 0
        return stalled

    @property
    def next_report_s(self) -> float | None:
        """The time at which the next copy is reported, or None if no copy is in flight."""
        return min((copy.reported_s for copy in self._in_flight), default=None)

    def should_fail_fetch(self) -> bool:
        """Return whether fault injection should fail the next fetch, and count the failure if so."""
        is_failing = bool(self.failure_rng and self.failure_rng.random() < _FAILING_SHARE)
        if is_failing:
            self.failed_fetches += 1
        return is_failing
