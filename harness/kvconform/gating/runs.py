"""Each side's run of the checks, as a `kvconform test` of its own."""

import math
import os
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from kvconform.errors import EngineError, InputError
from kvconform.gating.sides import Engine, Side, Stored
from kvconform.measuring.suite import Suite
from kvconform.options import OPTIONS, TEST_COMMAND
from kvconform.records.record import RunRecord
from kvconform.records.storage import load_record
from kvconform.reports.text import printable
from kvconform.servers import environments
from kvconform.servers.process import SupervisedProcess
from kvconform.support.progress import FOLDER_VARIABLE, Meter, say, status_in
from kvconform.support.waiting import wait_until

FOR_A_RUNNING_SERVER = ("vllm_model", "vllm_log", "vllm_layout", "allow_reset", "lmcache_url")
_OUTPUTS = ("run_record", "report_html", "report_markdown")
_LINES_SHOWN = 80


@dataclass(frozen=True)
class Runner:
    options: Namespace
    """kvconform's own, for both sides."""
    pytest_arguments: Sequence[str]
    scratch: Path

    def suite(self, engine: Engine) -> Suite:
        return Suite(self._options_for(engine), Path.cwd())

    def records(self, *sides: Side) -> list[RunRecord]:
        """Raises EngineError where a side gives no record at all."""
        engines = [side for side in sides if isinstance(side, Engine)]
        for engine in engines:
            if engine.vllm:
                environments.install(engine.vllm, engine.lmcache, engine.wheel)
        # A running server's timings count, so nothing else may compete with its client.
        if any(engine.url for engine in engines):
            made = [self._run_together([engine], engine is engines[-1])[0] for engine in engines]
        else:
            made = self._run_together(engines, True) if engines else []
        return [side.record if isinstance(side, Stored) else made.pop(0) for side in sides]

    def _options_for(self, engine: Engine) -> Namespace:
        options = vars(self.options) | dict.fromkeys(_OUTPUTS) | engine.options
        options["vllm_arg"] = [] if engine.url else [*self.options.vllm_arg, *engine.arguments]
        options |= {} if engine.url else dict.fromkeys(FOR_A_RUNNING_SERVER)
        artifacts = Path(self.options.artifacts, f"vllm-{engine.vllm}" if engine.vllm else "engine")
        return Namespace(**options | {"artifacts": str(artifacts), "xmlpath": self.options.junitxml})

    def _command(self, engine: Engine, folder: Path) -> list[str]:
        options, words = vars(self._options_for(engine)), []
        for name in OPTIONS:
            given = options[name[2:].replace("-", "_")]
            for value in given if isinstance(given, list) else [given]:
                words += (
                    [] if value is None or value is False else [name if value is True else f"{name}={value}"]
                )
        own = ["-q", "--tb=short", f"--basetemp={folder / 'temp'}", f"--run-record={folder / 'record.json'}"]
        return [*TEST_COMMAND, *own, *words, *self.pytest_arguments]

    def _run_together(self, engines: list[Engine], ends_with_the_new: bool) -> list[RunRecord]:
        say(f"running the checks on {' and on '.join(engine.name for engine in engines)}")
        with ExitStack() as stack:
            runs = []
            for engine in engines:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=self.scratch)))
                command = self._command(engine, folder)
                if self.options.junitxml and ends_with_the_new and engine is engines[-1]:
                    command.append(f"--junitxml={self.options.junitxml}")
                variables = os.environ | {FOLDER_VARIABLE: str(folder)}
                runs.append(
                    SupervisedProcess(engine.name, command, variables, folder / "log", folder=Path.cwd())
                )
                stack.callback(runs[-1].stop)
            _wait_for(runs)
            return [self._record_of(engine, run) for engine, run in zip(engines, runs, strict=True)]

    def _record_of(self, engine: Engine, run: SupervisedProcess) -> RunRecord:
        path = run.log.with_name("record.json")
        record = load_record(path) if path.exists() else None
        if record and not (record.gaps or record.other_failures):
            return record
        # Only the terminal gets what a server said, since that can hold an address or a prompt.
        output = run.log.read_text(errors="replace")
        lines = [printable(line) for line in output.splitlines()[-_LINES_SHOWN:]]
        say("\n  ".join([f"the run on {run.name} ended with:", *lines]))
        if record:
            return record
        self.suite(engine)  # raises if a running server has gone, which ends a run with the same status
        if run.status() != 2:
            raise EngineError(f"the run on {run.name} ended without a record. The terminal has the cause.")
        raise InputError(f"the run on {run.name} was refused, for the reason above")


def _wait_for(runs: list[SupervisedProcess]) -> None:
    labels = ("old, ", "new, ") if len(runs) == 2 else ("",)
    with ExitStack() as meters:
        for label, run in zip(labels, runs, strict=True):
            meters.enter_context(Meter(label + run.name, "checks", partial(status_in, run.log.parent)))
        wait_until(lambda: all(run.status() is not None for run in runs), math.inf, 0.1)
