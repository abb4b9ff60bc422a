"""Runs an LMCache server beside simulated replicas, with its evictions driven by the virtual clock."""

import importlib
import os
import runpy
import signal
import socket
import sys
import threading
import time
import traceback
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from .. import failures
from ..lmcache_server import commit_before_answering, wait_for_sizes

_SERVER = "lmcache.v1.multiprocess.server"
_MAX_ROUNDS = 10  # After this many eviction rounds in a row, the server has nothing more to evict.


def preload_lmcache_server() -> None:
    """Patch and import LMCache's server once, so that each forked sidecar inherits it."""
    commit_before_answering()
    importlib.import_module(_SERVER)


class LmcacheSidecar:
    """An LMCache server in a forked process. Create it before any core, so that the fork copies none."""

    def __init__(self, arguments: list[str]) -> None:
        self._port_reservation = socket.socket()
        self._port_reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port_reservation.bind(("127.0.0.1", 0))
        self.port: int = self._port_reservation.getsockname()[1]
        self._pipe, child_pipe = Pipe()
        self._second = 0
        if os.fork() == 0:
            self._pipe.close()
            _serve(arguments, self.port, child_pipe)
        child_pipe.close()

    def advance(self, now: float) -> None:
        """Run one eviction round for each virtual second that has passed, up to `_MAX_ROUNDS`."""
        if (rounds := int(now) - self._second) > 0:
            self._second += rounds
            self._request_rounds(min(rounds, _MAX_ROUNDS))

    def count_locks(self) -> int:
        """Return the number of chunks that are locked in the server."""
        return self._request_rounds(0)

    def _request_rounds(self, rounds: int) -> int:
        self._pipe.send(rounds)
        return int(self._pipe.recv())


class _EvictionClock:
    """A replacement for the `time` module in LMCache's eviction loop, which runs each round on request.

    The loop would otherwise sleep for one real second between its rounds.
    """

    def __init__(self) -> None:
        self._asleep, self._woken = threading.Semaphore(0), threading.Semaphore(0)
        self._thread: threading.Thread | None = None
        module = importlib.import_module("lmcache.v1.distributed.storage_controllers.eviction_controller")
        loop = module.L1EvictionController.eviction_loop

        def loop_on_virtual_clock(controller: Any) -> None:
            self._thread = threading.current_thread()
            self._memory = controller._l1_manager
            loop(controller)

        module.L1EvictionController.eviction_loop = loop_on_virtual_clock
        vars(module)["time"] = self

    def __getattr__(self, name: str) -> Any:
        return getattr(time, name)

    def sleep(self, seconds: float) -> None:
        if threading.current_thread() is not self._thread:
            time.sleep(seconds)
            return
        self._asleep.release()
        self._woken.acquire()

    def _locked_chunks(self) -> int:
        status = self._memory.report_status()
        return int(status["read_locked_count"] + status["write_locked_count"])

    def serve_requests(self, pipe: Connection) -> NoReturn:
        """Read numbers from `pipe`, and run that many eviction rounds for each.

        The answer to 0 is the number of locked chunks.
        """
        try:
            while True:
                rounds = pipe.recv()
                for _ in range(rounds):
                    self._asleep.acquire()
                    self._woken.release()
                    self._asleep.acquire()
                    self._asleep.release()
                pipe.send(0 if rounds else self._locked_chunks())
        finally:  # The run has ended.
            os._exit(0)


def _serve(arguments: list[str], port: int, pipe: Connection) -> NoReturn:
    """Run LMCache's server in this forked process, and kill the simulation if the server ends."""
    try:
        threading.Thread(target=_EvictionClock().serve_requests, args=[pipe]).start()
        sys.argv = ["lmcache", *arguments, "--port", str(port), *wait_for_sizes(port)]
        del sys.modules[_SERVER]
        runpy.run_module(_SERVER, run_name="__main__")
    except Exception as error:
        traceback.print_exception(error)
        failures.record_error("engine", error)
    finally:
        # Otherwise the run's KV connectors would wait for minutes.
        os.kill(os.getppid(), signal.SIGKILL)
        os._exit(1)
