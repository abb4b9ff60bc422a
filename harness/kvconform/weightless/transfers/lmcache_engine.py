"""Runs in-process LMCache (LMCacheConnectorV1) on the shadow KV.

LMCache's index and eviction are on the connector's worker side, so that side is kept.
"""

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
from ..bus import DISK, FETCH, STORE
from ..failures import SilentEngineFault
from .connector_worker import ConnectorWorker, EngineBlocks

_NO_RESERVE = 0x4000
_BYTES_PER_SLOT = 4
# Only this much of a chunk is written to disk, because only its start is ever used.
_WRITTEN_BYTES = 2**14
_POLL_S = 0.0002


def _reserve_memory(size: int, *_: Any, **__: Any) -> Any:
    """Return a tensor of `size` bytes that reserves address space, but takes memory only where written."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE
    space = mmap.mmap(-1, max(size, 1), flags)
    space.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(space, dtype=torch.uint8)[:size]


class LmcacheEngineWorker(ConnectorWorker):
    """Replaces the GPU copies, the memory allocation and the disk I/O of in-process LMCache."""

    def __init__(self, engine_blocks: EngineBlocks, block_size: int) -> None:
        self._engine_blocks, self._bus = engine_blocks, engine_blocks.observer.bus
        self._block_size = block_size
        self._disk: Any = None
        self._disk_reads: list[int] = []

    @contextmanager
    def patch_for_shadow_kv(self) -> Iterator[None]:
        """Patch LMCache to copy shadow KV and allocate no real memory, while the connector is created."""
        # Otherwise lookups would wait for ranks that do not exist.
        os.environ["LMCACHE_LOOKUP_SERVER_WORKER_IDS"] = "0"
        parts = releases.lmcache_parts()
        copier = type(
            "Copier", (parts.mock_copier,), {"batched_from_gpu": self._store, "batched_to_gpu": self._fetch}
        )
        parts.engines._instances.clear()  # Simulated cores share one process.
        parts.memory._allocate_cpu_memory = _reserve_memory
        parts.memory._free_cpu_memory = lambda *_, **__: None
        with releases.replace_lmcache_copier(lambda metadata: copier(metadata.kv_shape)):
            yield

    def attach(self, connector: Any) -> None:
        """Check that the new connector's LMCache engine started, read its capacity, and patch its storage."""
        releases.register_no_kv_with_lmcache(connector, torch.empty(0))
        self._engine = engine = connector._lmcache_engine.lmcache_engine
        if not (engine and releases.lmcache_is_healthy(engine)):
            raise SilentEngineFault("LMCache failed to start, so vLLM would silently recompute everything")
        # With MLA, LMCache would broadcast to other ranks, which do not exist here.
        engine.broadcast_fn = engine.broadcast_object_fn = lambda value, *_: value
        config, backends = engine.config, engine.storage_manager.storage_backends
        tier_gib = (
            config.max_local_cpu_size if config.local_cpu else 0,
            config.max_local_disk_size if config.local_disk else 0,
        )
        chunk_bytes = self._engine_blocks.bytes_by_group[0] // self._block_size * config.chunk_size
        self.capacity = config.chunk_size, int(max(tier_gib) * 2**30 // chunk_bytes)
        self.stores_output = bool(config.save_decode_cache)
        self._memory, self._disk = backends.get("LocalCPUBackend"), backends.get("LocalDiskBackend")
        if self._disk:
            self._disk.write_file, self._disk.read_file = self._write_file, self._read_file
        self._original_get = engine.storage_manager.batched_get
        engine.storage_manager.batched_get = self._get_or_fail

    def _get_or_fail(self, keys: list[Any], *args: Any, **kwargs: Any) -> Any:
        """Fetch chunks. An injected failure loses the second half, as if it was evicted since the lookup."""
        if not self._bus.should_fail_fetch():
            return self._original_get(keys, *args, **kwargs)
        kept = keys[: len(keys) // 2]
        found = self._original_get(kept, *args, **kwargs) if kept else ()
        missing = [None] * (len(keys) - len(kept))
        return [*found, *missing]

    def _store(self, chunks: list[Any], starts: list[int], ends: list[int], **kwargs: Any) -> None:
        for memory, slots in self._copy_chunks(STORE, chunks, starts, ends, kwargs):
            memory[:] = self._engine_blocks.slots[slots]

    def _fetch(self, chunks: list[Any], starts: list[int], ends: list[int], **kwargs: Any) -> None:
        for memory, slots in self._copy_chunks(FETCH, chunks, starts, ends, kwargs):
            self._engine_blocks.slots[slots] = memory

    def _copy_chunks(
        self, lane: str, chunks: list[Any], starts: list[int], ends: list[int], kwargs: dict[str, Any]
    ) -> Iterator[tuple[Any, Any]]:
        """Make the step wait for a copy of `chunks`, then yield each chunk's memory with its KV slots."""
        self._bus.wait([self._bus.send(lane, sum(chunk.get_size() for chunk in chunks))])
        if not self._engine_blocks.has_shadow_kv:
            return
        for chunk, start, end in zip(chunks, starts, ends, strict=True):
            memory = chunk.raw_data.view(-1).view(torch.uint8)[: (end - start) * _BYTES_PER_SLOT].numpy()
            yield (
                memory.view(np.uint32),
                np.divmod(kwargs["slot_mapping"][start:end].numpy(), self._block_size),
            )

    def _write_file(self, buffer: Any, path: str) -> None:
        Path(path).write_bytes(memoryview(buffer).cast("B")[:_WRITTEN_BYTES])

    def _read_file(self, key: Any, buffer: Any, path: str) -> None:
        content = Path(path).read_bytes()
        memoryview(buffer).cast("B")[: len(content)] = content
        self._disk_reads.append(len(buffer))

    def finish_step(self) -> None:
        """Wait for pending disk writes, and charge this step's disk reads to the virtual clock.

        LMCache's disk threads run in real time, so a run is reproducible only if it waits for them.
        """
        while self._disk and self._disk.disk_worker.put_tasks:
            time.sleep(_POLL_S)
        if size := sum(self._disk_reads):
            self._disk_reads.clear()
            self._bus.wait([self._bus.send(DISK, size)])
            self._engine_blocks.observer.on_disk_read(
                size * self._block_size // self._engine_blocks.bytes_by_group[0]
            )

    def count_locks(self, scheduler_side: Any) -> int:
        chunks = self._memory.hot_cache.values() if self._memory else ()
        return sum(chunk.is_pinned or chunk.get_ref_count() > 1 for chunk in chunks)
