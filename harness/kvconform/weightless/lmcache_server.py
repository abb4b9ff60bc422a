"""Runs LMCache's server with the sizes that the engine publishes, and with reproducible timing.

`python -m kvconform_weightless.lmcache_server FILE PORT ARGUMENTS` defers evictions while FILE exists.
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
    """The capacity that a case requests for LMCache's server. Without one, the cache is unbounded."""

    folder: str
    bytes: int | None
    """The capacity in bytes of the real model's KV."""
    tokens: int | None
    chunks: int | None
    chunk_size: int | None

    @classmethod
    def from_variable(cls) -> "RequestedCapacity":
        return cls(**json.loads(os.environ["KVCONFORM_LMCACHE_SERVER"]))


def _sizes_file(port: int) -> Path:
    return Path(RequestedCapacity.from_variable().folder, f"sizes-{port}.json")


def publish_sizes(port: int, chunk_size: int, size: int) -> None:
    """Write the chunk size and the capacity in bytes for the LMCache server on `port`.

    The write is atomic, because all data-parallel ranks write the same values, possibly at once.
    """
    arguments = ["--chunk-size", str(chunk_size), "--l1-size-gb", repr(size / 2**30)]
    partial = _sizes_file(port).with_suffix(f".{os.getpid()}")
    partial.write_text(json.dumps(arguments))
    partial.replace(_sizes_file(port))


def wait_for_sizes(port: int) -> list[str]:
    """Wait for the engine to publish the server's sizes, and return them as command-line arguments.

    Only an engine that has built its model knows the sizes.
    """
    while not (path := _sizes_file(port)).exists():
        time.sleep(_POLL_S)
    return list(json.loads(path.read_text()))


@functools.cache
def commit_before_answering() -> None:
    """Patch LMCache's server to commit each store before it answers. Call this before importing the server.

    The server normally commits a few milliseconds after it answers, and a weightless step is faster than
    that. The end of a request would then refresh its chunks before the new ones exist, so the start of its
    prompt would be evicted first.
    """
    from lmcache.v1.multiprocess import native_completion

    dispatcher_class = native_completion.DeviceHostFuncDispatcher
    dispatchers: list[Any] = []
    lock = threading.RLock()
    start, drain = dispatcher_class.start, dispatcher_class._drain_once
    submit = native_completion.submit_callback_to_stream

    def start_and_register(self: Any) -> None:
        dispatchers.append(self)
        start(self)

    def drain_with_lock(self: Any) -> None:
        with lock:
            drain(self)

    def submit_and_drain(*args: Any, **kwargs: Any) -> None:
        submit(*args, **kwargs)
        drain_with_lock(dispatchers[0])

    dispatcher_class.start, dispatcher_class._drain_once = start_and_register, drain_with_lock
    native_completion.submit_callback_to_stream = submit_and_drain


def defer_evictions(while_exists: Path) -> None:
    """Patch LMCache's server to hold back evictions while the file `while_exists` exists.

    The server evicts once a second. During a request it would find the prompt half stored, and evict other
    chunks than it does between requests.
    """
    from lmcache.v1.distributed.eviction_policy.lru import LRUEvictionPolicy

    choose = LRUEvictionPolicy.get_eviction_actions

    def choose_between_requests(*args: Any, **kwargs: Any) -> Any:
        while while_exists.exists():
            time.sleep(_POLL_S)
        return choose(*args, **kwargs)

    LRUEvictionPolicy.get_eviction_actions = choose_between_requests


if __name__ == "__main__":
    confinement.stay_on_loopback()
    with failures.recording_errors():
        commit_before_answering()
        defer_evictions(Path(sys.argv.pop(1)))
        # This import runs while the engine is still starting, which saves time later.
        import lmcache.v1.multiprocess.http_server  # noqa: F401
        from lmcache.cli.main import main

        sizes = wait_for_sizes(int(sys.argv.pop(1)))
        sys.argv += sizes
        main()
