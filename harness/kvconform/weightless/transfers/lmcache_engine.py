"""LMCache in process. Its index and its eviction are in the worker half, which stays."""

import mmap
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .. import releases
from ..bus import DISK, LOAD, STORE
from ..failures import SilentEngineFault
from .connector_worker import ConnectorWorker, EngineBlocks

_NO_RESERVE = 0x4000
_BYTES_OF_A_SLOT = 4
_WRITTEN_BYTES = 2**14  # of a chunk, of which only the start is ever touched
_POLL_S = 0.0002


def _untouched(size: int, *_: Any, **__: Any) -> Any:
    """Address space, and no memory."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE
    space = mmap.mmap(-1, max(size, 1), flags)
    space.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(space, dtype=torch.uint8)[:size]


class LmcacheEngineWorker(ConnectorWorker):
    def __init__(self, pages: EngineBlocks, block_size: int) -> None:
        self._pages, self._bus, self._block_size = pages, pages.watcher.bus, block_size
        self._disk: Any = None
        self._disk_reads: list[int] = []

    @contextmanager
    def hollowed(self) -> Iterator[None]:
        """Around the making of the connector."""
        os.environ["LMCACHE_LOOKUP_SERVER_WORKER_IDS"] = "0"  # or its lookups would wait for absent ranks
        parts = releases.lmcache_parts()
        copier = type(
            "Copier", (parts.mock_copier,), {"batched_from_gpu": self._store, "batched_to_gpu": self._load}
        )
        parts.engines._instances.clear()  # the cores of a load share one process
        parts.memory._allocate_cpu_memory, parts.memory._free_cpu_memory = _untouched, lambda *_, **__: None
        with releases.lmcache_copier(lambda metadata: copier(metadata.kv_shape)):
            yield

    def attach(self, connector: Any) -> None:
        releases.register_no_kv_with_lmcache(connector, torch.empty(0))
        self._engine = engine = connector._lmcache_engine.lmcache_engine
        if not (engine and releases.lmcache_is_healthy(engine)):
            raise SilentEngineFault("LMCache failed to start, and would recompute everything")
        engine.broadcast_fn = engine.broadcast_object_fn = lambda value, *_: value  # MLA's other ranks
        config, backends = engine.config, engine.storage_manager.storage_backends
        sizes = (
            config.max_local_cpu_size * config.local_cpu,
            config.max_local_disk_size * bool(config.local_disk),
        )
        chunk_bytes = self._pages.bytes_by_group[0] // self._block_size * config.chunk_size
        self.capacity = config.chunk_size, int(max(sizes) * 2**30 // chunk_bytes)
        self._memory, self._disk = backends.get("LocalCPUBackend"), backends.get("LocalDiskBackend")
        if self._disk:
            self._disk.write_file, self._disk.read_file = self._write_file, self._read_file
        self._get, engine.storage_manager.batched_get = engine.storage_manager.batched_get, self._get_or_fail

    def _get_or_fail(self, keys: list[Any], *args: Any, **named: Any) -> Any:
        """As where a chunk has gone since its lookup."""
        if not self._bus.fails():
            return self._get(keys, *args, **named)
        kept = keys[: len(keys) // 2]
        return [*(self._get(kept, *args, **named) if kept else ()), *[None] * (len(keys) - len(kept))]

    def _store(self, chunks: list[Any], starts: list[int], ends: list[int], **told: Any) -> None:
        for held, places in self._copied(STORE, chunks, starts, ends, told):
            held[:] = self._pages.slots[places]

    def _load(self, chunks: list[Any], starts: list[int], ends: list[int], **told: Any) -> None:
        for held, places in self._copied(LOAD, chunks, starts, ends, told):
            self._pages.slots[places] = held

    def _copied(
        self, lane: str, chunks: list[Any], starts: list[int], ends: list[int], told: dict[str, Any]
    ) -> Iterator[tuple[Any, Any]]:
        """Each chunk's own memory, with its blocks and slots. The step waits for these copies."""
        self._bus.wait([self._bus.send(lane, sum(chunk.get_size() for chunk in chunks))])
        for chunk, start, end in zip(chunks, starts, ends, strict=True) if self._pages.are_followed else ():
            held = chunk.raw_data.view(-1).view(torch.uint8)[: (end - start) * _BYTES_OF_A_SLOT].numpy()
            yield held.view(np.uint32), np.divmod(told["slot_mapping"][start:end].numpy(), self._block_size)

    def _write_file(self, buffer: Any, path: str) -> None:
        Path(path).write_bytes(memoryview(buffer).cast("B")[:_WRITTEN_BYTES])

    def _read_file(self, key: Any, buffer: Any, path: str) -> None:
        content = Path(path).read_bytes()
        memoryview(buffer).cast("B")[: len(content)] = content
        self._disk_reads.append(len(buffer))

    def finish_step(self) -> None:
        """Its threads keep real time, so a run would not repeat unless they are waited for."""
        while self._disk and self._disk.disk_worker.put_tasks:
            time.sleep(_POLL_S)
        if size := sum(self._disk_reads):
            self._disk_reads.clear()
            self._bus.wait([self._bus.send(DISK, size)])
            self._pages.watcher.read_from_disk(size * self._block_size // self._pages.bytes_by_group[0])

    def locks(self, scheduler_side: Any) -> int:
        chunks = self._memory.hot_cache.values() if self._memory else ()
        return sum(chunk.is_pinned or chunk.get_ref_count() > 1 for chunk in chunks)
