"""From two sides to a verdict."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace

from msgspec.structs import replace as changed

from kvconform.gating.engines import SideEngines, startable
from kvconform.gating.experiments import diagnose
from kvconform.gating.results import ResultsFolder
from kvconform.gating.runs import SideRunner
from kvconform.gating.seeds import Records, with_enough_seeds
from kvconform.gating.sides import Side
from kvconform.records.causes import Diagnosis, cases_to_diagnose
from kvconform.records.compare import Comparison, compare
from kvconform.records.policy import Policy
from kvconform.records.record import RunRecord
from kvconform.reports.comparison import comparison_report
from kvconform.reports.model import Report


@dataclass(frozen=True)
class GateResult:
    report: Report
    exit_status: int
    records: Records | None = None
    has_measured: bool = True


@dataclass(frozen=True)
class Gate:
    runner: SideRunner
    policy: Policy
    accepted: list[str]
    remedy_budget_s: float
    seed_budget_s: float
    results: ResultsFolder
    command: Callable[[Side, Side], list[str]]
    """The gate between two sides, with this one's options."""

    def comparison(self, old: RunRecord, new: RunRecord) -> Comparison:
        return compare(_without_overhead(old), _without_overhead(new), self.accepted, self.policy)

    def run(self, old: Side, new: Side) -> GateResult:
        was, now = self.runner.records(old, new)
        with closing(SideEngines(self.runner)) as engines:
            return self.verdict((old, new), self.with_seeds((old, new), (was, now), engines), engines)

    def with_seeds(self, sides: tuple[Side, Side], records: Records, engines: SideEngines) -> Records:
        if self.runner.options.repeats:  # the user has chosen the number of seeds
            return records
        return with_enough_seeds(sides, records, self.comparison, engines, self.seed_budget_s)

    def verdict(self, sides: tuple[Side, Side], records: Records, engines: SideEngines) -> GateResult:
        comparison = self.comparison(*records)
        if (names := cases_to_diagnose(comparison)) and startable(sides[1]) and self.remedy_budget_s:
            # Reruns take minutes, and a job that is cancelled meanwhile should still leave its verdict.
            unfinished = [Diagnosis(name, why_untried="the gate was stopped first") for name in names]
            self.results.save_interim(comparison_report(comparison, unfinished), records)
        budgets = self.remedy_budget_s, self.runner.options.shrink_budget
        diagnoses = diagnose(comparison, sides, engines, *budgets, self.results.folder)
        report = comparison_report(comparison, diagnoses, self.command(*sides))
        has_measured = bool(comparison.costs) or comparison.verdict != "INCONCLUSIVE"
        return GateResult(report, comparison.exit_status, records, has_measured)


def _without_overhead(record: RunRecord) -> RunRecord:
    """Both sides run at once, so the timings of a weightless server say nothing."""
    cases = {
        name: changed(case, latency=None) if case.latency and case.latency.weightless else case
        for name, case in record.cases.items()
    }
    return changed(record, cases=cases)


def with_notes(verdict: GateResult, *notes: str) -> GateResult:
    return replace(verdict, report=replace(verdict.report, notes=[*verdict.report.notes, *notes]))
