"""Keeping an LMCache server in the state that its model assumes."""

import time
from pathlib import Path

from kvconform.engines.client import Client
from kvconform.engines.engine import Engine
from kvconform.engines.process import wait_until
from kvconform.estimates.releases import EVICTION_WATERMARK
from kvconform.support.documents import Document
from kvconform.support.files import text_lines
from kvconform.traces.readers import load_trace, trace_files
from kvconform.traces.trace import Trace

_SETTLE_S = 30
_CLEAR_PATHS = ("/cache/clear", "/clear-cache", "/api/clear-cache")  # newest first
# Without the server's HTTP port there is nothing to watch, only a store to allow time for.
_BLIND_WAIT_S = 0.2


def _memory(status: Document) -> Document:
    memory: Document = status["storage_manager"]["l1_manager"]
    return memory


def _is_settled(client: Client, ours: bool) -> bool:
    status = client.json("/status")
    memory = _memory(status)
    # Another's server may never be idle, but it too evicts until it is under the watermark.
    busy = ours and (status.get("active_sessions") or memory.get("write_locked_count"))
    return not busy and memory["memory_used_bytes"] < EVICTION_WATERMARK * memory["memory_total_bytes"]


def settle(engine: Engine) -> None:
    """Wait for stores to land and for eviction, which runs once a second, to finish."""
    if not engine.lmcache:
        return
    if not engine.ours:
        time.sleep(_BLIND_WAIT_S)
    if (client := engine.lmcache.client) and not wait_until(
        lambda: _is_settled(client, engine.ours), _SETTLE_S
    ):
        raise client.error(f"LMCache did not finish storing and evicting within {_SETTLE_S} s")


def empty(engine: Engine) -> None:
    """Salts keep hits apart, but an earlier run's chunks would still count towards the watermark."""
    if engine.ours and engine.lmcache and (client := engine.lmcache.client):
        settle(engine)
        cleared = any(client.call(path, {}).status_code == 200 for path in _CLEAR_PATHS)
        if not cleared or _memory(client.json("/status"))["memory_used_bytes"]:
            raise client.error("LMCache could not be emptied between runs")


def logged_lookups(logs: Path, run_name: str, scratch: Path) -> Trace:
    """One run's lines of the lookup log, read as any user's log would be."""
    lines = [line for path in trace_files([logs]) for line in text_lines(path) if run_name in line]
    (extract := scratch / "lookup_hashes_run.jsonl").write_text("".join(lines))
    return load_trace(extract)
