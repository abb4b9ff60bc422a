"""What a hostile load does beside sending requests. The links have their own part, in bus.py."""

from collections.abc import Iterator
from random import Random

_ABORTED_SHARE, _MEAN_PATIENCE_S = 0.15, 0.15
_RESETS, _MEAN_RESET_DELAY_S = 3, 0.05


class FaultInjector:
    def __init__(self, kinds: tuple[str, ...], seed: int, requests: int) -> None:
        self._chance, self._aborts = Random(f"hostile {seed}"), "aborts" in kinds
        early = requests // 2 + 1  # a reset near the end would clear the locks that are looked for
        self._reset_after = {self._chance.randrange(early) for _ in range(_RESETS * ("resets" in kinds))}

    def after_sending(self, place: int, now: float) -> Iterator[tuple[float, str]]:
        """When this request's client hangs up, and when its engine's caches are reset."""
        if self._aborts and self._chance.random() < _ABORTED_SHARE:
            yield now + self._chance.expovariate(1 / _MEAN_PATIENCE_S), "abort"
        if place in self._reset_after:
            yield (
                now + self._chance.expovariate(1 / _MEAN_RESET_DELAY_S),
                self._chance.choice(["reset", "force"]),
            )
