"""The controller's side: gathers outcomes into the run record, and has the last word on the run."""

from collections import Counter
from typing import Any

import pytest

from kvconform.errors import InputError
from kvconform.estimates.releases import unknown_release_notes
from kvconform.plugin.outcomes import skip_reason
from kvconform.plugin.selection import LEFT_OUT
from kvconform.plugin.suite import Suite
from kvconform.records.record import new_record
from kvconform.reports.outputs import write_reports
from kvconform.reports.run import run_report
from kvconform.reports.text import terminal_lines
from kvconform.support.documents import Document, json_text
from kvconform.support.files import write_text

BAD_INPUT = 2


class Recorder:
    def __init__(self, suite: Suite) -> None:
        self._suite = suite
        target = suite.target
        self.record = new_record(
            target.kind if target else "none", *((target.vllm, target.lmcache) if target else (None, None))
        )
        self.record["notes"] = unknown_release_notes(target.vllm, target.lmcache) if target else []
        self._checks: dict[str, Document] = {}
        self._other_skips: Counter[str] = Counter()
        self._left_out: dict[str, int] = {}
        self._finished = 0
        self._ran_live = self._ran_lmcache = self._stopped = False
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
            self._stopped = True
            pytest.exit(told["message"], BAD_INPUT)
        if told["notes"]["model"]:
            self.record["models"].setdefault(told["model"], {}).update(told["notes"]["model"])
        if told["notes"]["case"]:
            self.record["cases"].setdefault(told["subject"], {"model": told["model"]}).update(
                told["notes"]["case"]
            )
        if report.when == "call" or not report.passed:
            outcome = (
                "xfailed"
                if hasattr(report, "wasxfail")
                else report.outcome
                if told["is_verdict"]
                else "error"
            )
            self._checks[report.nodeid] = {
                "check": told["check"],
                "case": told["subject"],
                "outcome": outcome,
                "message": told["message"],
            }
            if told["live"] and outcome != "skipped":
                self._ran_live = True
                self._ran_lmcache |= any(
                    case.lmcache for case in self._suite.cases if case.id == told["subject"]
                )

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        self._left_out = getattr(node, "workeroutput", {}).get("kvconform_left_out", self._left_out)
        self._stopped |= error is not None

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        self._left_out = session.config.stash.get(LEFT_OUT, self._left_out)
        if session.config.option.collectonly or exitstatus not in (
            pytest.ExitCode.OK,
            pytest.ExitCode.TESTS_FAILED,
        ):
            self._checks.clear()  # a run that was stopped leaves the previous outputs as they were
            return
        if exitstatus == pytest.ExitCode.OK:
            self._complaint = self._unchecked_target()
        self.record["notes"] += filter(None, [self._complaint])
        self.record["complete"] = (
            not (self._stopped or self._complaint) and self._finished >= session.testscollected
        )
        self.record["checks"] = sorted(
            self._checks.values(), key=lambda check: (check["case"], check["check"])
        )
        options, path = self._suite.options, self._suite.path
        try:
            if options.run_record:
                write_text(path(options.run_record), json_text(self.record))
            write_reports(
                run_report(self.record),
                *(name and path(name) for name in (options.report_html, options.report_markdown)),
            )
        except InputError as error:
            self._complaint = str(error)
        if self._complaint:
            session.exitstatus = BAD_INPUT

    def _unchecked_target(self) -> str | None:
        """A green run must not look like a verdict on something that it never touched."""
        target = self._suite.target
        if target and not self._ran_live:
            return "an engine was named, but no live check ran. Widen -k, or see the skips above."
        if target and target.lmcache and not self._ran_lmcache:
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
