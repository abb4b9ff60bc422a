"""The report of a dataset's audit."""

from kvconform.datasets.audit import DatasetAudit, LengthMismatch
from kvconform.reports.model import Report, Table


def _row(name: str, differences: list[LengthMismatch], told: str) -> tuple[str, ...]:
    first = differences[0] if differences else None
    return (
        name,
        f"{len(differences):,}",
        f"row {first.row} {told.format(first.found, first.stated)}" if first else "",
    )


def audit_report(found: DatasetAudit) -> Report:
    rows = [
        _row("Wrong length", found.wrong_length, "has {:,} tokens, not {:,}"),
        _row("Special tokens", found.special_tokens, "holds {:,}"),
        (
            "Duplicates",
            f"{len(found.duplicates):,}",
            f"row {found.duplicates[0]}" if found.duplicates else "",
        ),
    ]
    notes = [
        f"{found.shared_tokens:,} of its {found.prompt_tokens:,} tokens repeat the start of an earlier row."
    ]
    if found.trace_requests is None:
        notes.append("Its sharing was not checked. --against TRACE does that.")
    else:
        rows.append(_row("Wrong sharing", found.wrong_sharing, "shares {:,} tokens, not {:,}"))
        notes.append(f"In the trace, {found.trace_shared_tokens:,} do.")
    if unstated := found.rows - found.rows_with_a_stated_length:
        notes.append(f"{unstated:,} rows state no length, so theirs was not checked.")
    count = (
        "" if found.trace_requests in (None, found.rows) else f", and the trace has {found.trace_requests:,}"
    )
    verdict = "FAILED" if found.has_faults else "OK"
    verdict += f": {found.inexact_rows:,} of {found.rows:,} rows are inexact{count}"
    return Report(verdict, not found.has_faults, [Table("Rows", ("", "Count", "The first"), rows)], notes)
