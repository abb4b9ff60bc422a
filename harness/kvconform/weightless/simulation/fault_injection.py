"""Injects aborts and cache resets into a simulated run. bus.py injects the slow copies and failed fetches."""

from collections.abc import Iterator
from random import Random

_ABORTED_SHARE, _MEAN_ABORT_DELAY_S = 0.15, 0.15
_RESETS, _MEAN_RESET_DELAY_S = 3, 0.05


class FaultInjector:
    """Decides at random which requests are aborted, and after which requests the caches are reset."""

    def __init__(self, kinds: tuple[str, ...], seed: int, requests: int) -> None:
        self._rng = Random(f"hostile {seed}")
        self._aborts = "aborts" in kinds
        # A reset near the end would clear the leaked locks that the checks look for.
        first_half = requests // 2 + 1
        resets = _RESETS if "resets" in kinds else 0
        self._reset_after = {self._rng.randrange(first_half) for _ in range(resets)}

    def faults_after_send(self, position: int, now: float) -> Iterator[tuple[float, str]]:
        """Yield the time and kind of each fault that follows the request sent at `position` in the run.

        The kinds are "abort", "reset", and "force" for a reset that also preempts the running requests.
        """
        if self._aborts and self._rng.random() < _ABORTED_SHARE:
            yield now + self._rng.expovariate(1 / _MEAN_ABORT_DELAY_S), "abort"
        if position in self._reset_after:
            yield (
                now + self._rng.expovariate(1 / _MEAN_RESET_DELAY_S),
                self._rng.choice(["reset", "force"]),
            )
