"""The report of an upgrade."""

from kvconform.records.changes import Change
from kvconform.records.compare import Comparison
from kvconform.reports.charts import hit_charts, latency_charts
from kvconform.reports.model import Report, Table
from kvconform.reports.run import gaps_table, scope_notes

_TITLES = {
    "behaviour": "Behaviours",
    "hits": "Hits",
    "check": "Checks",
    "geometry": "Geometry",
    "dataset": "Datasets",
    "tokenizer": "Tokenizers",
    "latency": "Latency",
}


def _effect(change: Change) -> str:
    return "note" if not change.blocks else "accepted" if change.accepted else "BLOCKS"


def comparison_report(comparison: Comparison) -> Report:
    old, new, changes = comparison.old, comparison.new, comparison.changes
    summary = f"{len(comparison.blocking)} of {len(changes)} changes block"
    if comparison.gaps:
        summary = "the runs did not measure enough to tell"
    elif comparison.not_covered:
        summary += f", {len(comparison.not_covered)} of {len(new.case_ids)} cases not covered"
    tables = [
        Table(
            title,
            ("Effect", "Name", "Change"),
            [(_effect(one), one.name, one.detail) for one in changes if one.kind == kind],
        )
        for kind, title in _TITLES.items()
    ]
    not_covered = Table("Not covered", ("Case", "Reason"), list(comparison.not_covered.items()))
    notes = list(comparison.notes)
    if failing := sum(check.outcome in ("failed", "error") for check in new.checks) + len(new.other_failures):
        notes.append(f"{failing} checks fail in the new run.")
    if comparison.verdict == "BLOCKED":
        notes.append("--accept NAME lets a blocking change through.")
    return Report(
        f"{comparison.verdict}: {old.engine_name} -> {new.engine_name}: {summary}",
        comparison.verdict == "OK",
        [gaps_table(comparison.gaps), *tables, not_covered],
        notes + scope_notes(new),
        {
            "Expected against observed hits in the new run, by request": hit_charts(new.cases, old.cases),
            "Latency distributions": latency_charts({"old": old.cases, "new": new.cases}),
        },
    )
