"""From two sides to a verdict."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from msgspec.structs import replace as changed

from kvconform.gating.experiments import diagnose
from kvconform.gating.results import Results
from kvconform.gating.runs import Runner
from kvconform.gating.sides import Side
from kvconform.records.compare import Comparison, compare
from kvconform.records.policy import Policy
from kvconform.records.record import RunRecord
from kvconform.reports.comparison import comparison_report
from kvconform.reports.model import Report

SET_ASIDE = "This gate measured nothing. The results of the last one that did are in the folder `earlier`."


@dataclass(frozen=True)
class Verdict:
    report: Report
    exit_status: int


@dataclass(frozen=True)
class Gate:
    runner: Runner
    policy: Policy
    accepted: list[str]
    remedy_budget_s: float
    results: Results
    command: Callable[[Side, Side], list[str]]
    """The gate between two sides, with this one's options."""

    def comparison(self, old: RunRecord, new: RunRecord) -> Comparison:
        return compare(_without_overhead(old), _without_overhead(new), self.accepted, self.policy)

    def verdict(self, old: Side, new: Side, records: tuple[RunRecord, RunRecord]) -> Verdict:
        comparison = self.comparison(*records)
        has_set_aside = (
            comparison.verdict == "INCONCLUSIVE" and not comparison.costs and self.results.set_aside()
        )
        self.results.write_runs(*records)
        diagnoses = diagnose(comparison, old, new, self.runner, self.remedy_budget_s, self.results.folder)
        report = comparison_report(comparison, diagnoses, self.command(old, new))
        return with_notes(Verdict(report, comparison.exit_status), *[SET_ASIDE] * has_set_aside)

    def run(self, old: Side, new: Side) -> Verdict:
        was, now = self.runner.records(old, new)
        return self.verdict(old, new, (was, now))


def _without_overhead(record: RunRecord) -> RunRecord:
    """Both sides run at once, so the timings of a weightless server say nothing."""
    cases = {
        name: changed(case, latency=None) if case.latency and case.latency.weightless else case
        for name, case in record.cases.items()
    }
    return changed(record, cases=cases)


def with_notes(verdict: Verdict, *notes: str) -> Verdict:
    return replace(verdict, report=replace(verdict.report, notes=[*verdict.report.notes, *notes]))
