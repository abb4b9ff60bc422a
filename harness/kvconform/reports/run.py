"""The report on one run of the checks."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator

from kvconform.layout import Layout, connector_name
from kvconform.records.latency import LATENCIES
from kvconform.records.record import CaseRecord, CheckRecord, RunRecord
from kvconform.records.verdict import describe_missing_hook, join_names
from kvconform.reports import production
from kvconform.reports.charts import hit_charts, label_with_tier, latency_charts
from kvconform.reports.load import charts_over_time, load_notes, load_tables
from kvconform.reports.model import Report, Table
from kvconform.reports.scope import uncovered_lines
from kvconform.reports.sweep import points_in
from kvconform.support.wording import count_text, join_first

OVER_TIME = "Under load, over time"
_CaseNamer = Callable[[Collection[str]], str]
_AFTER_A_FAILURE = (
    "If a failed check shows a bug in vLLM or its KV connector, report it there. To keep using this release, "
    "list the check in a --known-deviations file."
)


def outcome_counts(record: RunRecord) -> str:
    """Return how many checks had each outcome, as in "44 passed, 1 failed"."""
    outcomes: Counter[str] = Counter(check.outcome for check in record.checks)
    counts = [f"{count} {outcome}" for outcome, count in outcomes.most_common()] or ["no checks"]
    if record.other_failures:
        counts.append(f"{count_text(len(record.other_failures), 'other test')} failed")
    return ", ".join(counts)


def run_report(record: RunRecord) -> Report:
    cases = dict(sorted(record.cases.items()))
    served = {name: case for name, case in cases.items() if not case.load}
    points = points_in(cases)
    return Report(
        f"{record.verdict} on {record.engine_name}: {outcome_counts(record)}",
        record.verdict == "PASSED",
        [
            gaps_table(record.gaps),
            *outcome_tables(record),
            _hits_table(served),
            *load_tables(points),
            *_latency_tables(cases),
            deployments_table(cases),
            _behaviours_table(record),
        ],
        [*load_notes(points), *run_notes(record)],
        {
            "Expected against observed hits, by request": hit_charts(served),
            OVER_TIME: charts_over_time(points),
            "Latency distributions": latency_charts({"": cases}),
        },
        summary=[*production.summary_lines(record, "On this release"), *uncovered_lines(record)],
    )


def gaps_table(gaps: list[str]) -> Table:
    return Table("Could not be measured", ("Cause and fix",), [(gap,) for gap in gaps])


def scope_notes(record: RunRecord) -> list[str]:
    """Return the note on what a weightless run cannot check, if the run was weightless."""
    if record.target not in ("wheel", "python"):
        return []
    return [
        "A weightless run (vLLM without weights or a GPU) checks scheduling and caching, "
        "not kernels, output quality or GPU speed."
    ]


def run_notes(record: RunRecord, name_cases: _CaseNamer = join_names) -> list[str]:
    """Return a report's closing notes. `name_cases` joins the ids of the cases that a note is about."""
    return [*_notes(record, name_cases), *record.notes, *scope_notes(record)]


def _notes(record: RunRecord, name_cases: _CaseNamer) -> Iterator[str]:
    if any(check.live and check.outcome == "failed" and not check.blame for check in record.checks):
        yield _AFTER_A_FAILURE
    yield from (f"Tokenizer {name}: {model.origin}." for name, model in record.models.items() if model.origin)
    cases_by_note = defaultdict(list)
    for name, case in sorted(record.cases.items()):
        if case.dataset and case.dataset.dropped:
            cases_by_note[
                f"dropped {count_text(case.dataset.dropped, 'request')} over the model's length."
            ].append(name)
        for note in case.deployment.notes if case.deployment else ():
            cases_by_note[note].append(name)
    yield from (f"{name_cases(names)}: {note}" for note, names in cases_by_note.items())
    for hook, names in record.missing_hooks.items():
        if not hook.changes_hits:  # A hook that changes hits is reported as a gap instead.
            yield f"{name_cases(names)}: {describe_missing_hook(hook)}"


def outcome_tables(record: RunRecord) -> list[Table]:
    grouped: dict[tuple[str, str], list[CheckRecord]] = defaultdict(list)
    for check in record.checks:
        grouped[check.outcome, check.message].append(check)

    def rows(*outcomes: str) -> list[tuple[str, ...]]:
        return [
            (join_first([check.name for check in checks], 1), message)
            for (outcome, message), checks in grouped.items()
            if outcome in outcomes
        ]

    others = [
        (name, "not a check of kvconform; the terminal has the cause") for name in record.other_failures
    ]
    return [
        # In a terminal, pytest has just shown the failures.
        Table("Failures", ("Check", "Cause"), [*rows("failed", "error"), *others], in_terminal=False),
        Table("Skipped", ("Check", "Reason"), rows("skipped")),
        Table("Known deviations", ("Check", "Reason"), rows("xfailed")),
        _checks_table(record),
    ]


