"""Server processes that cannot outlive kvconform."""

import os
import re
import socket
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from kvconform.errors import EngineError
from kvconform.processes.exits import describe_status, last_error, next_step
from kvconform.processes.failures import FailureNotes
from kvconform.support.scratch import is_in_scratch_folder
from kvconform.support.secrets import redact_api_key
from kvconform.support.waiting import wait_until

LOOPBACK = "127.0.0.1"
_TAIL_LINES = 40
_LINE_CHARACTERS = 400
# After it logs one of these lines, vLLM can wait forever for its dead worker.
_FATAL = re.compile(r"(WorkerProc|EngineCore) failed to start")
_EXITS_WITHIN_S = 2


@contextmanager
def reserved_port() -> Iterator[int]:
    """Reserve a free loopback port for a server.

    The port is bound but not listening, so a server can take it by number and no one else is given it.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((LOOPBACK, 0))
        yield holder.getsockname()[1]


class Process(ABC):
    """A process that kvconform started, with the log file that holds its output."""

    def __init__(self, name: str, log: Path) -> None:
        self.name = name
        self.log = log

    @abstractmethod
    def status(self) -> int | None:
        """Return the exit status, or None while the process runs."""

    @abstractmethod
    def stop(self) -> None: ...

    def has_failed(self) -> bool:
        """Return whether the process has exited, or has logged that its worker failed to start."""
        return self.status() is not None or bool(_FATAL.search(self.log.read_text(errors="replace")))

    def wait_ready(
        self, is_ready: Callable[[], bool], timeout_s: float, failures: FailureNotes | None = None
    ) -> None:
        """Wait until `is_ready` returns true, and raise an `EngineError` if the start fails or times out."""
        failures = failures or FailureNotes(self.name, self.log.parent)
        if not wait_until(lambda: self.has_failed() or is_ready(), timeout_s, 0.05):
            raise self.timeout_error(timeout_s)
        if self.has_failed():
            wait_until(lambda: self.status() is not None, _EXITS_WITHIN_S)
            raise failures.startup_error(self.log_end()) or self.death_error("at start")
        failures.clear()

    def timeout_error(self, timeout_s: float) -> EngineError:
        """Return the error for a start that took longer than `timeout_s`."""
        return EngineError(
            f"{self.name} was not ready within {timeout_s:g} s. On a slow machine, raise --engine-timeout."
            + self.log_end()
        )

    def first_to_die(self) -> "Process":
        """Return this process, or its parent if the parent's death is what ended it."""
        return self

    def death_error(self, when: str, child_status: int | None = None) -> EngineError:
        """Return the error that says how the process died `when`, as in "at start", and what to do.

        Give `child_status` if what died is a fork that shares this process's log. The log is quoted only
        after the first line, since that line is stored.
        """
        dead = self.first_to_die() if child_status is None else self
        status = dead.status() if child_status is None else child_status
        if status is None:
            cause = "in its worker process"
        elif dead is self:
            cause = f"with {describe_status(status)}"
        else:
            cause = f"because {dead.name} ended with {describe_status(status)}"
        message = f"{self.name} died {when}, {cause}. {next_step(status)}"
        if error_line := last_error(_lines_of(dead._log_to_show())):
            message += f"\nThe last error in its log: {error_line}"
        return EngineError(message + dead.log_end())

    def _log_to_show(self) -> Path:
        return self.log

    def log_end(self) -> str:
        """Return the end of the log, as lines to append to an error's first line."""
        log = self._log_to_show()
        if not (lines := _lines_of(log)):
            return "\nIts log is empty."
        # vLLM's last traceback only says that the engine core failed. The cause is further up.
        causes = [line for line in lines[:-_TAIL_LINES] if "Error: " in line or "Exception: " in line][-3:]
        shown = [*causes, "...", *lines[-_TAIL_LINES:]] if causes else lines[-_TAIL_LINES:]
        if is_in_scratch_folder(log):
            heading = "The end of its log, which is not kept (`kvconform test --basetemp=FOLDER` keeps logs):"
        else:
            heading = f"The end of its log, {log}:"
        return "\n".join(["", heading, *shown])


def _lines_of(log: Path) -> list[str]:
    """Return a log's lines as they may be shown: shortened, and without the API key."""
    return [line[:_LINE_CHARACTERS] for line in redact_api_key(log.read_text(errors="replace")).splitlines()]


class SupervisedProcess(Process):
    """A command run under supervisor.py, which stops its process group if kvconform dies."""

    def __init__(
        self,
        name: str,
        command: list[str],
        environment: Mapping[str, str],
        log: Path,
        owner_pid: int | None = None,
        descriptors: tuple[int, ...] = (),
        folder: Path | None = None,
    ) -> None:
        super().__init__(name, log)
        supervisor = [sys.executable, "-P", str(Path(__file__).with_name("supervisor.py"))]
        with log.open("ab") as output:
            # A new session keeps Ctrl-C from reaching the server while kvconform is still using it.
            self._supervisor = subprocess.Popen(
                [*supervisor, str(owner_pid or os.getpid()), *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                cwd=folder or log.parent,
                env=environment,
                start_new_session=True,
                pass_fds=descriptors,
            )

    def status(self) -> int | None:
        return self._supervisor.poll()

    def stop(self) -> None:
        assert self._supervisor.stdin
        self._supervisor.stdin.close()
        self._supervisor.wait()
