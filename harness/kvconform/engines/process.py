"""A server process that cannot outlive us."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

from kvconform.errors import EngineError

LOOPBACK = "127.0.0.1"
_TAIL_LINES = 40


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)
        ]


def wait_until(condition: Callable[[], object], timeout_s: float, interval_s: float = 0.02) -> bool:
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(interval_s)
    return True


class ServerProcess:
    def __init__(
        self,
        name: str,
        command: list[str],
        environment: Mapping[str, str],
        log: Path,
        owner_pid: int | None = None,
    ) -> None:
        self.name = name
        self.log = log
        supervisor = [sys.executable, "-P", str(Path(__file__).with_name("supervisor.py"))]
        with log.open("ab") as output:
            # Its own session keeps Ctrl-C from reaching the server before we have stopped using it.
            self._supervisor = subprocess.Popen(
                [*supervisor, str(owner_pid or os.getpid()), *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                cwd=log.parent,
                env=environment,
                start_new_session=True,
            )

    @property
    def running(self) -> bool:
        return self._supervisor.poll() is None

    def wait_ready(self, is_ready: Callable[[], bool], timeout_s: float) -> None:
        if not wait_until(lambda: not self.running or is_ready(), timeout_s, 0.2):
            raise EngineError(
                f"{self.name} was not ready within {timeout_s:g} s (--engine-timeout sets "
                f"this).{self.log_end()}"
            )
        if not self.running:
            raise EngineError(
                f"{self.name} died at start, with status {self._supervisor.returncode}.{self.log_end()}"
            )

    def log_end(self) -> str:
        lines = self.log.read_text(errors="replace").splitlines()
        # vLLM's last traceback only says that the engine core failed. The cause is further up.
        causes = [line for line in lines[:-_TAIL_LINES] if "Error: " in line or "Exception: " in line][-3:]
        shown = [*causes, "...", *lines[-_TAIL_LINES:]] if causes else lines[-_TAIL_LINES:]
        return f"\nThe end of {self.log}:\n" + "\n".join(line[:400] for line in shown)

    def stop(self) -> None:
        assert self._supervisor.stdin
        self._supervisor.stdin.close()
        self._supervisor.wait()
