"""The change in a metric between the two sides of a gate, and its confidence interval.

docs/concepts/load.md explains the rules, under which a worse or noisier new side never passes more easily.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Literal

import numpy as np

CONFIDENCE = 0.95
MIN_SEEDS_TO_PASS = 4
"""The seeds that a noisy change needs to pass. With fewer, it must be within the limit in every seed."""
BOUND_FACTOR = 5
"""An interval that spans the limit passes only if its top is under this multiple of the limit."""
_LOWER_BOUNDS_TRIED = 200

Outcome = Literal["within", "bounded", "unresolved", "over"]


@dataclass(frozen=True)
class MetricChange:
    """The change of one metric, in percent of its mean on the old side. More is worse."""

    by_seed: tuple[float, ...]
    is_exact: bool = False
    """True if there is no noise, because the requests were sequential or the sides were identical."""
    is_paired: bool = True
    """False if one side has a single seed, which each seed of the other side is compared with."""

    @property
    def percent(self) -> float:
        """Return the mean change over the seeds."""
        # Rounding keeps a change of exactly the limit from counting as over the limit.
        return round(fmean(self.by_seed), 6)

    def interval(self, confidence: float = CONFIDENCE) -> tuple[float, float]:
        """Return Student's confidence interval, except that unusually good seeds do not raise its top."""
        if self.is_exact:
            return self.percent, self.percent
        if (count := len(self.by_seed)) == 1:
            return -math.inf, math.inf
        from scipy.special import stdtrit  # SciPy is slow to import, and only loads need it.

        # An unpaired comparison also carries the full variance of the side that has a single seed.
        variance_factor = 1 / count if self.is_paired else 1 / count + 1
        width = stdtrit(count - 1, (1 + confidence) / 2) * math.sqrt(variance_factor)
        # A seed in which the new side did unusually well widens the interval at both ends. Doing worse in
        # that seed would then help it to pass. So the top is the lowest that any worse result would get.
        lower_bounds = np.linspace(min(self.by_seed), max(self.by_seed), _LOWER_BOUNDS_TRIED)
        worse = np.maximum(self.by_seed, lower_bounds[:, None])
        high = (worse.mean(axis=1) + width * worse.std(axis=1, ddof=1)).min()
        return round(float(self.percent - width * stdev(self.by_seed)), 6), round(float(high), 6)

    def against(self, limit: float, confidence: float = CONFIDENCE) -> Outcome:
        """Return where the change lies relative to a limit. "within" and "bounded" pass.

        "bounded" means that the interval spans the limit, but the mean is within it and the top is under
        BOUND_FACTOR times the limit.
        """
        low, high = self.interval(confidence)
        if low > limit:
            return "over"
        if high <= limit:
            return "within"
        is_bounded = self.percent <= limit and high < BOUND_FACTOR * limit
        return "bounded" if is_bounded and len(self.by_seed) >= MIN_SEEDS_TO_PASS else "unresolved"

    def passes(self, limit: float) -> bool:
        return self.against(limit) in ("within", "bounded")


def metric_change_between(old: Sequence[float], new: Sequence[float], is_exact: bool = False) -> MetricChange:
    """Return the change between a metric's old and new values, which are in the order of their seeds."""
    seeds = min(len(old), len(new))
    is_paired = is_exact or seeds > 1
    if is_paired:
        old, new = old[:seeds], new[:seeds]
    differences = np.subtract(new, old)
    mean = fmean(old)
    # The old side can be zero only where a case's step times give tokens no cost.
    percents = 100 * differences / mean if mean else 100.0 * np.sign(differences)
    return MetricChange(tuple(percents.tolist()), is_exact, is_paired)
