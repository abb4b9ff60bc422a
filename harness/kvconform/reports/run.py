"""The report of one run."""

from collections import Counter, defaultdict

from kvconform.records.figures import LATENCIES, timing_label
from kvconform.records.record import engine_name
from kvconform.reports.model import Chart, Report, Series, Table, distribution
from kvconform.support.documents import Document

_TIERS = {"hits": "", "local_hits": ", vLLM's own cache", "external_hits": ", LMCache"}


def run_report(record: Document) -> Report:
    outcomes = Counter(check["outcome"] for check in record["checks"])
    bad = outcomes["failed"] + outcomes["error"]
    word = "FAILED" if bad else "PASSED" if record["complete"] and outcomes["passed"] else "INCOMPLETE"
    counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()) or "no checks"
    cases = dict(sorted(record["cases"].items()))
    notes = [
        f"Tokenizer {name}: {model['origin']}."
        for name, model in record["models"].items()
        if "origin" in model
    ]
    notes += [
        f"{name}: dropped {case['dataset']['dropped']} requests over the model's length."
        for name, case in cases.items()
        if case.get("dataset", {}).get("dropped")
    ]
    notes += record["notes"] + scope_notes(record)
    return Report(
        f"{word} on {engine_name(record)}: {counts}",
        word == "PASSED",
        [*_outcome_tables(record), _hits_table(cases), *_latency_tables(cases), _behaviours_table(record)],
        notes,
        {
            "Expected against observed hits, by request": hit_charts(cases),
            "Latency distributions": latency_charts({"": cases}),
        },
    )


def scope_notes(record: Document) -> list[str]:
    if record["target"] not in ("wheel", "python"):
        return []
    return ["A weightless run checks scheduling and caching, not kernels, output quality or GPU latency."]


def _outcome_tables(record: Document) -> list[Table]:
    grouped: dict[tuple[str, str], list[Document]] = defaultdict(list)
    for check in record["checks"]:
        grouped[check["outcome"], check["message"]].append(check)

    def named(checks: list[Document]) -> str:
        first = "{check}[{case}]".format(**checks[0])
        return f"{first} and {len(checks) - 1} more" if len(checks) > 1 else first

    def rows(*outcomes: str) -> list[tuple[str, ...]]:
        return [
            (named(checks), message) for (outcome, message), checks in grouped.items() if outcome in outcomes
        ]

    return [
        # In a terminal, pytest has just shown these.
        Table("Failures", ("Check", "Cause"), rows("failed", "error"), in_terminal=False),
        Table("Skipped", ("Check", "Reason"), rows("skipped")),
        Table("Known deviations", ("Check", "Reason"), rows("xfailed")),
    ]


def _hits_table(cases: Document) -> Table:
    rows: list[tuple[str, ...]] = []
    for name, case in cases.items():
        for kind, tier in _TIERS.items():
            if hits := case.get(kind):
                equal = sum(
                    one == other for one, other in zip(hits["expected"], hits["observed"], strict=True)
                )
                cache = "{num_blocks} x {block_size}".format(**case["geometry"]) if "geometry" in case else ""
                totals = (f"{sum(hits[side]):,}" for side in ("expected", "observed"))
                rows.append(
                    (name + tier, "" if tier else cache, *totals, f"{equal} of {len(hits['observed'])}")
                )
    return Table("Hit tokens", ("Case", "Blocks", "Expected", "Observed", "Requests equal"), rows)


def _latency_tables(cases: Document) -> list[Table]:
    rows: dict[str, list[tuple[str, ...]]] = defaultdict(list)
    for name, case in cases.items():
        if latency := case.get("latency"):
            spreads = [
                "{p50:.1f}/{p90:.1f}/{p99:.1f}".format(**latency[key]) if latency[key] else "-"
                for key in LATENCIES
            ]
            late = f"{latency['late_ms']['p99']:.1f}" + (
                " (client fell behind)" if latency["client_fell_behind"] else ""
            )
            rates = f"{latency['requests_per_s']:.1f}", f"{latency['output_tokens_per_s']:.0f}"
            rows[timing_label(latency)].append((name, *spreads, *rates, late))
    columns = ("Case", "TTFT", "Per token", "End to end", "Req/s", "Tok/s", "Sent late, p99")
    return [Table(f"Timings in ms, p50/p90/p99: {label}", columns, found) for label, found in rows.items()]


def _behaviours_table(record: Document) -> Table:
    rows: list[tuple[str, ...]] = [
        (model, name, "not observed" if value is None else str(value))
        for model, facts in record["models"].items()
        for name, value in facts.get("behaviours", {}).items()
    ]
    return Table("Behaviours", ("Model", "Behaviour", "Observed"), rows, in_terminal=False)


def hit_charts(cases: Document, old_cases: Document | None = None) -> list[Chart]:
    """Cases that differ come first."""
    charts = []
    for name, case in cases.items():
        for kind, tier in _TIERS.items():
            if hits := case.get(kind):
                series = [
                    Series("expected", hits["expected"], marker="o"),
                    Series("observed", hits["observed"], marker="."),
                ]
                pairs = enumerate(zip(hits["expected"], hits["observed"], strict=True))
                if wrong := {index: found for index, (wanted, found) in pairs if wanted != found}:
                    series.append(Series("differs", list(wrong.values()), list(wrong), marker="x"))
                old = (old_cases or {}).get(name, {}).get(kind, hits)["observed"]
                if old != hits["observed"]:
                    series.append(Series("old run", old, marker="_"))
                charts.append(Chart(name + tier, "request", "hit tokens", series))
    return sorted(charts, key=lambda chart: -len(chart.series))


def latency_charts(runs: dict[str, Document]) -> list[Chart]:
    """`runs` holds each run's cases under its label."""
    charts = []
    for name, case in list(runs.values())[-1].items():
        if "latency" in case:
            series = [
                distribution(
                    f"{label} {metric.removesuffix('_ms')}".strip(), cases[name]["latency"]["samples"][metric]
                )
                for label, cases in runs.items()
                if "latency" in cases.get(name, {})
                for metric in LATENCIES
            ]
            charts.append(
                Chart(name, f"ms, {timing_label(case['latency'])}", "% of requests", series, log_x=True)
            )
    return charts
