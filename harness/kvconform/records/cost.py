"""What an upgrade costs on one case: the tokens to prefill and, under load, the modelled times."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import fmean

from msgspec.structs import replace

from kvconform.records.load import LoadMetrics
from kvconform.records.metric_changes import MetricChange, metric_change_between
from kvconform.records.record import CaseRecord
from kvconform.support.wording import count_text


@dataclass(frozen=True)
class TokenCounts:
    """The token counts of one side. Under load they are means over the seeds."""

    prompt_tokens: int
    hit_tokens: int
    recomputed_tokens: int = 0

    @property
    def rate(self) -> float:
        """Return the hit rate: the share of the prompt tokens that a cache supplied."""
        return self.hit_tokens / self.prompt_tokens

    @property
    def prefill(self) -> int:
        return self.prompt_tokens - self.hit_tokens + self.recomputed_tokens


@dataclass(frozen=True)
class LoadCost:
    """The changes in modelled GPU time and TTFT on a case under load, with the runs behind them."""

    old_runs: tuple[LoadMetrics, ...]
    new_runs: tuple[LoadMetrics, ...]
    gpu_time: MetricChange
    ttft: MetricChange
    """The change in TTFT p90, or in the time to finish the traffic if `was_overloaded`."""
    was_overloaded: bool
    """True if the old side was overloaded in every seed, and so has no steady TTFT to compare with."""
    becomes_overloaded: bool
    """True if, in most seeds, only the new side is overloaded."""


@dataclass(frozen=True)
class Cost:
    """What an upgrade costs on one case: both sides' token counts, and the change in prefill."""

    old: TokenCounts
    new: TokenCounts
    prefill: MetricChange
    load: LoadCost | None = None

    @property
    def percent(self) -> float:
        """Return by how many percent more the new side prefills, per prompt token."""
        return self.prefill.percent


def sequential_cost(old: TokenCounts, new: TokenCounts) -> Cost:
    """Return the cost for requests that were sent one at a time, which has no noise."""
    old_share, new_share = ([max(side.prefill, 1) / side.prompt_tokens] for side in (old, new))
    return Cost(old, new, metric_change_between(old_share, new_share, is_exact=True))


def cost_of(before: CaseRecord, after: CaseRecord) -> Cost | None:
    """Return the cost of a case, or None unless both sides measured its hits in the same way."""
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
    old_runs, new_runs = before.load.runs, after.load.runs
    if any(run.prefill_tokens is None or run.gpu_work_seconds is None for run in (*old_runs, *new_runs)):
        old_runs, new_runs = _derived_from_totals(before), _derived_from_totals(after)
    seeds = min(len(old_runs), len(new_runs))
    is_identical = before.hits == after.hits and list(map(_identity, old_runs[:seeds])) == list(
        map(_identity, new_runs[:seeds])
    )
    if is_identical or seeds > 1:
        old_runs, new_runs = old_runs[:seeds], new_runs[:seeds]

    def change_in(metric: Callable[[LoadMetrics], float]) -> MetricChange:
        return metric_change_between(list(map(metric, old_runs)), list(map(metric, new_runs)), is_identical)

    was_overloaded = all(run.is_overloaded for run in old_runs)
    newly_overloaded = fmean(run.is_overloaded for run in new_runs) - fmean(
        run.is_overloaded for run in old_runs
    )
    # Under `max_requests` the sides may send different requests, so totals are divided by their tokens.
    return Cost(
        _mean_token_counts(old_runs),
        _mean_token_counts(new_runs),
        change_in(lambda run: (run.prefill_tokens or 0) / run.prompt_tokens),
        LoadCost(
            tuple(old_runs),
            tuple(new_runs),
            change_in(lambda run: (run.gpu_work_seconds or 0) / (run.prompt_tokens + run.output_tokens)),
            change_in(lambda run: run.seconds if was_overloaded else run.first_token_p90_s),
            was_overloaded,
            newly_overloaded > 0.5,
        ),
    )


