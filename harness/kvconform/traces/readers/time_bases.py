"""Time units of traces, and detection of a trace that mixes epoch times with relative times."""

import itertools

from kvconform.errors import InputError

# In seconds or in milliseconds, times from here up are dates, and no real pause is half as long.
EPOCH_TICKS = 1e9
_LONGEST_PAUSE = EPOCH_TICKS / 2

TIME_UNITS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_Moment = tuple[float, str]


class TimeBaseCheck:
    """Detects a mix of epoch and relative times without keeping every row.

    Time is divided into windows as long as the longest plausible pause. A longer pause must then lie between
    two windows, so only the first and last time in each window is kept.
    """

    def __init__(self) -> None:
        self._first: dict[float, _Moment] = {}
        self._last: dict[float, _Moment] = {}
        self._longest_pause = _LONGEST_PAUSE

    def record(self, time: float, where: str) -> None:
        """Record a row's time, and its location for the error message."""
        if not self._first:  # The same pause has more ticks in microseconds or nanoseconds.
            self._longest_pause *= max((epoch_ticks_per_second(time) or 1) / 1000, 1)
        window = time // self._longest_pause
        if window not in self._first or time < self._first[window][0]:
            self._first[window] = time, where
        if window not in self._last or time >= self._last[window][0]:
            self._last[window] = time, where

    def raise_if_mixed(self) -> None:
        """Raise InputError if a gap between recorded times is too long to be a real pause."""
        for before, after in itertools.pairwise(sorted(self._first)):
            (early, early_place), (late, late_place) = self._last[before], self._first[after]
            if late - early > self._longest_pause:
                raise InputError(
                    f"{late_place}: its time {late:.0f} is not on the same clock as {early:g} at "
                    f"{early_place}. Epoch and relative times cannot be mixed. Convert all rows to one kind."
                )


def epoch_ticks_per_second(time: float) -> int | None:
    """Return the ticks per second of the unit that makes `time` a date from 2001 to 2096, or None."""
    return next((ticks for ticks in TIME_UNITS.values() if 1 <= time / ticks / EPOCH_TICKS < 4), None)
