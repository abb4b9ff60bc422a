"""Servers forked from one parent that has done their imports. weightless/forks.py is the other side."""

import json
import select
import socket
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from kvconform.processes.process import Process, SupervisedProcess
from kvconform.weightless import protocol

_STOP_WITHIN_S = 5


class WarmParent:
    def __init__(
        self, command: list[str], environment: Mapping[str, str], log: Path, owner_pid: int | None = None
    ) -> None:
        """It need not be waited for: jobs queue up while it imports."""
        self._jobs, theirs = socket.socketpair()
        with theirs:
            self.process = SupervisedProcess(
                "the parent",
                [*command, str(theirs.fileno())],
                environment,
                log,
                owner_pid,
                (theirs.fileno(),),
            )

    def fork(self, name: str, job: protocol.Job) -> "ForkedProcess":
        (log := Path(job.log)).touch()
        protocol.write(job_file := log.with_suffix(".job"), job)
        ours, theirs = socket.socketpair()
        with theirs, suppress(ConnectionError):  # a dead parent shows as a child that died at start
            ours.sendall(json.dumps(str(job_file)).encode() + b"\n")
            socket.send_fds(self._jobs, [b"."], [theirs.fileno()])
        return ForkedProcess(name, log, ours, self.process)

    def stop(self) -> None:
        self._jobs.close()
        self.process.stop()


class ForkedProcess(Process):
    """It is ended when our end of its connection closes, as it does on any death of ours."""

    def __init__(self, name: str, log: Path, connection: socket.socket, parent: Process) -> None:
        super().__init__(name, log)
        self._connection = connection
        self._parent = parent
        self._status: int | None = None

    def status(self) -> int | None:
        self._wait(0)
        return self._status

    def _wait(self, timeout_s: float) -> None:
        if self._status is None and select.select([self._connection], [], [], timeout_s)[0]:
            self._status = 1
            with suppress(ConnectionError):
                self._status = int(self._connection.recv(16) or 1)

    def log_end(self) -> str:
        return super().log_end() if self.log.stat().st_size else self._parent.log_end()

    def stop(self) -> None:
        if self._status is None:
            self._connection.shutdown(socket.SHUT_WR)
            self._wait(_STOP_WITHIN_S)
            self._status = self._status or 0
        self._connection.close()
