"""Running the checks on each side of a gate, in a separate `kvconform test` process."""

import math
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

from kvconform.errors import EmptySelection, EngineError, InputError
from kvconform.gating.sides import EngineSide, RecordedSide, Side
from kvconform.installation import environments
from kvconform.measuring.suite import Suite
from kvconform.options import NO_CHECKS_STATUS, OPTIONS_FILE_FLAG, TEST_COMMAND, Options
from kvconform.processes.process import SupervisedProcess
from kvconform.records.record import RunRecord
from kvconform.records.storage import load_record
from kvconform.reports.text import replace_unprintable
from kvconform.support.documents import compact_json
from kvconform.support.progress import (
    FIRST_RECORD_FILE,
    FOLDER_VARIABLE,
    HOLD_FILE,
    ProgressMeter,
    read_progress_status,
    say,
)
from kvconform.support.waiting import wait_until

FOR_A_RUNNING_SERVER = ("vllm_model", "vllm_log", "vllm_layout", "allow_reset", "lmcache_url")
_LINES_SHOWN = 80
OnFirstRecords = Callable[[list[RunRecord]], None]


@dataclass(frozen=True)
class SideRunner:
    """A runner of the checks on the sides of a gate."""

    options: Options
    """kvconform's options, which both sides share."""
    pytest_arguments: Sequence[str]
    scratch: Path
    _suites: dict[EngineSide, Suite] = field(default_factory=dict)

    def suite(self, engine: EngineSide) -> Suite:
        """Return a side's cases and options, which are loaded only once."""
        if engine not in self._suites:
            self._suites[engine] = Suite(self._options_for(engine), Path.cwd())
        return self._suites[engine]

    def records(self, *sides: Side, on_first: OnFirstRecords | None = None) -> list[RunRecord]:
        """Return each side's run record, installing and running the sides that are not stored records.

        `on_first` is called with the records of the user's load, and the other checks wait until it returns.
        Raise EngineError if a side gives no record at all.
        """
        engines = [side for side in sides if isinstance(side, EngineSide)]
        for engine in engines:
            if engine.vllm:
                environments.install(engine.vllm, engine.lmcache, engine.wheel)

        def by_side(new_records: list[RunRecord]) -> list[RunRecord]:
            return [side.record if isinstance(side, RecordedSide) else new_records.pop(0) for side in sides]

        # A running server's latencies are compared, so nothing else may compete with its client.
        if any(engine.url for engine in engines):
            return by_side([self._run_together([engine], engine is engines[-1])[0] for engine in engines])
        on_engines_first = (lambda records: on_first(by_side(records))) if on_first else None
        return by_side(self._run_together(engines, True, on_engines_first) if engines else [])

    def selected_cases(self, engine: EngineSide) -> set[str]:
        """Return the ids of the cases that pytest's arguments select, without installing or running."""
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            command = [*self._command(engine, Path(folder)), "--collect-only", "--verbosity=-1"]
            listed = subprocess.run(command, capture_output=True, text=True, check=False).stdout
        return set(re.findall(r"(?m)::\w+\[(.+)\]", listed))

    def _options_for(self, engine: EngineSide) -> Options:
        shared = self.options
        if not engine.url:
            shared = replace(shared, **{name: getattr(Options(), name) for name in FOR_A_RUNNING_SERVER})
        return replace(
            shared,
            vllm=engine.wheel or engine.vllm,
            vllm_python=engine.python,
            vllm_url=engine.url,
            lmcache=engine.lmcache,
            deployment=str(engine.deployment) if engine.deployment else shared.deployment,
            vllm_arg=() if engine.url else (*shared.vllm_arg, *engine.arguments),
            artifacts=str(Path(shared.artifacts, f"vllm-{engine.vllm}" if engine.vllm else "engine")),
            run_record=None,
            report_html=None,
            report_markdown=None,
        )

    def _command(self, engine: EngineSide, folder: Path) -> list[str]:
        options = replace(self._options_for(engine), run_record=str(folder / "record.json"))
        # Options at their defaults are left out, so that an option in PYTEST_ADDOPTS still applies.
        given = {name: value for name, value in asdict(options).items() if value != getattr(Options(), name)}
        path = folder / "options.json"
        path.write_text(compact_json(given))
        gate_arguments = ["-q", "--tb=short", f"--basetemp={folder / 'temp'}", f"{OPTIONS_FILE_FLAG}={path}"]
        return [*TEST_COMMAND, *gate_arguments, *self.pytest_arguments]

    def _run_together(
        self, engines: list[EngineSide], last_is_new_side: bool, on_first: OnFirstRecords | None = None
    ) -> list[RunRecord]:
        """Run the checks on several engines at the same time, and return their records."""
        say(f"running the checks on {' and on '.join(engine.name for engine in engines)}")
        with ExitStack() as stack:
            runs = []
            for engine in engines:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=self.scratch)))
                command = self._command(engine, folder)
                if self.options.xmlpath and last_is_new_side and engine is engines[-1]:
                    command.append(f"--junitxml={self.options.xmlpath}")
                if on_first:
                    (folder / HOLD_FILE).touch()
                variables = os.environ | {FOLDER_VARIABLE: str(folder)}
                runs.append(
                    SupervisedProcess(engine.name, command, variables, folder / "log", folder=Path.cwd())
                )
                stack.callback(runs[-1].stop)
            started = time.monotonic()
            if on_first:
                paths = [run.log.with_name(FIRST_RECORD_FILE) for run in runs]
                _wait_for(runs, started, FIRST_RECORD_FILE)
                if all(path.exists() for path in paths):
                    on_first(list(map(load_record, paths)))
                for run in runs:
                    run.log.with_name(HOLD_FILE).unlink()
            _wait_for(runs, started)
            return [self._record_of(engine, run) for engine, run in zip(engines, runs, strict=True)]

    def _record_of(self, engine: EngineSide, run: SupervisedProcess) -> RunRecord:
        """Return a finished run's record, and print the end of its output if something went wrong."""
        path = run.log.with_name("record.json")
        record = load_record(path) if path.exists() else None
        if record and not (record.gaps or record.other_failures):
            return record
        # The output goes only to the terminal, since it can hold an address or a prompt.
        output = run.log.read_text(errors="replace")
        lines = [replace_unprintable(line) for line in output.splitlines()[-_LINES_SHOWN:]]
        say("\n  ".join([f"the run on {run.name} ended with:", *lines]))
        if record:
            return record
        if run.status() == NO_CHECKS_STATUS:
            raise EmptySelection(f"no check applies to {run.name}, so nothing was run. Name other cases.")
        # An unreachable server ends a run with the same exit status as bad input, so rule that out first.
        self.suite(engine).find_engine()
        if run.status() != 2:
            raise EngineError(f"the run on {run.name} ended without a record. The terminal has the cause.")
        raise InputError(f"the run on {run.name} stopped on bad input. Fix the error above, and run again.")


def _wait_for(runs: list[SupervisedProcess], started: float, or_file: str | None = None) -> None:
    """Show the runs' progress until each has ended, or has written the file `or_file`."""

    def is_done(run: SupervisedProcess) -> bool:
        return run.status() is not None or bool(or_file and run.log.with_name(or_file).exists())

    if all(map(is_done, runs)):
        return
    labels = ("old, ", "new, ") if len(runs) == 2 else ("",)
    with ExitStack() as meters:
        for label, run in zip(labels, runs, strict=True):
            meters.enter_context(
                ProgressMeter(
                    label + run.name, "checks", partial(read_progress_status, run.log.parent), started
                )
            )
        wait_until(lambda: all(map(is_done, runs)), math.inf, 0.1)
