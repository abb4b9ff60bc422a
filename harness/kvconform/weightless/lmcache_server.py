"""LMCache's own server, which takes its sizes from the engine, and whose timing repeats.

`python -m kvconform_weightless.lmcache_server FILE PORT ARGUMENTS` puts off evictions while FILE exists.
"""

import functools
import json
import os
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import confinement, failures

PORT_KEY = "lmcache.mp.port"
_POLL_S = 0.02


@dataclass(frozen=True)
class RequestedCapacity:
    """With no capacity, it has ample room."""

    folder: str
    bytes: int | None
    """Of the model's real KV."""
    tokens: int | None
    chunks: int | None
    chunk_size: int | None

    @classmethod
    def from_variable(cls) -> "RequestedCapacity":
        return cls(**json.loads(os.environ["KVCONFORM_LMCACHE_SERVER"]))


def _sizes_file(port: int) -> Path:
    return Path(RequestedCapacity.from_variable().folder, f"sizes-{port}.json")


def tell_sizes(port: int, chunk_size: int, size: int) -> None:
    """Each data-parallel rank tells the same, perhaps at once."""
    words = ["--chunk-size", str(chunk_size), "--l1-size-gb", repr(size / 2**30)]
    (own := _sizes_file(port).with_suffix(f".{os.getpid()}")).write_text(json.dumps(words))
    own.replace(_sizes_file(port))


def awaited_sizes(port: int) -> list[str]:
    """As arguments. Only an engine that has built its model knows them."""
    while not (path := _sizes_file(port)).exists():
        time.sleep(_POLL_S)
    return list(json.loads(path.read_text()))


@functools.cache
def commit_before_answering() -> None:
    """The server commits a store a few milliseconds after its answer, which a step without weights overtakes.

    A request's end would then refresh its chunks before the new ones exist, and its head would go first.
    Call this before the server is imported.
    """
    from lmcache.v1.multiprocess import native_completion

    kind, dispatchers, lock = native_completion.DeviceHostFuncDispatcher, [], threading.RLock()
    start, drain, submit = kind.start, kind._drain_once, native_completion.submit_callback_to_stream

    def start_and_note(self: Any) -> None:
        dispatchers.append(self)
        start(self)

    def drain_in_turn(self: Any) -> None:
        with lock:
            drain(self)

    def submit_and_drain(*args: Any, **named: Any) -> None:
        submit(*args, **named)
        drain_in_turn(dispatchers[0])

    kind.start, kind._drain_once = start_and_note, drain_in_turn
    native_completion.submit_callback_to_stream = submit_and_drain


def put_off_evictions(while_exists: Path) -> None:
    """It evicts once a second. Within a request it would find that half stored, and take other chunks."""
    from lmcache.v1.distributed.eviction_policy.lru import LRUEvictionPolicy

    choose = LRUEvictionPolicy.get_eviction_actions

    def choose_between_requests(*args: Any, **kwargs: Any) -> Any:
        while while_exists.exists():
            time.sleep(_POLL_S)
        return choose(*args, **kwargs)

    LRUEvictionPolicy.get_eviction_actions = choose_between_requests


if __name__ == "__main__":
    confinement.stay_on_loopback()
    with failures.noting():
        commit_before_answering()
        put_off_evictions(Path(sys.argv.pop(1)))
        import lmcache.v1.multiprocess.http_server  # noqa: F401  # while the engine starts
        from lmcache.cli.main import main

        sizes = awaited_sizes(int(sys.argv.pop(1)))
        sys.argv += sizes
        main()
