"""Runs one server, and stops its whole process group once the process that started it is gone.

Run it as a script: `supervisor.py OWNER_PID COMMAND...`. Standard input closes when the starting process
stops the server or dies, even by SIGKILL. The owner is watched too, since under pytest-xdist the starting
process is only a worker.
"""

import os
import select
import signal
import subprocess
import sys
from contextlib import suppress

import psutil

_GRACE_S = 3


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def supervise(owner: psutil.Process, command: list[str]) -> int:
    """Run `command` until it or its owner ends, and return its exit status (128 + N for signal N)."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    server = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0, close_fds=False)
    try:
        while server.poll() is None and _is_alive(owner) and not select.select([sys.stdin], [], [], 0.2)[0]:
            pass
    finally:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(server.pid, signal.SIGTERM)
            server.wait(_GRACE_S)
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
    status = server.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(supervise(psutil.Process(int(sys.argv[1])), sys.argv[2:]))