def _identity(run: LoadMetrics) -> tuple[object, ...]:
    """Return what must be equal, to the last digit, for two runs to count as identical."""
    return (
        (run.prompt_tokens, run.hit_tokens, run.prefill_tokens, run.preemptions),
        (run.first_token_p50_s, run.first_token_p90_s, run.is_overloaded),
        # Releases of kvconform add the steps' times up in different orders.
        [float(f"{seconds:.9g}") for seconds in (run.seconds, run.gpu_seconds, run.gpu_work_seconds or 0)],
    )


def _derived_from_totals(case: CaseRecord) -> list[LoadMetrics]:
    """Return a case's runs with prefill and GPU work derived from the totals of older records.

    Records before version 4 lack both metrics. If either side lacks them, they are derived for both sides, so
    that like is compared with like.
    """
    assert case.load
    speed, settings = case.load.speed, case.load.settings
    runs = []
    prefill_ms = speed.prefill_ms + (speed.experts.prefill_ms if speed.experts else 0)
    decode_ms = speed.decode_ms + (speed.experts.decode_ms if speed.experts else 0)
    gpus = case.load.gpus / (settings.replicas + settings.prefill_replicas)
    gpus /= case.layout.ranks if case.layout else 1
    for run in case.load.runs:
        prefill = run.prompt_tokens - run.hit_tokens
        # With speculative decoding, `recomputed_tokens` also counts rejected speculative tokens.
        if not (case.layout and case.layout.speculation):
            prefill += run.recomputed_tokens
        work_ms = prefill_ms * prefill + decode_ms * run.output_tokens
        runs.append(replace(run, prefill_tokens=prefill, gpu_work_seconds=gpus * work_ms / 1000))
    return runs


def _mean_token_counts(runs: list[LoadMetrics]) -> TokenCounts:
    prompt = round(fmean(run.prompt_tokens for run in runs))
    hit = round(fmean(run.hit_tokens for run in runs))
    return TokenCounts(prompt, hit, round(fmean(run.prefill_tokens or 0 for run in runs)) - (prompt - hit))


def total_cost(costs: Iterable[Cost]) -> Cost:
    """Return the cost of several cases together, from the sums of their token counts."""
    old, new = zip(*((cost.old, cost.new) for cost in costs), strict=True)
    return sequential_cost(_total(old), _total(new))


def _total(sides: tuple[TokenCounts, ...]) -> TokenCounts:
    return TokenCounts(
        sum(side.prompt_tokens for side in sides),
        sum(side.hit_tokens for side in sides),
        sum(side.recomputed_tokens for side in sides),
    )


def percent_text(percent: float) -> str:
    """Format a percentage without its sign. A tiny one is "under 0.1%", so that no change reads as 0."""
    size = abs(percent)
    if size >= 10:
        return f"{size:,.0f}%"
    return f"{size:.1f}%" if size >= 0.1 else "under 0.1%"


def signed_percent_text(percent: float) -> str:
    return f"{percent:+,.0f}%" if abs(percent) >= 10 else f"{percent:+.1f}%"


def metric_change_text(change: MetricChange) -> str:
    """Describe a change with its confidence interval, as in "+18% (+17% to +19%, 3 seeds)".

    The interval is left out if both of its ends round to the mean.
    """
    if not any(change.by_seed):
        return "no change"
    mean = signed_percent_text(change.percent)
    if change.is_exact:
        return mean
    seeds = len(change.by_seed)
    if seeds == 1:
        return f"{mean} (1 seed)"
    low, high = change.interval()
    low_text, high_text = signed_percent_text(max(low, -100)), signed_percent_text(high)
    if low_text == high_text == mean:
        return f"{mean} ({count_text(seeds, 'seed')})"
    return f"{mean} ({low_text} to {high_text}, {count_text(seeds, 'seed')})"
