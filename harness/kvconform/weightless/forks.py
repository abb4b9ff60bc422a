"""Forks one server process for each job, and ends the server once the job's sender is gone.

Each job arrives as a separate connection, which names a JSON file. A supervisor process holds that
connection, and answers with the server's exit status.
"""

import json
import os
import select
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from . import protocol
from .protocol import Job

_POLL_S = 0.02


def serve(descriptor: int, prepare: Callable[[Job], object]) -> Job | None:
    """Fork a server for each job that arrives on the socket `descriptor`.

    This returns the job in each forked server, so that the server exits like any interpreter. In the parent
    it returns None when the socket closes. `prepare` runs in the parent, so later jobs share whatever it
    loads.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    parent_pid = os.getpid()
    with socket.socket(fileno=descriptor) as jobs:
        while received := socket.recv_fds(jobs, 1, 1)[1]:
            with socket.socket(fileno=received[0]) as connection:
                with connection.makefile("rb") as lines:
                    job = protocol.read(Path(json.loads(lines.readline())), Job)
                prepare(job)
                if os.fork() == 0:
                    jobs.close()
                    _fork_and_supervise(connection, parent_pid, job.grace_s)
                    _enter_job(job)
                    return job
    return None


def _fork_and_supervise(connection: socket.socket, parent_pid: int, grace_s: float) -> None:
    """Fork the server, and supervise it until it or its sender ends. This returns only in the server."""
    os.setsid()  # The supervisor must outlive the parent's process group, to end the server's group.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if (server_pid := os.fork()) == 0:
        os.setpgid(0, 0)
        return
    try:
        with suppress(OSError):
            os.setpgid(server_pid, server_pid)
        while _is_running(server_pid) and os.getppid() == parent_pid:
            if select.select([connection], [], [], 5 * _POLL_S)[0]:
                break
        _end_group(server_pid, grace_s)
        status = os.waitstatus_to_exitcode(os.waitpid(server_pid, 0)[1])
        connection.sendall(b"%d" % (status if status >= 0 else 128 - status))
    finally:
        os._exit(0)


def _is_running(server_pid: int) -> bool:
    """Return whether the server is still running.

    The server is not reaped here, so that its pid cannot be reused before its process group is ended.
    """
    return os.waitid(os.P_PID, server_pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None


def _end_group(server_pid: int, grace_s: float) -> None:
    """Send SIGTERM to the server's process group, and SIGKILL once the server exits or `grace_s` is over."""
    deadline = time.monotonic() + grace_s
    with suppress(ProcessLookupError):
        os.killpg(server_pid, signal.SIGTERM)
        while _is_running(server_pid) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        os.killpg(server_pid, signal.SIGKILL)


def _enter_job(job: Job) -> None:
    """Switch this process to the job's log file, folder and environment."""
    with Path(job.log).open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.chdir(Path(job.log).parent)
    os.environ.update(job.environment)
