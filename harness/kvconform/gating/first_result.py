"""The result on the user's own load, which a gate completes and prints before it runs any other check."""

from collections.abc import Collection

from msgspec.structs import replace

from kvconform.records.compare import Comparison
from kvconform.records.record import RunRecord
from kvconform.records.verdict import with_verdict
from kvconform.reports.costs import load_tables
from kvconform.reports.headline import headline
from kvconform.reports.model import Report
from kvconform.reports.text import terminal_lines


def only_cases(record: RunRecord, names: Collection[str]) -> RunRecord:
    """Return the record as if only these cases had been run."""
    cases = {name: case for name, case in record.cases.items() if name in names}
    models = {case.model for case in cases.values()}
    return with_verdict(
        replace(
            record,
            gaps=[],
            models={
                name: replace(model, behaviours={}) for name, model in record.models.items() if name in models
            },
            cases=cases,
            checks=[check for check in record.checks if check.case in names],
            other_failures=[],
        )
    )


def with_first_result(record: RunRecord, first: RunRecord) -> RunRecord:
    """Return a whole run's record with the seeds that were added to its first cases, and what they found."""
    failed = {(check.case, check.check): check for check in first.checks if check.outcome == "failed"}
    loads = {
        name: replace(record.case(name), load=case.load) for name, case in first.cases.items() if case.load
    }
    return with_verdict(
        replace(
            record,
            cases=record.cases | loads,
            checks=[failed.get((check.case, check.check), check) for check in record.checks],
            notes=list(dict.fromkeys([*record.notes, *first.notes])),
        )
    )


def first_result_text(comparison: Comparison) -> str:
    """Return the verdict on the user's load alone with its cost, worded so that it is not taken as final."""
    verdict, _, reason = headline(comparison).partition(": ")
    effect = {"OK": "does not block", "BLOCKED": "blocks", "INCONCLUSIVE": "is inconclusive for"}[verdict]
    tables = load_tables(comparison, list(comparison.costs))
    report = Report(f"your load {effect} the upgrade: {reason}", None, tables, ["The other checks run next."])
    return "\n".join([*terminal_lines(report), ""])
