"""Collects the results of all checks into the run record, and sets the run's verdict and exit status."""

import os
import platform
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import pytest

from kvconform.errors import InputError
from kvconform.measuring.suite import Suite
from kvconform.plugin.first_result import FirstResult
from kvconform.plugin.outcomes import finding_in, skip_reason
from kvconform.plugin.selection import SELECTION, Selection
from kvconform.records.record import SCHEMA, CaseRecord, CheckRecord, ModelRecord, RunRecord, Versions
from kvconform.records.storage import record_text
from kvconform.records.verdict import EXIT_STATUS, with_verdict
from kvconform.releases import unknown_release_notes
from kvconform.reports.outputs import write_reports
from kvconform.reports.run import run_report
from kvconform.reports.text import replace_unprintable, terminal_lines
from kvconform.support.outputs import write_text
from kvconform.support.progress import report_count
from kvconform.support.wording import count_text

NO_VERDICT = 2
RecordT = TypeVar("RecordT", CaseRecord, ModelRecord)


class Recorder:
    """A pytest plugin that builds the run record, writes the reports and prints the summary.

    Under xdist, it runs only in the controller.
    """

    def __init__(self, suite: Suite, config: pytest.Config) -> None:
        self._suite, self._config = suite, config
        self._first_result = FirstResult(suite, ())
        self._started_at = datetime.now(UTC).isoformat(timespec="seconds")
        self._checks: dict[str, CheckRecord] = {}
        self._models: dict[str, ModelRecord] = {}
        self._cases: dict[str, CaseRecord] = {}
        self._engine_packages: dict[str, str] = {}
        self._other_failures: dict[str, str] = {}
        self._other_skips: Counter[str] = Counter()
        self._selection = Selection()
        self._finished = self._collected = 0
        self._lost_a_worker = self._could_not_collect = False
        self._record: RunRecord | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "teardown":
            self._finished += 1
            report_count(self._finished, self._collected)
        # The id of a test outside pytest's root folder does not name its file.
        file, _, name = report.location
        key = f"{file} {report.nodeid}"
        if not (finding := finding_in(report)):
            if report.failed:
                # The test's parameters are left out, because they could hold private data.
                self._other_failures[key] = f"{Path(file).name}::{name.partition('[')[0]}"
            elif report.skipped and not hasattr(report, "wasxfail"):
                self._other_skips[skip_reason(report)] += 1
            return
        if finding.is_bad_input:
            pytest.exit(finding.check.message, NO_VERDICT)
        _merge_record(self._models, finding.model_name, finding.model)
        _merge_record(self._cases, finding.check.case, finding.case)
        self._engine_packages |= finding.engine_packages
        earlier = self._checks.get(key)
        if (report.when == "call" or not report.passed) and not (earlier and earlier.outcome == "failed"):
            self._checks[key] = finding.check

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self._first_result.after_test(nodeid, self._config, lambda: with_verdict(self._build_record(True)))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._start_counting([item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._start_counting(ids)

    def _start_counting(self, test_ids: Sequence[str]) -> None:
        self._collected = len(test_ids)
        self._first_result = FirstResult(self._suite, test_ids)
        report_count(0, self._collected)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._could_not_collect = True
            self._other_failures[report.nodeid] = f"collecting {Path(report.nodeid).name or 'a test file'}"

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if selection := getattr(node, "workeroutput", {}).get("kvconform"):
            self._selection = msgspec.convert(selection, Selection)
        self._lost_a_worker |= error is not None

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._selection = session.config.stash.get(SELECTION, self._selection)
        option = session.config.option
        status = session.exitstatus
        # xdist reports a stop at --maxfail as an interruption.
        has_failed = self._could_not_collect or 0 < (option.maxfail or 0) <= session.testsfailed
        has_ended = status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED) or (
            status == pytest.ExitCode.INTERRUPTED and has_failed
        )
        involves_kvconform = (
            self._checks or self._suite.choice or self._suite.recorded_log or any(self._suite.outputs)
        )
        if option.collectonly or option.setuponly or not (has_ended and involves_kvconform):
            return  # A run that was stopped leaves the previous output files unchanged.
        if status and not (self._other_failures or session.testsfailed):
            self._other_failures[""] = "another pytest plugin"
        ran_all = self._finished >= session.testscollected and not (
            self._lost_a_worker or self._could_not_collect
        )
        self._record = self._write_outputs(with_verdict(self._build_record(ran_all)))
        session.exitstatus = EXIT_STATUS[self._record.verdict]

    def _build_record(self, ran_all: bool) -> RunRecord:
        """Return the run record with everything that has been collected, but with no verdict yet."""
        choice = self._suite.choice
        vllm, lmcache = self._suite.releases
        libraries = version("transformers"), version("tokenizers")
        subjects = {*self._models, *(check.case for check in self._checks.values())}
        return RunRecord(
            schema=SCHEMA,
            started_at=self._started_at,
            verdict="INCOMPLETE",
            complete=ran_all,
            versions=Versions(version("kvconform"), platform.python_version(), *libraries, vllm, lmcache),
            target=choice.kind if choice else "none",
            engine_packages=self._engine_packages,
            machine=f"{_processor()}, {os.cpu_count()} cores",
            notes=[*unknown_release_notes(vllm, lmcache), *self._selection.warnings],
            gaps=self._unused_option_gaps() if ran_all else [],
            models=self._models,
            cases=self._with_unsent_cases(subjects),
            checks=sorted(self._checks.values(), key=lambda check: (check.case, check.check)),
            other_failures=sorted(self._other_failures.values()),
            built_in_cases=sorted(self._suite.built_in_ids & {check.case for check in self._checks.values()}),
            deselected=sorted(
                {
                    f"{check}[{subject}]"
                    for check, subject in self._selection.deselected
                    if subject in subjects
                }
            ),
        )

    def _with_unsent_cases(self, subjects: set[str]) -> dict[str, CaseRecord]:
        """Return the cases' records, with the reason for each case that was never sent to the engine."""
        cases = dict(self._cases)
        if not self._suite.choice:
            return cases
        for case in self._suite.cases:
            if case.id in subjects and (reason := self._selection.unsent.get(case.id)):
                record = cases.get(case.id) or CaseRecord(case.profile.name)
                cases[case.id] = msgspec.structs.replace(record, unmeasured=record.unmeasured or reason)
        return cases

    def _unused_option_gaps(self) -> list[str]:
        """Return a message if the options name an engine or a log that no check used.

        Otherwise a passing run would look like a verdict on something that it never tested.
        """
        choice = self._suite.choice
        live = [check for check in self._checks.values() if check.live]
        with_lmcache = {case.id for case in self._suite.cases if case.deployment.needs_lmcache}
        ran = {check.case for check in live if check.outcome != "skipped"}
        if choice and not live:
            return ["An engine was named, but no live check ran on it. Select more checks with -k."]
        if choice and choice.lmcache and ran and not with_lmcache & ran:
            return ["--lmcache was given, but no LMCache check ran. Select a case that has an `lmcache` key."]
        if self._suite.recorded_log and not self._selection.reads_a_log:
            return ["--vllm-log was given, but its check was not selected. Select more checks with -k."]
        return []

    def _write_outputs(self, record: RunRecord) -> RunRecord:
        """Write the run record and the reports, and return the record as it was written.

        If one output cannot be written, that error is added to the record's gaps, and the other outputs are
        written again so that they report it.
        """
        record_path, html_path, markdown_path = self._suite.outputs
        writers: list[Callable[[RunRecord], None]] = [
            lambda record: write_reports(run_report(record), html_path, None),
            lambda record: write_reports(run_report(record), None, markdown_path),
            lambda record: write_text(record_path, record_text(record)) if record_path else None,
        ]
        pending = list(writers)
        while pending:
            write = pending.pop(0)
            try:
                write(record)
            except InputError as error:
                record = with_verdict(
                    msgspec.structs.replace(record, gaps=[*record.gaps, self._suite.storable(str(error))])
                )
                writers.remove(write)
                pending = list(writers)
        return record

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        lines = terminal_lines(run_report(self._record)) if self._record else list(self._selection.warnings)
        lines += [
            f"Skipped {count_text(count, 'other test')}: {reason}"
            for reason, count in self._other_skips.items()
        ]
        for checks, count in self._selection.left_out.items():
            lines.append(f"Left out {count} {checks.replace('checks', 'check', 1) if count == 1 else checks}")
        if lines:
            terminalreporter.section("kvconform")
            for line in lines:
                terminalreporter.line(replace_unprintable(line))


def _merge_record(records: dict[str, RecordT], name: str, new: RecordT | None) -> None:
    """Merge the fields that are set in `new` into the case or model record that is stored under `name`."""
    if new is not None:
        set_fields = {key: value for key, value in msgspec.structs.asdict(new).items() if value}
        records[name] = msgspec.structs.replace(records.get(name, new), **set_fields)


def _processor() -> str:
    """Return the CPU's model name, or the machine's architecture if that is unknown."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next(
        (line.partition(":")[2].strip() for line in lines if line.startswith("model name")),
        platform.machine(),
    )
