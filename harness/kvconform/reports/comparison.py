"""The report of an upgrade."""

from kvconform.records.compare import Change, Comparison
from kvconform.records.record import engine_name
from kvconform.reports.model import Report, Table
from kvconform.reports.run import hit_charts, latency_charts, scope_notes

_TITLES = {
    "behaviour": "Behaviours",
    "hits": "Hits",
    "check": "Checks",
    "dataset": "Datasets",
    "tokenizer": "Tokenizers",
    "latency": "Latency",
}


def _effect(change: Change) -> str:
    return "note" if not change.blocks else "accepted" if change.accepted else "BLOCKS"


def comparison_report(comparison: Comparison) -> Report:
    old, new, blocking = comparison.old, comparison.new, len(comparison.blocking)
    upgrade = f"{engine_name(old)} -> {engine_name(new)}"
    tables = [
        Table(
            title,
            ("Effect", "Name", "Change"),
            [(_effect(one), one.name, one.detail) for one in comparison.changes if one.kind == kind],
        )
        for kind, title in _TITLES.items()
    ]
    notes = list(comparison.notes)
    if failing := sum(check["outcome"] in ("failed", "error") for check in new["checks"]):
        notes.append(f"{failing} checks fail in the new run.")
    if blocking:
        notes.append("--accept NAME lets a blocking change through.")
    notes += scope_notes(new)
    return Report(
        f"{'BLOCKED' if blocking else 'OK'}: {upgrade}: "
        f"{blocking} of {len(comparison.changes)} changes block",
        not blocking,
        tables,
        notes,
        {
            "Expected against observed hits in the new run, by request": hit_charts(
                new["cases"], old["cases"]
            ),
            "Latency distributions": latency_charts({"old": old["cases"], "new": new["cases"]}),
        },
    )
