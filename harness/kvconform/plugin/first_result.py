"""Hands over the result of the user's own load, which runs first, while the other checks are still to run."""

import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import pytest

from kvconform.measuring.suite import Suite
from kvconform.records.record import RunRecord
from kvconform.records.storage import record_text
from kvconform.reports.load import load_tables
from kvconform.reports.model import Report
from kvconform.reports.sweep import points_in
from kvconform.reports.text import terminal_lines
from kvconform.support.outputs import write_text
from kvconform.support.progress import FIRST_RECORD_FILE, FOLDER_VARIABLE, HOLD_FILE
from kvconform.support.waiting import wait_until


class FirstResult:
    """Waits for the checks of the user's load, and then gives their record to the gate or prints it."""

    def __init__(self, suite: Suite, test_ids: Sequence[str]) -> None:
        names = [f"[{case.id}]" for case in suite.cases if suite.choice and case.runs_first]
        self._pending = {
            test_id
            for test_id in test_ids
            if any(name in test_id for name in names) and "test_boundaries.py" not in test_id
        }
        if len(self._pending) == len(test_ids):  # The final result is not far behind.
            self._pending.clear()

    def after_test(self, test_id: str, config: pytest.Config, record: Callable[[], RunRecord]) -> None:
        """Note that a test has ended, and hand the result over if it was the last one of the user's load."""
        if test_id not in self._pending:
            return
        self._pending.remove(test_id)
        if self._pending:
            return
        folder = os.environ.get(FOLDER_VARIABLE)
        if folder and (hold := Path(folder, HOLD_FILE)).exists():
            write_text(Path(folder, FIRST_RECORD_FILE), record_text(record()))
            # The gate may need the cores for further seeds.
            wait_until(lambda: not hold.exists(), math.inf)
        elif (terminal := config.pluginmanager.getplugin("terminalreporter")) and (
            points := points_in(record().cases)
        ):
            report = Report("The result of your load, before the other checks:", None, load_tables(points))
            for line in ("", *terminal_lines(report), ""):
                terminal.write_line(line)
