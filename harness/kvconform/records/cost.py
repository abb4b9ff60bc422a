"""What an upgrade costs: the prompt tokens that no cache supplies, before and after."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

from kvconform.records.load import LoadFigures, Shift, shift
from kvconform.records.record import CaseRecord


@dataclass(frozen=True)
class Reuse:
    prompt_tokens: int
    hit_tokens: int

    @property
    def rate(self) -> float:
        return self.hit_tokens / self.prompt_tokens

    @property
    def prefill(self) -> int:
        return self.prompt_tokens - self.hit_tokens


@dataclass(frozen=True)
class Cost:
    old: Reuse
    new: Reuse
    gpu_time: Shift | None = None
    first_token: Shift | None = None
    """These two are of a case under load. The second is None where both sides are overloaded."""

    @property
    def percent(self) -> float:
        """How much more is prefilled, for as many prompt tokens."""
        was = max(self.old.prefill, 1) * self.new.prompt_tokens
        return 100 * (max(self.new.prefill, 1) * self.old.prompt_tokens - was) / was


def cost_of(before: CaseRecord, after: CaseRecord, known: Cost | None = None) -> Cost | None:
    """None unless both sides measured the case's hits. `known` lends its noise to a load with one seed."""
    if (was := before.load) and (now := after.load):
        seeds, are_overloaded = min(len(was.runs), len(now.runs)), was.is_overloaded and now.is_overloaded
        gpu_time = shift(was, now, lambda run: run.gpu_seconds_per_token)
        first_token = shift(was, now, lambda run: run.first_token_p90_s)
        return Cost(
            _mean_reuse(was.runs[:seeds]),
            _mean_reuse(now.runs[:seeds]),
            _with_noise(gpu_time, known.gpu_time if known else None),
            None if are_overloaded else _with_noise(first_token, known.first_token if known else None),
        )
    if before.load or after.load:
        return None
    sides = [
        Reuse((case.rendering or case.dataset).prompt_tokens, sum(case.hits.observed))
        for case in (before, after)
        if case.dataset and case.hits and case.hits.observed
    ]
    return Cost(sides[0], sides[1]) if len(sides) == 2 else None


def _with_noise(moved: Shift, known: Shift | None) -> Shift:
    return Shift(moved.percent, known.noise) if known and moved.noise is None else moved


def _mean_reuse(runs: list[LoadFigures]) -> Reuse:
    return Reuse(
        round(fmean(run.prompt_tokens for run in runs)), round(fmean(run.hit_tokens for run in runs))
    )


def total_cost(costs: Iterable[Cost]) -> Cost:
    old, new = zip(*((cost.old, cost.new) for cost in costs), strict=True)
    return Cost(_total(old), _total(new))


def _total(sides: tuple[Reuse, ...]) -> Reuse:
    return Reuse(sum(side.prompt_tokens for side in sides), sum(side.hit_tokens for side in sides))


def percent_text(percent: float) -> str:
    """Without its sign, and never 0 for a change."""
    size = abs(percent)
    return f"{size:,.0f}%" if size >= 10 else f"{size:.1f}%" if size >= 0.1 else "under 0.1%"
