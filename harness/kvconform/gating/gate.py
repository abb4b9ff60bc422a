"""The steps of a gate: run both sides, add seeds, look for causes, and report the verdict."""

from collections.abc import Callable, Collection
from contextlib import closing
from dataclasses import dataclass, replace

from msgspec.structs import replace as replace_struct

from kvconform.gating.engines import SideEngines, as_startable
from kvconform.gating.experiments import diagnose
from kvconform.gating.first_result import first_result_text, only_cases, with_first_result
from kvconform.gating.results import ResultsFolder
from kvconform.gating.runs import SideRunner
from kvconform.gating.seeds import Records, with_enough_seeds
from kvconform.gating.sides import Side
from kvconform.measuring.shrinking import Deadline
from kvconform.records.causes import Diagnosis, cases_to_diagnose
from kvconform.records.compare import Comparison, compare
from kvconform.records.policy import Policy
from kvconform.records.record import RunRecord
from kvconform.reports.comparison import comparison_report
from kvconform.reports.model import Report
from kvconform.support.progress import say


@dataclass(frozen=True)
class GateResult:
    """A gate's report and exit status, with the run records of both sides if they exist."""

    report: Report
    exit_status: int
    records: Records | None = None
    has_measured: bool = True


@dataclass(frozen=True)
class Gate:
    """A gate's policy, budgets and output folder, with the steps that lead from two sides to a verdict."""

    runner: SideRunner
    policy: Policy
    accepted: list[str]
    fix_budget_s: float
    seed_budget_s: float
    results: ResultsFolder
    command: Callable[[Side, Side], list[str]]
    """A function that returns the command line for gating two sides with this gate's options."""

    def comparison(self, old: RunRecord, new: RunRecord) -> Comparison:
        return compare(
            _without_weightless_latency(old), _without_weightless_latency(new), self.accepted, self.policy
        )

    def run(self, old: Side, new: Side) -> GateResult:
        """Gate two sides. The user's load gets its seeds, and its result is printed, before the rest runs."""
        sides = old, new
        first: Records | None = None
        seed_budget_s = self.seed_budget_s

        def finish_user_load(records: list[RunRecord]) -> None:
            nonlocal first, seed_budget_s
            names = set(records[0].cases) & set(records[1].cases)
            old_part, new_part = (only_cases(record, names) for record in records)
            deadline = Deadline.after(seed_budget_s)
            first = self.with_seeds(sides, (old_part, new_part), engines)
            seed_budget_s = deadline.seconds_left
            if (comparison := self.comparison(*first)).costs:
                say(first_result_text(comparison))

        with closing(SideEngines(self.runner)) as engines:
            old_record, new_record = self.runner.records(old, new, on_first=finish_user_load)
            if first:
                old_record, new_record = map(with_first_result, (old_record, new_record), first)
            rest = replace(self, seed_budget_s=seed_budget_s)
            records = rest.with_seeds(
                sides, (old_record, new_record), engines, first[1].cases if first else ()
            )
            return self.verdict(sides, records, engines)

    def with_seeds(
        self, sides: tuple[Side, Side], records: Records, engines: SideEngines, finished: Collection[str] = ()
    ) -> Records:
        """Return the records with as many seeds of each load as the verdict needs, except the `finished`."""
        if self.runner.options.repeats:  # The user has chosen the number of seeds.
            return records
        return with_enough_seeds(sides, records, self.comparison, engines, self.seed_budget_s, finished)

    def verdict(self, sides: tuple[Side, Side], records: Records, engines: SideEngines) -> GateResult:
        """Compare the records, rerun the costly cases to find their causes, and build the report."""
        comparison = self.comparison(*records)
        if (names := cases_to_diagnose(comparison)) and as_startable(sides[1]) and self.fix_budget_s:
            # Reruns take minutes, and a job that is cancelled meanwhile should still leave its verdict.
            unfinished = [Diagnosis(name, why_untried="the gate was stopped first") for name in names]
            self.results.save_interim(comparison_report(comparison, unfinished), records)
        budgets = self.fix_budget_s, self.runner.options.shrink_budget
        diagnoses = diagnose(comparison, sides, engines, *budgets, self.results.folder)
        report = comparison_report(comparison, diagnoses, self.command(*sides))
        has_measured = bool(comparison.costs) or comparison.verdict != "INCONCLUSIVE"
        return GateResult(report, comparison.exit_status, records, has_measured)


def _without_weightless_latency(record: RunRecord) -> RunRecord:
    """Return the record without the latencies of weightless servers.

    Both sides run at the same time and compete for the CPU, so those latencies mean nothing.
    """
    cases = {
        name: replace_struct(case, latency=None) if case.latency and case.latency.weightless else case
        for name, case in record.cases.items()
    }
    return replace_struct(record, cases=cases)


def with_notes(verdict: GateResult, *notes: str) -> GateResult:
    return replace(verdict, report=replace(verdict.report, notes=[*verdict.report.notes, *notes]))
