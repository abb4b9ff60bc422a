"""Forks servers from one parent process that has already imported vLLM.

weightless/forks.py is the code that runs in that parent.
"""

import json
import select
import signal
import socket
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from kvconform.processes.process import Process, SupervisedProcess
from kvconform.support.waiting import wait_until
from kvconform.weightless import protocol

_STOP_WITHIN_S = 5
_PARENT_EXITS_WITHIN_S = 1


class WarmParent:
    """A process that imports vLLM once, and then forks a child for each job.

    There is no need to wait for it, because jobs queue up while it imports.
    """

    def __init__(
        self, command: list[str], environment: Mapping[str, str], log: Path, owner_pid: int | None = None
    ) -> None:
        self._jobs, remote_end = socket.socketpair()
        with remote_end:
            self.process = SupervisedProcess(
                "the parent process that imports vLLM",
                [*command, str(remote_end.fileno())],
                environment,
                log,
                owner_pid,
                (remote_end.fileno(),),
            )

    def fork(self, name: str, job: protocol.Job) -> "ForkedProcess":
        log = Path(job.log)
        log.touch()
        job_file = log.with_suffix(".job")
        protocol.write(job_file, job)
        local_end, remote_end = socket.socketpair()
        # A dead parent is reported later, as a child that died at start.
        with remote_end, suppress(ConnectionError):
            local_end.sendall(json.dumps(str(job_file)).encode() + b"\n")
            socket.send_fds(self._jobs, [b"."], [remote_end.fileno()])
        return ForkedProcess(name, log, local_end, self.process)

    def stop(self) -> None:
        self._jobs.close()
        self.process.stop()


class ForkedProcess(Process):
    """A child of a `WarmParent`. It is stopped when its connection closes, as on kvconform's death."""

    def __init__(self, name: str, log: Path, connection: socket.socket, parent: Process) -> None:
        super().__init__(name, log)
        self._connection = connection
        self._parent = parent
        self._status: int | None = None
        self._is_status_reported = False

    def status(self) -> int | None:
        self._wait(0)
        return self._status

    def _wait(self, timeout_s: float) -> None:
        if self._status is None and select.select([self._connection], [], [], timeout_s)[0]:
            self._status = 1
            with suppress(ConnectionError):
                if reported := self._connection.recv(16):
                    self._status, self._is_status_reported = int(reported), True

    def first_to_die(self) -> Process:
        # A parent's death closes the connection without a status, or has the child stopped with SIGTERM.
        has_no_status = self._status is not None and not self._is_status_reported
        if (has_no_status or self._status == 128 + signal.SIGTERM) and wait_until(
            lambda: self._parent.status() is not None, _PARENT_EXITS_WITHIN_S
        ):
            return self._parent
        return self

    def _log_to_show(self) -> Path:
        return self.log if self.log.stat().st_size else self._parent.log

    def stop(self) -> None:
        if self._status is None:
            self._connection.shutdown(socket.SHUT_WR)
            self._wait(_STOP_WITHIN_S)
            self._status = self._status or 0
        self._connection.close()
