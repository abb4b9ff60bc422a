"""Forks one process for each job, and ends it once whoever sent the job is gone.

A job comes as a connection of its own, which names a JSON file. A keeper process holds that connection,
and answers with the exit status.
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
    """Returns a job in each server process, so that it ends as any interpreter does, and None at the end.

    `prepare` runs in the parent, so later jobs share whatever it loads.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    parent = os.getpid()
    with socket.socket(fileno=descriptor) as jobs:
        while received := socket.recv_fds(jobs, 1, 1)[1]:
            with socket.socket(fileno=received[0]) as connection:
                with connection.makefile("rb") as lines:
                    job = protocol.read(Path(json.loads(lines.readline())), Job)
                prepare(job)
                if os.fork() == 0:
                    jobs.close()
                    _fork_and_keep(connection, parent, job.grace_s)
                    _enter(job)
                    return job
    return None


def _fork_and_keep(connection: socket.socket, parent: int, grace_s: float) -> None:
    """Returns only in the server."""
    os.setsid()  # so that the keeper outlasts the parent's group, to end the server's
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if (server := os.fork()) == 0:
        os.setpgid(0, 0)
        return
    try:
        with suppress(OSError):
            os.setpgid(server, server)
        while _is_running(server) and os.getppid() == parent:
            if select.select([connection], [], [], 5 * _POLL_S)[0]:
                break
        _end_group(server, grace_s)
        status = os.waitstatus_to_exitcode(os.waitpid(server, 0)[1])
        connection.sendall(b"%d" % (status if status >= 0 else 128 - status))
    finally:
        os._exit(0)


def _is_running(server: int) -> bool:
    """It is not reaped here, so that its id cannot go to another process before its group is ended."""
    return os.waitid(os.P_PID, server, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None


def _end_group(server: int, grace_s: float) -> None:
    deadline = time.monotonic() + grace_s
    with suppress(ProcessLookupError):
        os.killpg(server, signal.SIGTERM)
        while _is_running(server) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        os.killpg(server, signal.SIGKILL)


def _enter(job: Job) -> None:
    with Path(job.log).open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.chdir(Path(job.log).parent)
    os.environ.update(job.environment)
