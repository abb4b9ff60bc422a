"""Runs vLLM's SimpleCPUOffloadConnector on the shadow KV."""

import sys
from types import SimpleNamespace
from typing import Any

from ..bus import DISK, FETCH, STORE
from ..hooks import require
from .connector_worker import ConnectorWorker, EngineBlocks

# This replaces `torch` in the connector's worker, which needs nothing else from CUDA but the copies.
_NO_STREAMS = SimpleNamespace(
    Event=lambda: SimpleNamespace(record=lambda stream: None),
    cuda=SimpleNamespace(current_stream=lambda: None),
)


class SimpleOffloadWorker(ConnectorWorker):
    """Replaces the copy backend of SimpleCPUOffloadConnector's worker."""

    def __init__(self, connector: Any, engine_blocks: EngineBlocks, block_size: int) -> None:
        self._engine_blocks, self._bus = engine_blocks, engine_blocks.observer.bus
        self._stored: dict[int, Any] = {}
        if handler := connector.worker_handler:  # There is no handler without prefix caching.
            require(handler, "_backend")
            handler._backend = self
            vars(sys.modules[type(handler).__module__])["torch"] = _NO_STREAMS
            self._is_on_disk = bool(vars(handler).get("disk_mode"))
            size = handler.disk_capacity_bytes if self._is_on_disk else handler.cpu_capacity_bytes
            blocks = vars(handler).get("_num_cpu_blocks_override") or size // max(
                engine_blocks.bytes_by_group
            )
            self.capacity = block_size, blocks

    def launch_copy(
        self,
        sources: list[int],
        targets: list[int],
        is_store: bool,
        event_idx: int,
        events_list: list[Any],
        **_: Any,
    ) -> None:
        """Start a store or a fetch on the bus, and append an event for its end to `events_list`."""

        def store() -> None:
            self._stored.update(zip(targets, self._engine_blocks.read(sources), strict=False))

        def fetch() -> None:
            self._engine_blocks.write(targets, list(map(self._stored.get, sources)))

        if not is_store:
            self._engine_blocks.invalidate(targets)
        cpu_lane = STORE if is_store else FETCH
        lane = DISK if self._is_on_disk else cpu_lane
        size = len(sources) * max(self._engine_blocks.bytes_by_group)
        copy = self._bus.send(lane, size, store if is_store else fetch)
        event = SimpleNamespace(
            query=lambda: self._bus.is_finished(copy), synchronize=lambda: self._bus.wait([copy])
        )
        events_list.append((event_idx, event))

    def shutdown(self) -> None:
        """Do nothing, because this backend holds no system resources."""

    def count_locks(self, scheduler_side: Any) -> int:
        manager = scheduler_side.scheduler_manager
        blocks = manager.cpu_block_pool.blocks if manager else ()
        return sum(block.ref_cnt > 0 and not block.is_null for block in blocks)
