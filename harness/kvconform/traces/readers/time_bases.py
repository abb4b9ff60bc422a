"""Telling, without keeping every row, whether a trace mixes epoch and relative times."""

import itertools

from kvconform.errors import InputError

# In seconds or in milliseconds, times from here up are dates, and no real pause is half as long.
EPOCH_TICKS = 1e9
_LONGEST_PAUSE = EPOCH_TICKS / 2

TIME_UNITS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_Moment = tuple[float, str]


class TimeBaseCheck:
    """Time is cut into stretches as long as the longest pause, so a longer one lies between two of them."""

    def __init__(self) -> None:
        self._first: dict[float, _Moment] = {}
        self._last: dict[float, _Moment] = {}
        self._longest_pause = _LONGEST_PAUSE

    def note(self, time: float, where: str) -> None:
        if not self._first:  # in an epoch's finer units, it has more ticks
            self._longest_pause *= max((ticks_of_an_epoch(time) or 1) / 1000, 1)
        stretch = time // self._longest_pause
        if stretch not in self._first or time < self._first[stretch][0]:
            self._first[stretch] = time, where
        if stretch not in self._last or time >= self._last[stretch][0]:
            self._last[stretch] = time, where

    def refuse_mixed(self) -> None:
        for before, after in itertools.pairwise(sorted(self._first)):
            (early, early_place), (late, late_place) = self._last[before], self._first[after]
            if late - early > self._longest_pause:
                raise InputError(
                    f"{late_place}: its time {late:.0f} is not on the same clock as {early:g} at "
                    f"{early_place}. Epoch and relative times cannot be mixed."
                )


def ticks_of_an_epoch(time: float) -> int | None:
    """The ticks in a second, where one of the units makes a date from 2001 to 2096 of it."""
    return next((ticks for ticks in TIME_UNITS.values() if 1 <= time / ticks / EPOCH_TICKS < 4), None)
