"""The report of a dataset audit, which checks each row's length and shared prefix."""

from kvconform.datasets.audit import DatasetAudit, LengthMismatch
from kvconform.reports.model import Report, Table


def _row(name: str, mismatches: list[LengthMismatch], template: str) -> tuple[str, ...]:
    """Return the table row for one kind of mismatch. `template` formats the found and the stated value."""
    first = mismatches[0] if mismatches else None
    return (
        name,
        f"{len(mismatches):,}",
        f"row {first.row} {template.format(first.found, first.stated)}" if first else "",
    )


def audit_report(audit: DatasetAudit) -> Report:
    rows = [
        _row("Wrong length", audit.wrong_length, "has {:,} tokens, not {:,}"),
        _row("Special tokens", audit.special_tokens, "has {:,}"),
        (
            "Duplicates",
            f"{len(audit.duplicates):,}",
            f"row {audit.duplicates[0]}" if audit.duplicates else "",
        ),
    ]
    notes = [
        f"{audit.shared_tokens:,} of the {audit.prompt_tokens:,} tokens repeat the start of an earlier row."
    ]
    if audit.trace_requests is None:
        notes.append("Prefix sharing was not checked. Give --against TRACE to check it.")
    else:
        rows.append(_row("Wrong sharing", audit.wrong_sharing, "shares {:,} tokens, not {:,}"))
        notes.append(f"In the trace, {audit.trace_shared_tokens:,} tokens repeat an earlier prefix.")
    if rows_without_length := audit.rows - audit.rows_with_a_stated_length:
        notes.append(f"{rows_without_length:,} rows state no length, so their length was not checked.")
    trace_size = (
        "" if audit.trace_requests in (None, audit.rows) else f", and the trace has {audit.trace_requests:,}"
    )
    verdict = "FAILED" if audit.has_faults else "OK"
    verdict += f": {audit.inexact_rows:,} of {audit.rows:,} rows are inexact{trace_size}"
    return Report(verdict, not audit.has_faults, [Table("Rows", ("", "Count", "First example"), rows)], notes)
