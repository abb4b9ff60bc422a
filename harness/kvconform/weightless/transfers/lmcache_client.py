"""Where the connector of LMCache's server needs help without a GPU."""

import json
import os
import time
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from ..hooks import hook, require
from .half import Half

_COMMITTED_WITHIN_S, _POLL_S = 5, 0.005


class Client(Half):
    def __init__(self, connector: Any, tensors: dict[str, Any] | None) -> None:
        self._connector = connector
        connector.register_kv_caches(tensors)
        _unlink_shared_memory()
        _confirm_hooks(connector)

    def finish_step(self) -> None:
        await_stores(self._connector)


def _unlink_shared_memory() -> None:
    """Without a GPU, the KV reaches the server through files. It has mapped them by now.

    LMCache unlinks them only at a clean exit, so each server that is ended would leave its own behind.
    """
    for path in Path("/dev/shm").glob(f"lmcache_kv_{os.getpid()}_*"):
        path.unlink()


@hook("LMCache's stores are awaited", changes_hits=True)
def _confirm_hooks(connector: Any) -> None:
    require(connector.worker_adapter, "store_futures")


def await_stores(connector: Any) -> None:
    """A step without weights takes no time, so a request's end would overtake its own store.

    The server would then refresh a prompt's chunks before the new ones exist, and evict its head first.
    """
    stores = getattr(getattr(connector, "worker_adapter", None), "store_futures", {})
    for store in list(stores.values()):
        store.result()
    # The server answers a store before it commits it, and the commit makes the chunks new once more.
    deadline = time.monotonic() + _COMMITTED_WITHIN_S  # a lock that stays is for the checks to report
    while stores and _uncommitted_chunks() and time.monotonic() < deadline:
        time.sleep(_POLL_S)


def _uncommitted_chunks() -> int:
    with closing(HTTPConnection(os.environ["KVCONFORM_LMCACHE_HTTP"])) as server:
        server.request("GET", "/status")
        return int(json.load(server.getresponse())["storage_manager"]["l1_manager"]["write_locked_count"])
