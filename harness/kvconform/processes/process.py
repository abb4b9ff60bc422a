"""A server process that cannot outlive us."""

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
from kvconform.processes.failures import FailureNotes
from kvconform.support.waiting import wait_until

LOOPBACK = "127.0.0.1"
_TAIL_LINES = 40
# After these, vLLM can wait for its dead worker without end.
_FATAL = re.compile(r"(WorkerProc|EngineCore) failed to start")
_LAST_WORDS_S = 2


@contextmanager
def reserved_port() -> Iterator[int]:
    """Bound but not listening: a server can take it by number, and it goes to no one else meanwhile."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((LOOPBACK, 0))
        yield holder.getsockname()[1]


class Process(ABC):
    def __init__(self, name: str, log: Path) -> None:
        self.name = name
        self.log = log

    @abstractmethod
    def status(self) -> int | None:
        """None while it runs."""

    @abstractmethod
    def stop(self) -> None: ...

    def has_failed(self) -> bool:
        return self.status() is not None or bool(_FATAL.search(self._output()))

    def wait_ready(
        self, is_ready: Callable[[], bool], timeout_s: float, failures: FailureNotes | None = None
    ) -> None:
        failures = failures or FailureNotes(self.name, self.log.parent)
        if not wait_until(lambda: self.has_failed() or is_ready(), timeout_s, 0.05):
            raise EngineError(
                f"{self.name} was not ready within {timeout_s:g} s (--engine-timeout sets this)."
                + self.log_end()
            )
        if self.has_failed():
            has_ended = wait_until(lambda: self.status() is not None, _LAST_WORDS_S)
            how = f"with status {self.status()}" if has_ended else "in its worker"
            details = self.log_end()
            raise failures.at_start(details) or EngineError(f"{self.name} died at start, {how}.{details}")
        failures.forget()

    def _output(self) -> str:
        return self.log.read_text(errors="replace")

    def log_end(self) -> str:
        lines = self._output().splitlines()
        # vLLM's last traceback only says that the engine core failed. The cause is further up.
        causes = [line for line in lines[:-_TAIL_LINES] if "Error: " in line or "Exception: " in line][-3:]
        shown = [*causes, "...", *lines[-_TAIL_LINES:]] if causes else lines[-_TAIL_LINES:]
        return f"\nThe end of {self.log}:\n" + "\n".join(line[:400] for line in shown)


class SupervisedProcess(Process):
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
            # Its own session keeps Ctrl-C from reaching the server before we have stopped using it.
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
