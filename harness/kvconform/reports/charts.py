"""The charts of a run, or of two."""

from kvconform.records.record import CaseRecord
from kvconform.reports.model import Chart, Series, distribution
from kvconform.targets.latency import LATENCIES

Cases = dict[str, CaseRecord]


def with_tier(name: str, tier: str) -> str:
    return f"{name}, {tier}" if tier else name


def hit_charts(cases: Cases, old_cases: Cases | None = None) -> list[Chart]:
    """Cases that differ come first."""
    charts = []
    for name, case in cases.items():
        for tier, hits in case.hits_by_tier.items():
            series = [Series("expected", list(hits.expected), marker="o")] if hits.expected else []
            series.append(Series("observed", list(hits.observed), marker="."))
            if wrong := hits.differing:
                series.append(Series("differs", [hits.observed[at] for at in wrong], list(wrong), marker="x"))
            old = (old_cases or {}).get(name, case).hits_by_tier.get(tier, hits).observed
            if old != hits.observed:
                series.append(Series("old run", list(old), marker="_"))
            charts.append(Chart(with_tier(name, tier), "request", "hit tokens", series))
    return sorted(charts, key=lambda chart: -len(chart.series))


def latency_charts(runs: dict[str, Cases]) -> list[Chart]:
    """`runs` holds each run's cases under its label."""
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
