"""How much a metric changed between the two sides of a gate, and how sure that is.

docs/concepts/load.md explains the rules, under which a worse or noisier new side never passes more easily.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Literal

import numpy as np

CONFIDENCE = 0.95
FEWEST_SEEDS = 4
"""With fewer seeds, a change passes only if it is within the limit in every seed."""
LIMITS_IN_A_BOUND = 5
"""A change that the seeds cannot resolve passes only if it is surely under this many times the limit."""
_FLOORS_TRIED = 200

Outcome = Literal["within", "bounded", "unresolved", "over"]


@dataclass(frozen=True)
class MetricChange:
    """The change of one metric, in percent of its mean on the old side. More is worse."""

    by_seed: tuple[float, ...]
    is_exact: bool = False
    """There is no noise to estimate, because the requests were sequential or the sides were identical."""
    is_paired: bool = True
    """False if one side has a single seed, which each seed of the other side is compared with."""

    @property
    def percent(self) -> float:
        # Rounded, so that a change of exactly the limit is not taken to be over it.
        return round(fmean(self.by_seed), 6)

    def interval(self, confidence: float = CONFIDENCE) -> tuple[float, float]:
        """Return Student's confidence interval, without the part of its top that only good seeds cause."""
        if self.is_exact:
            return self.percent, self.percent
        if (count := len(self.by_seed)) == 1:
            return -math.inf, math.inf
        from scipy.special import stdtrit  # only a gate under load needs scipy, which is slow to import

        width = stdtrit(count - 1, (1 + confidence) / 2) * math.sqrt(1 / count + (not self.is_paired))
        # A seed in which the new side did unusually well widens the interval at both ends. Doing worse in
        # that seed would then help it to pass. So the top is the lowest that any worse result would get.
        floors = np.linspace(min(self.by_seed), max(self.by_seed), _FLOORS_TRIED)
        worse = np.maximum(self.by_seed, floors[:, None])
        high = (worse.mean(axis=1) + width * worse.std(axis=1, ddof=1)).min()
        return round(float(self.percent - width * stdev(self.by_seed)), 6), round(float(high), 6)

    def against(self, limit: float, confidence: float = CONFIDENCE) -> Outcome:
        """Place the change on one side of a limit. "within" and "bounded" pass."""
        low, high = self.interval(confidence)
        if low > limit:
            return "over"
        if high <= limit:
            return "within"
        is_bounded = self.percent <= limit and high < LIMITS_IN_A_BOUND * limit
        return "bounded" if is_bounded and len(self.by_seed) >= FEWEST_SEEDS else "unresolved"

    def passes(self, limit: float) -> bool:
        return self.against(limit) in ("within", "bounded")


def shift_between(old: Sequence[float], new: Sequence[float], is_exact: bool = False) -> MetricChange:
    """Compare a metric's values, which are given in the order of their seeds."""
    seeds = min(len(old), len(new))
    is_paired = is_exact or seeds > 1
    if is_paired:
        old, new = old[:seeds], new[:seeds]
    differences, mean = np.subtract(new, old), fmean(old)
    # The old side can be zero only where a case's step times give tokens no cost.
    percents = 100 * differences / mean if mean else 100.0 * np.sign(differences)
    return MetricChange(tuple(percents.tolist()), is_exact, is_paired)
