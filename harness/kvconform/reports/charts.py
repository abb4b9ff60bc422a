"""The charts of hits and latencies, for one run or for a comparison of two."""

from collections import defaultdict
from collections.abc import Collection
from itertools import accumulate

from kvconform.records.compare import Comparison
from kvconform.records.latency import LATENCIES
from kvconform.records.record import CaseRecord
from kvconform.reports.costs import load_label
from kvconform.reports.load import timeline_charts
from kvconform.reports.model import Chart, Series, distribution
from kvconform.reports.names import join_with_braces

Cases = dict[str, CaseRecord]


def label_with_tier(name: str, tier: str) -> str:
    return f"{name}, {tier}" if tier else name


def hit_charts(cases: Cases) -> list[Chart]:
    """Return a chart of expected and observed hits for each case and tier, with mismatches first."""
    charts = []
    for name, case in cases.items():
        for tier, hits in case.hits_by_tier.items():
            series = [Series("expected", list(hits.expected), marker="o")] if hits.expected else []
            series.append(Series("observed", list(hits.observed), marker="."))
            if differing := hits.differing:
                series.append(
                    Series(
                        "differs", [hits.observed[index] for index in differing], list(differing), marker="x"
                    )
                )
            charts.append(Chart(label_with_tier(name, tier), "request", "hit tokens", series))
    return sorted(charts, key=lambda chart: -len(chart.series))


def _labels(comparison: Comparison) -> tuple[str, str]:
    return f"old: {comparison.old.engine_name}", f"new: {comparison.new.engine_name}"


def load_charts(comparison: Comparison, cases: Collection[str]) -> list[Chart]:
    """Return both sides of each load over time. Loads with equal timelines share their charts."""
    cases_by_timelines: dict[str, list[str]] = defaultdict(list)
    for name in cases:
        loads = [side.case(name).load for side in (comparison.old, comparison.new)]
        if all(loads):
            cases_by_timelines[repr([load.timeline for load in loads if load])].append(name)
    charts = []
    for names in cases_by_timelines.values():
        loads = [side.case(names[0]).load for side in (comparison.old, comparison.new)]
        sides = {label: load for label, load in zip(_labels(comparison), loads, strict=True) if load}
        charts += timeline_charts(load_label(comparison, names), sides)
    return charts


def cost_charts(comparison: Comparison, cases: Collection[str]) -> list[Chart]:
    """Return a chart of every case's hit rate, and then charts that show where the hits changed.

    A case under load gets its timelines, and a sequential case whose hits changed gets its cumulative hits.
    """
    cases_by_cost = defaultdict(list)
    for name, cost in sorted(comparison.costs.items(), key=lambda item: -item[1].percent):
        if name in cases:
            cases_by_cost[cost].append(name)
    if not cases_by_cost:
        return []
    old, new = _labels(comparison)
    rates = [
        Series(old, [100 * cost.old.rate for cost in cases_by_cost]),
        Series(new, [100 * cost.new.rate for cost in cases_by_cost]),
    ]
    charts = [
        Chart(
            "Hit rate",
            "% of the prompt tokens",
            "",
            rates,
            bars=list(map(join_with_braces, cases_by_cost.values())),
        )
    ]
    for names in cases_by_cost.values():
        if over_time := load_charts(comparison, names):
            charts += over_time
            continue
        old_hits, new_hits = (
            side.case(names[0]).hits_by_tier[""].observed for side in (comparison.old, comparison.new)
        )
        if old_hits != new_hits:
            sums = [
                Series(rate.label, list(accumulate(hits)))
                for rate, hits in zip(rates, (old_hits, new_hits), strict=True)
            ]
            charts.append(Chart(join_with_braces(names), "request", "cumulative hit tokens", sums))
    return charts


def latency_charts(runs: dict[str, Cases]) -> list[Chart]:
    """Return a chart of each case's latency distributions. `runs` has each run's cases by run label."""
    charts = []
    for name, case in list(runs.values())[-1].items():
        if case.latency:
            series = [
                distribution(f"{label} {metric.removesuffix('_ms')}".strip(), latency.samples_of(metric))
                for label, cases in runs.items()
                if name in cases and (latency := cases[name].latency)
                for metric in LATENCIES
            ]
            charts.append(Chart(name, f"ms, {case.latency.label}", "% of requests", series, log_x=True))
    return charts
