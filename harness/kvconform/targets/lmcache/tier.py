"""A running LMCache server, kept in the state that its estimate assumes."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec import Struct

from kvconform.errors import EngineError
from kvconform.estimates.lmcache import LmcacheLayout
from kvconform.estimates.releases import CHUNK_SIZE, EVICTION_WATERMARK
from kvconform.support.documents import Amount, Count, Document
from kvconform.support.files import text_lines
from kvconform.support.waiting import wait_until
from kvconform.targets.http import Client
from kvconform.targets.metrics import Metrics
from kvconform.targets.observation import TierHits
from kvconform.targets.target import Capability, Target
from kvconform.texts.sources import load_trace
from kvconform.traces.readers.folders import trace_files
from kvconform.traces.trace import Trace

_SETTLE_S = 30
_UNLOCKED_WITHIN_S = 5
_CLEAR_PATHS = ("/cache/clear", "/clear-cache", "/api/clear-cache")  # newest first
# Another's server may never be idle, so there is only a store to allow time for.
_BLIND_WAIT_S = 0.2


class _Memory(Struct):
    memory_used_bytes: float
    memory_total_bytes: float
    write_locked_count: int = 0
    read_locked_count: int = 0


class _Eviction(Struct):
    trigger_watermark: float = EVICTION_WATERMARK
    eviction_policy: str = "LRU"


class _Storage(Struct):
    l1_manager: _Memory
    l1_eviction_controller: _Eviction = msgspec.field(default_factory=_Eviction)

    @property
    def will_evict(self) -> bool:
        memory, eviction = self.l1_manager, self.l1_eviction_controller
        is_over = memory.memory_used_bytes >= eviction.trigger_watermark * memory.memory_total_bytes
        return is_over and memory.memory_used_bytes > 0 and eviction.eviction_policy.lower() != "noop"


class _Status(Struct):
    storage_manager: _Storage
    chunk_size: Count = CHUNK_SIZE
    active_sessions: int = 0


class _Hits(Struct):
    num_vllm_cached_tokens: Amount | None = None
    num_lmcache_cached_tokens: Amount | None = None


class _Transfer(Struct):
    cached_token_stats: _Hits | None = None


@dataclass(frozen=True)
class LmcacheTier:
    layout: LmcacheLayout
    client: Client | None = None
    is_ours: bool = False
    lookup_logs: Path | None = None
    hold: Path | None = None
    """While this file exists, a server of ours does not evict."""

    @property
    def name(self) -> str:
        return f"LMCache {self.layout.version}"

    @property
    def capabilities(self) -> frozenset[Capability]:
        has = {Capability.TIER_COUNTERS: self.client, Capability.LOOKUP_LOG: self.lookup_logs}
        return frozenset(capability for capability in has if has[capability])

    @property
    def request_fields(self) -> Document:
        return {"kv_transfer_params": {"cached_token_stats": True}}

    @property
    def options(self) -> str:
        """Those of `kvconform test` that reach it."""
        return f"--lmcache {self.layout.version}" + (
            f" --lmcache-url {self.client.url}" if self.client else ""
        )

    def hits_in(self, answer: Document) -> TierHits | None:
        try:
            hits = msgspec.convert(answer.get("kv_transfer_params") or {}, _Transfer).cached_token_stats
        except msgspec.ValidationError as error:
            raise EngineError(f"a completion's cached_token_stats are not token counts\n{error}") from None
        if hits is None or hits.num_lmcache_cached_tokens is None:
            return None
        return TierHits(hits.num_vllm_cached_tokens or 0, hits.num_lmcache_cached_tokens)

    def metrics(self) -> Metrics:
        return self.client.metrics().starting_with("lmcache") if self.client else Metrics(())

    @contextmanager
    def lone_request(self) -> Iterator[None]:
        with self._without_evictions():
            yield
            self._wait_until(self._has_stored)
        self._settle()

    @contextmanager
    def _without_evictions(self) -> Iterator[None]:
        if self.hold:
            self.hold.touch()
        try:
            yield
        finally:
            if self.hold:
                self.hold.unlink()

    def _settle(self) -> None:
        """Eviction runs once a second."""
        if not self.is_ours:
            time.sleep(_BLIND_WAIT_S)
        self._wait_until(lambda status: self._has_stored(status) and not status.storage_manager.will_evict)

    def _has_stored(self, status: _Status) -> bool:
        is_storing = status.active_sessions or status.storage_manager.l1_manager.write_locked_count
        return not (self.is_ours and is_storing)

    def _wait_until(self, holds: Callable[[_Status], bool]) -> None:
        client = self.client
        if client and not wait_until(lambda: holds(client.json("/status", _Status)), _SETTLE_S):
            raise client.error(f"LMCache did not finish storing and evicting within {_SETTLE_S} s")

    def empty(self) -> None:
        """Salts keep hits apart, but an earlier pass's chunks would still count towards the watermark."""
        if self.is_ours and (client := self.client):
            self._settle()
            cleared = any(client.call(path, {"force": True}).status == 200 for path in _CLEAR_PATHS)
            if not cleared or client.json("/status", _Status).storage_manager.l1_manager.memory_used_bytes:
                raise client.error("LMCache could not be emptied between passes")

    def locked_chunks(self) -> int:
        """Those that stay locked, once locks that are about to go have had their time."""
        assert self.client
        client = self.client

        def count() -> int:
            memory = client.json("/status", _Status).storage_manager.l1_manager
            return memory.read_locked_count + memory.write_locked_count

        return 0 if wait_until(lambda: not count(), _UNLOCKED_WITHIN_S, 0.1) else count()

    def lookups(self, pass_name: str, scratch: Path) -> Trace:
        """What it logged of one pass, read as any user's log would be."""
        assert self.lookup_logs
        files = trace_files([self.lookup_logs])
        lines = [line for path in files for line in text_lines(path) if pass_name in line]
        (extract := scratch / "lookup_hashes_run.jsonl").write_text("".join(lines))
        return load_trace(extract)


def lmcache_behind(target: Target) -> LmcacheTier:
    return next(tier for tier in target.tiers if isinstance(tier, LmcacheTier))


def running_lmcache(version: str, client: Client | None) -> LmcacheTier:
    """Someone else's is taken to have ample room."""
    chunk_size = client.json("/status", _Status).chunk_size if client else CHUNK_SIZE
    return LmcacheTier(LmcacheLayout(version, chunk_size, None), client)
