"""The controller's side: gathers outcomes into the run record, and has the last word on the run."""

from collections import Counter
from operator import itemgetter
from typing import Any

import pytest

from kvconform.errors import InputError
from kvconform.plugin.outcomes import skip_reason
from kvconform.plugin.selection import LEFT_OUT
from kvconform.plugin.suite import Suite
from kvconform.records.record import new_record
from kvconform.reports.outputs import write_reports
from kvconform.reports.run import run_report
from kvconform.reports.text import terminal_lines
from kvconform.support.documents import Document, json_text
from kvconform.support.outputs import write_text

BAD_INPUT = 2
_RAN_TO_A_VERDICT = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)


class Recorder:
    def __init__(self, suite: Suite) -> None:
        self._suite = suite
        self.record = new_record(suite.target)
        self._checks: dict[str, Document] = {}
        self._other_skips: Counter[str] = Counter()
        self._left_out: dict[str, int] = {}
        self._finished = 0
        self._checked_live: set[str] = set()
        self._lost_a_worker = False
        self._complaint: str | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._finished += report.when == "teardown"
        told = getattr(report, "kvconform", None)
        if told is None:
            if report.skipped and not hasattr(report, "wasxfail"):
                self._other_skips[skip_reason(report)] += 1
            return
        if told["is_bad_input"]:
            pytest.exit(told["message"], BAD_INPUT)
        model, subject, notes = told["model"], told["subject"], told["notes"]
        if notes["model"]:
            self.record["models"].setdefault(model, {}).update(notes["model"])
        if notes["case"]:
            self.record["cases"].setdefault(subject, {"model": model}).update(notes["case"])
        if report.when == "call" or not report.passed:
            check = {"case": subject} | {key: told[key] for key in ("check", "outcome", "message")}
            self._checks[report.nodeid] = check
            if told["live"] and told["outcome"] != "skipped":
                self._checked_live.add(subject)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        self._left_out = getattr(node, "workeroutput", {}).get("kvconform_left_out", self._left_out)
        self._lost_a_worker |= error is not None

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        self._left_out = session.config.stash.get(LEFT_OUT, self._left_out)
        if session.config.option.collectonly or exitstatus not in _RAN_TO_A_VERDICT:
            self._checks.clear()  # a run that was stopped leaves the previous outputs as they were
            return
        if exitstatus == pytest.ExitCode.OK and (unchecked := self._unchecked_target()):
            self._complaint = unchecked
            self.record["notes"].append(unchecked)
        ran_all = self._finished >= session.testscollected and not self._lost_a_worker
        self.record["complete"] = ran_all and not self._complaint
        self.record["checks"] = sorted(self._checks.values(), key=itemgetter("case", "check"))
        record_path, html_path, markdown_path = self._suite.outputs
        try:
            if record_path:
                write_text(record_path, json_text(self.record))
            write_reports(run_report(self.record), html_path, markdown_path)
        except InputError as error:
            self._complaint = str(error)
        if self._complaint:
            session.exitstatus = BAD_INPUT

    def _unchecked_target(self) -> str | None:
        """A green run must not look like a verdict on something that it never touched."""
        target = self._suite.target
        if target and not self._checked_live:
            return "an engine was named, but no live check ran. Widen -k, or see the skips above."
        with_lmcache = {case.id for case in self._suite.cases if case.lmcache}
        if target and target.lmcache and not with_lmcache & self._checked_live:
            return "--lmcache was given, but no LMCache check ran. Select a case that has an `lmcache` key."
        if self._suite.recorded_log and not any("logged_first_starts" in nodeid for nodeid in self._checks):
            return "--vllm-log was given, but its check was not selected. Widen -k."
        return None

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        lines = terminal_lines(run_report(self.record)) if self._checks else []
        lines += [f"Skipped {count} other tests: {reason}" for reason, count in self._other_skips.items()]
        lines += [f"Left out {count} {reason}" for reason, count in self._left_out.items()]
        if lines or self._complaint:
            terminalreporter.section("kvconform")
            for line in lines:
                terminalreporter.line(line)
        if self._complaint:
            terminalreporter.line(f"error: {self._complaint}", red=True)
