"""The --target option: which points of a sweep meet a limit on TTFT, and which has the fewest GPUs."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from kvconform.errors import InputError
from kvconform.reports.sweep import SweepPoint
from kvconform.support import limits
from kvconform.support.documents import suggestion

TIMING_ERROR = 0.25
"""How far the modelled TTFT was from that of GPUs, at most. docs/concepts/validation.md has the runs."""
_PERCENTILES = {"ttft_p50": "p50", "ttft_p90": "p90"}
# Points that differ in these keys of `load` serve other traffic, or assume other GPUs' speeds. So each of
# their values has an answer of its own.
_QUESTION_KEYS = ("scale", "users", "speedup", "think_s", "max_requests", "warmup", "replies", "speed")

Obstacle = Literal["overloaded", "queue growing", "too few users"]


@dataclass(frozen=True)
class TtftTarget:
    """The limits on TTFT that --target gives."""

    seconds: dict[str, float]
    """The limit for each percentile, "p50" or "p90"."""

    def __str__(self) -> str:
        limits = (f"{percentile} under {seconds:g} s" for percentile, seconds in self.seconds.items())
        return "TTFT " + " and ".join(limits)


def parse_target(texts: Sequence[str]) -> TtftTarget | None:
    """Parse the NAME=SECONDS arguments of --target. Return None if there are none."""
    seconds: dict[str, float] = {}
    for text in texts:
        name, _, value = (part.strip() for part in text.partition("="))
        if name not in _PERCENTILES:
            raise InputError(
                f"--target {name}: not a metric that can be a target. {suggestion(name, list(_PERCENTILES))} "
                "Write it as in --target ttft_p90=2."
            )
        if not (re.fullmatch(r"\d+\.?\d*|\.\d+", value, re.ASCII) and 0 < float(value) <= limits.SECONDS):
            raise InputError(
                f"--target {name}: give one number of seconds, above 0 and at most {limits.SECONDS:,}, "
                f"as in {name}=2 or {name}=0.5."
            )
        if _PERCENTILES[name] in seconds:
            raise InputError(f"--target {name}: given twice. Keep one of the two.")
        seconds[_PERCENTILES[name]] = float(value)
    return TtftTarget(dict(sorted(seconds.items()))) if seconds else None


@dataclass(frozen=True, eq=False)
class Candidate:
    """A deployment that was tried for a target, judged by the worst of its runs."""

    target: TtftTarget
    points: Sequence[SweepPoint]
    """One point, or one for each end of a guessed cache size."""

    @property
    def gpus(self) -> int:
        return self.points[0].load.gpus

    @property
    def obstacle(self) -> Obstacle | None:
        """Return why the TTFT cannot show that the target is met, however low it is, or None if it can."""
        runs = [run for point in self.points for run in point.load.runs]
        if any(run.is_overloaded for run in runs):
            return "overloaded"
        if any(run.is_queue_growing for run in runs):
            return "queue growing"
        return "too few users" if any(point.lacks_users for point in self.points) else None

    @property
    def ttft_s(self) -> dict[str, float]:
        """Return the highest TTFT at each of the target's percentiles."""
        runs = [run for point in self.points for run in point.load.runs]
        highest = {
            "p50": max(run.first_token_p50_s for run in runs),
            "p90": max(run.first_token_p90_s for run in runs),
        }
        return {percentile: highest[percentile] for percentile in self.target.seconds}

    @property
    def ratio(self) -> float:
        """Return the TTFT as a multiple of its limit, at the percentile where that is highest."""
        return max(seconds / self.target.seconds[percentile] for percentile, seconds in self.ttft_s.items())

    @property
    def meets(self) -> bool:
        return not self.obstacle and self.ratio < 1

    @property
    def is_close(self) -> bool:
        """Return whether the timing model's known error could put the TTFT on the limit's other side."""
        return not self.obstacle and abs(self.ratio - 1) <= TIMING_ERROR

    @property
    def mark(self) -> str:
        """Return the candidate's cell in a table."""
        if self.obstacle:
            return f"{'unknown' if self.obstacle == 'too few users' else 'missed'}: {self.obstacle}"
        return ("met" if self.meets else "missed") + (" narrowly" if self.is_close else "")


@dataclass(frozen=True)
class Sizing:
    """The deployments that were tried for one case and one amount of traffic."""

    case: str
    settings: str
    """The varied settings that describe the traffic, as in "scale 2"."""
    candidates: Sequence[Candidate]
    """The deployments from the fewest GPUs to the most, and otherwise in the order of --vary."""

    @property
    def best(self) -> Candidate | None:
        """Return the candidate with the fewest GPUs that meets the target, if any does."""
        return next((candidate for candidate in self.candidates if candidate.meets), None)


def describes_traffic(setting: str) -> bool:
    """Return whether a varied setting is part of the question, and not of the deployment that answers it."""
    return setting.partition(".")[0] in _QUESTION_KEYS


def sizings(points: Sequence[SweepPoint], target: TtftTarget) -> list[Sizing]:
    """Group the points by case and traffic, so that only deployments under the same load are compared."""
    groups: dict[tuple[str, str], dict[str, list[SweepPoint]]] = defaultdict(lambda: defaultdict(list))
    for point in points:
        case = point.case.removesuffix(f"-{point.guess_end}")
        traffic = point.settings_text(filter(describes_traffic, point.variation))
        groups[case, traffic][point.settings_text(point.variation)].append(point)
    return [
        Sizing(
            case,
            traffic,
            sorted((Candidate(target, ends) for ends in group.values()), key=lambda tried: tried.gpus),
        )
        for (case, traffic), group in groups.items()
    ]


def best_points(found: Sequence[Sizing]) -> list[SweepPoint]:
    """Return the points of each sizing's deployment with the fewest GPUs."""
    return [point for sizing in found if sizing.best for point in sizing.best.points]
