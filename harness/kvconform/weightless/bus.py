"""The links over which KV is copied. A server's take no time. Under load they are on the virtual clock."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from random import Random

LOAD, STORE, DISK, PEER, LOOKUP = "load", "store", "disk", "peer", "lookup"
# What a hostile link adds: the mean of a copy's further time, that of a late report, and the failures.
_SLOWER_S, _LATER_S, _FAILING_SHARE = 0.02, 0.03, 0.08


@dataclass(eq=False)
class Copy:
    end_s: float
    told_s: float
    """When the last of the ranks reports it, which need not be in the order of sending."""
    land: Callable[[], object] | None


class Bus:
    def __init__(self) -> None:
        self.now = 0.0
        self.bytes_per_s: dict[str, float] = {}
        self.delays: Random | None = None
        self.failing: Random | None = None
        self.failures = 0
        self._stalled_s = 0.0
        self._free_at: dict[tuple[str, int], float] = {}
        self._flying: list[Copy] = []

    def send(self, lane: str, size: int, land: Callable[[], object] | None = None, rank: int = 0) -> Copy:
        """A rank's copies on a lane end in the order of sending. `land` moves the data, at that end."""
        slower, later = (
            self.delays.expovariate(1 / mean) if self.delays else 0 for mean in (_SLOWER_S, _LATER_S)
        )
        start = max(self._free_at.get((lane, rank), 0), self.now)
        end = self._free_at[lane, rank] = start + size / self.bytes_per_s.get(lane, math.inf) + slower
        self._flying.append(copy := Copy(end, end + later, land))
        self.advance(self.now)
        return copy

    def advance(self, now: float) -> None:
        self.now = max(self.now, now)
        if self._flying:
            for copy in sorted(self._flying, key=lambda one: one.end_s):
                if copy.land and copy.end_s <= self.now:
                    land, copy.land = copy.land, None
                    land()
            self._flying = [copy for copy in self._flying if not self.is_over(copy)]

    def is_over(self, copy: Copy) -> bool:
        return copy.told_s <= self.now

    def wait(self, copies: Iterable[Copy]) -> None:
        """The step waits too."""
        until = max([self.now, *(copy.told_s for copy in copies)])
        self._stalled_s += until - self.now
        self.advance(until)

    def take_stall_s(self) -> float:
        stalled, self._stalled_s = self._stalled_s, 0
        return stalled

    @property
    def next_report_s(self) -> float | None:
        return min((copy.told_s for copy in self._flying), default=None)

    def fails(self) -> bool:
        """Whether the next load is to."""
        is_failing = bool(self.failing and self.failing.random() < _FAILING_SHARE)
        self.failures += is_failing
        return is_failing