def _checks_table(record: RunRecord) -> Table:
    outcomes: dict[str, Counter[str]] = defaultdict(Counter)
    for check in record.checks:
        outcomes[check.check][check.outcome] += 1
    rows: list[tuple[str, ...]] = [
        (name, ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
        for name, counts in sorted(outcomes.items())
    ]
    return Table("Checks", ("Check", "Outcomes"), rows, in_terminal=False)


def _hits_table(cases: dict[str, CaseRecord]) -> Table:
    rows: list[tuple[str, ...]] = []
    for name, case in cases.items():
        for tier, hits in case.hits_by_tier.items():
            geometry = None if tier else case.geometry
            requests = len(hits.observed)
            rows.append(
                (
                    label_with_tier(name, tier),
                    f"{geometry.num_blocks} x {geometry.block_size}" if geometry else "",
                    f"{sum(hits.expected):,}" if hits.expected else "no estimate",
                    f"{sum(hits.observed):,}",
                    f"{requests - len(hits.differing)} of {requests}" if hits.expected else "",
                    f"{sum(hits.observed) / case.ideal_hit_tokens:.1%}"
                    if case.ideal_hit_tokens and not tier
                    else "",
                )
            )
    measured = [case.hits for case in cases.values() if case.hits]
    if len(measured) > 1:
        expected = f"{sum(sum(hits.expected or ()) for hits in measured):,}"
        observed = f"{sum(sum(hits.observed) for hits in measured):,}"
        is_estimated = all(hits.expected for hits in measured)
        rows.append((f"All {len(measured)} cases", "", expected if is_estimated else "", observed, "", ""))
    return Table(
        "Hit tokens", ("Case", "Blocks", "Expected", "Observed", "Requests equal", "Of the ideal"), rows
    )


def _latency_tables(cases: dict[str, CaseRecord]) -> list[Table]:
    rows: dict[str, list[tuple[str, ...]]] = defaultdict(list)
    for name, case in cases.items():
        if latency := case.latency:
            latencies = [
                f"{percentiles.p50:.1f}/{percentiles.p90:.1f}/{percentiles.p99:.1f}" if percentiles else "-"
                for percentiles in map(latency.percentiles, LATENCIES)
            ]
            late = f"{latency.late_p99_ms:.1f}" + (
                " (client fell behind)" if latency.client_fell_behind else ""
            )
            rates = f"{latency.requests_per_s:.1f}", f"{latency.output_tokens_per_s:.0f}"
            rows[latency.label].append((name, *latencies, *rates, late))
    columns = ("Case", "TTFT", "Per token", "End to end", "Req/s", "Tok/s", "Sent late, p99")
    return [
        Table(f"Timings in ms, p50/p90/p99: {label}", columns, label_rows)
        for label, label_rows in rows.items()
    ]


def _groups(layout: Layout) -> str:
    kinds = Counter(group.kind.replace("_", " ") for group in layout.groups)
    return ", ".join(f"{count} {kind}" for kind, count in kinds.items())


def _caches(layout: Layout) -> str:
    """Name a layout's data-parallel ranks and KV connectors. Return "" for one engine with no connector."""
    ranks = [f"{layout.ranks} ranks"] if layout.ranks > 1 else []
    return ", ".join([*ranks, *(connector_name(tier.kind).removeprefix("the ") for tier in layout.tiers)])


def deployments_table(cases: dict[str, CaseRecord]) -> Table:
    rows: list[tuple[str, ...]] = [
        (
            name,
            _groups(case.layout),
            _caches(case.layout),
            case.layout.hardware or "",
            " ".join(case.deployment.flags),
            "" if case.load else case.deployment.rules,
        )
        for name, case in cases.items()
        if case.deployment and case.layout
    ]
    return Table(
        "Deployments",
        ("Case", "KV groups", "Ranks and KV connectors", "Assumed GPU", "Flags", "Estimated by the rules of"),
        rows,
        in_terminal=False,
    )


def _behaviours_table(record: RunRecord) -> Table:
    rows: list[tuple[str, ...]] = [
        (name, behaviour, "not observed" if value is None else str(value))
        for name, model in record.models.items()
        for behaviour, value in model.behaviours.items()
    ]
    return Table("Behaviours", ("Model", "Behaviour", "Observed"), rows, in_terminal=False)
