"""LMCache's server beside one replica. It evicts by the virtual clock."""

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
from ..lmcache_server import awaited_sizes, commit_before_answering

_SERVER = "lmcache.v1.multiprocess.server"
_MOST_ROUNDS = 10  # after that many in a row, it has nothing more to evict


def import_ahead() -> None:
    commit_before_answering()
    importlib.import_module(_SERVER)


class LmcacheSidecar:
    def __init__(self, words: list[str]) -> None:
        """A fork, so make it before any core."""
        self._holder = socket.socket()
        self._holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._holder.bind(("127.0.0.1", 0))
        self.port: int = self._holder.getsockname()[1]
        self._pipe, its_end = Pipe()
        self._second = 0
        if os.fork() == 0:
            self._pipe.close()
            _serve(words, self.port, its_end)
        its_end.close()

    def advance(self, now: float) -> None:
        if (rounds := int(now) - self._second) > 0:
            self._second += rounds
            self._ask(min(rounds, _MOST_ROUNDS))

    def locks(self) -> int:
        return self._ask(0)

    def _ask(self, rounds: int) -> int:
        self._pipe.send(rounds)
        return int(self._pipe.recv())


class _Evictions:
    """Stands for the module `time` in the eviction loop, which sleeps a second between its rounds."""

    def __init__(self) -> None:
        self._asleep, self._woken = threading.Semaphore(0), threading.Semaphore(0)
        self._thread: threading.Thread | None = None
        module = importlib.import_module("lmcache.v1.distributed.storage_controllers.eviction_controller")
        loop = module.L1EvictionController.eviction_loop

        def loop_on_our_clock(controller: Any) -> None:
            self._thread, self._memory = threading.current_thread(), controller._l1_manager
            loop(controller)

        module.L1EvictionController.eviction_loop, vars(module)["time"] = loop_on_our_clock, self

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

    def take_orders(self, pipe: Connection) -> NoReturn:
        """Each is a number of rounds. For none, the answer is the chunks that are locked."""
        try:
            while True:
                for _ in range(rounds := pipe.recv()):
                    self._asleep.acquire()
                    self._woken.release()
                    self._asleep.acquire()
                    self._asleep.release()
                pipe.send(0 if rounds else self._locked_chunks())
        finally:  # the run has ended
            os._exit(0)


def _serve(words: list[str], port: int, pipe: Connection) -> NoReturn:
    try:
        threading.Thread(target=_Evictions().take_orders, args=[pipe]).start()
        sys.argv = ["lmcache", *words, "--port", str(port), *awaited_sizes(port)]
        del sys.modules[_SERVER]
        runpy.run_module(_SERVER, run_name="__main__")
    except Exception as error:
        traceback.print_exception(error)
        failures.note_error("engine", error)
    finally:
        os.kill(os.getppid(), signal.SIGKILL)  # or its connectors would wait for minutes
        os._exit(1)
