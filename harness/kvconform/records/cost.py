"""What an upgrade costs on one case: the tokens to prefill and, under load, the modelled times."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import fmean

from msgspec.structs import replace

from kvconform.records.load import LoadMetrics
from kvconform.records.metric_changes import MetricChange, shift_between
from kvconform.records.record import CaseRecord


@dataclass(frozen=True)
class TokenCounts:
    """The token counts of one side. Under load they are means over the seeds."""

    prompt_tokens: int
    hit_tokens: int
    recomputed_tokens: int = 0

    @property
    def rate(self) -> float:
        return self.hit_tokens / self.prompt_tokens

    @property
    def prefill(self) -> int:
        return self.prompt_tokens - self.hit_tokens + self.recomputed_tokens


@dataclass(frozen=True)
class LoadCost:
    """The part of a cost that only a case under load has."""

    old_runs: tuple[LoadMetrics, ...]
    new_runs: tuple[LoadMetrics, ...]
    gpu_time: MetricChange
    first_token: MetricChange
    """The p90 TTFT. If `was_overloaded`, it is the time to finish the traffic instead."""
    was_overloaded: bool
    """The old side was overloaded in every seed, so it has no steady TTFT to compare with."""
    becomes_overloaded: bool
    """In most seeds, only the new side is overloaded."""


@dataclass(frozen=True)
class Cost:
    old: TokenCounts
    new: TokenCounts
    prefill: MetricChange
    load: LoadCost | None = None

    @property
    def percent(self) -> float:
        """How much more is prefilled, for as many prompt tokens."""
        return self.prefill.percent


def sequential_cost(old: TokenCounts, new: TokenCounts) -> Cost:
    was, now = ([max(side.prefill, 1) / side.prompt_tokens] for side in (old, new))
    return Cost(old, new, shift_between(was, now, is_exact=True))


def cost_of(before: CaseRecord, after: CaseRecord) -> Cost | None:
    """Return None unless both sides measured the case's hits in the same way."""
    if before.load and after.load:
        return _cost_under_load(before, after)
    if before.load or after.load:
        return None
    sides = [
        TokenCounts((case.rendering or case.dataset).prompt_tokens, sum(case.hits.observed))
        for case in (before, after)
        if case.dataset and case.hits and case.hits.observed
    ]
    return sequential_cost(*sides) if len(sides) == 2 else None


def _cost_under_load(before: CaseRecord, after: CaseRecord) -> Cost:
    assert before.load
    assert after.load
    was, now = before.load.runs, after.load.runs
    if any(run.prefill_tokens is None or run.gpu_work_seconds is None for run in (*was, *now)):
        was, now = _derived_from_totals(before), _derived_from_totals(after)
    seeds = min(len(was), len(now))
    is_identical = before.hits == after.hits and list(map(_measured, was[:seeds])) == list(
        map(_measured, now[:seeds])
    )
    if is_identical or seeds > 1:
        was, now = was[:seeds], now[:seeds]

    def shift(metric: Callable[[LoadMetrics], float]) -> MetricChange:
        return shift_between(list(map(metric, was)), list(map(metric, now)), is_identical)

    was_overloaded = all(run.is_overloaded for run in was)
    newly_overloaded = fmean(run.is_overloaded for run in now) - fmean(run.is_overloaded for run in was)
    # Under `max_requests` the sides may send different requests, so totals are divided by their tokens.
    return Cost(
        _mean_reuse(was),
        _mean_reuse(now),
        shift(lambda run: (run.prefill_tokens or 0) / run.prompt_tokens),
        LoadCost(
            tuple(was),
            tuple(now),
            shift(lambda run: (run.gpu_work_seconds or 0) / (run.prompt_tokens + run.output_tokens)),
            shift(lambda run: run.seconds if was_overloaded else run.first_token_p90_s),
            was_overloaded,
            newly_overloaded > 0.5,
        ),
    )


def _measured(run: LoadMetrics) -> tuple[object, ...]:
    """Return what must be equal, to the last digit, for two runs to count as identical."""
    return (
        (run.prompt_tokens, run.hit_tokens, run.prefill_tokens, run.preemptions),
        (run.first_token_p50_s, run.first_token_p90_s, run.is_overloaded),
        # Releases of kvconform add the steps' times up in different orders.
        [float(f"{seconds:.9g}") for seconds in (run.seconds, run.gpu_seconds, run.gpu_work_seconds or 0)],
    )


def _derived_from_totals(case: CaseRecord) -> list[LoadMetrics]:
    """Return the runs with their prefill and GPU work worked out from what records before version 4 hold.

    Both sides then get this treatment, so that like is compared with like.
    """
    assert case.load
    speed, settings, runs = case.load.speed, case.load.settings, []
    prefill_ms = speed.prefill_ms + (speed.experts.prefill_ms if speed.experts else 0)
    decode_ms = speed.decode_ms + (speed.experts.decode_ms if speed.experts else 0)
    gpus = case.load.gpus / (settings.replicas + settings.prefill_replicas)
    gpus /= case.layout.ranks if case.layout else 1
    for run in case.load.runs:
        prefill = run.prompt_tokens - run.hit_tokens
        if not (case.layout and case.layout.speculation):  # otherwise that total holds rejected drafts too
            prefill += run.recomputed_tokens
        work_ms = prefill_ms * prefill + decode_ms * run.output_tokens
        runs.append(replace(run, prefill_tokens=prefill, gpu_work_seconds=gpus * work_ms / 1000))
    return runs


def _mean_reuse(runs: list[LoadMetrics]) -> TokenCounts:
    prompt, hit = (
        round(fmean(run.prompt_tokens for run in runs)),
        round(fmean(run.hit_tokens for run in runs)),
    )
    return TokenCounts(prompt, hit, round(fmean(run.prefill_tokens or 0 for run in runs)) - (prompt - hit))


def total_cost(costs: Iterable[Cost]) -> Cost:
    old, new = zip(*((cost.old, cost.new) for cost in costs), strict=True)
    return sequential_cost(_total(old), _total(new))


def _total(sides: tuple[TokenCounts, ...]) -> TokenCounts:
    return TokenCounts(
        sum(side.prompt_tokens for side in sides),
        sum(side.hit_tokens for side in sides),
        sum(side.recomputed_tokens for side in sides),
    )


def percent_text(percent: float) -> str:
    """Without its sign, and never 0 for a change."""
    size = abs(percent)
    return f"{size:,.0f}%" if size >= 10 else f"{size:.1f}%" if size >= 0.1 else "under 0.1%"


def signed_text(percent: float) -> str:
    return f"{percent:+,.0f}%" if abs(percent) >= 10 else f"{percent:+.1f}%"


def shift_text(shift: MetricChange) -> str:
    """Describe a change with its confidence interval, as in "+18% (+17% to +19%, 3 seeds)"."""
    if not any(shift.by_seed):
        return "no change"
    if shift.is_exact:
        return signed_text(shift.percent)
    if len(shift.by_seed) == 1:
        return f"{signed_text(shift.percent)} (1 seed)"
    low, high = shift.interval()
    ends = f"{signed_text(max(low, -100))} to {signed_text(high)}"
    return f"{signed_text(shift.percent)} ({ends}, {len(shift.by_seed)} seeds)"
