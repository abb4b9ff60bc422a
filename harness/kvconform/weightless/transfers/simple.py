"""vLLM's SimpleCPUOffloadConnector."""

import sys
from types import SimpleNamespace
from typing import Any

from ..bus import DISK, LOAD, STORE
from ..hooks import require
from .connector_worker import ConnectorWorker, EngineBlocks

# All that its worker asks of CUDA beside the copies.
_NO_STREAMS = SimpleNamespace(
    Event=lambda: SimpleNamespace(record=lambda stream: None),
    cuda=SimpleNamespace(current_stream=lambda: None),
)


class SimpleOffloadWorker(ConnectorWorker):
    """It takes the place of the worker's copy backend."""

    def __init__(self, connector: Any, pages: EngineBlocks, block_size: int) -> None:
        self._pages, self._bus = pages, pages.watcher.bus
        self._held: dict[int, Any] = {}
        if side := connector.worker_handler:  # without prefix caching there is none
            require(side, "_backend")
            side._backend, vars(sys.modules[type(side).__module__])["torch"] = self, _NO_STREAMS
            self._is_on_disk = bool(vars(side).get("disk_mode"))
            size = side.disk_capacity_bytes if self._is_on_disk else side.cpu_capacity_bytes
            blocks = vars(side).get("_num_cpu_blocks_override") or size // max(pages.bytes_by_group)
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
        def store() -> None:
            self._held.update(zip(targets, self._pages.read(sources), strict=False))

        def load() -> None:
            self._pages.write(targets, list(map(self._held.get, sources)))

        self._pages.spoil(() if is_store else targets)
        lane = DISK if self._is_on_disk else STORE if is_store else LOAD
        copy = self._bus.send(
            lane, len(sources) * max(self._pages.bytes_by_group), store if is_store else load
        )
        event = SimpleNamespace(
            query=lambda: self._bus.is_over(copy), synchronize=lambda: self._bus.wait([copy])
        )
        events_list.append((event_idx, event))

    def shutdown(self) -> None:
        """It holds nothing of the machine's."""

    def locks(self, scheduler_side: Any) -> int:
        manager = scheduler_side.scheduler_manager
        blocks = manager.cpu_block_pool.blocks if manager else ()
        return sum(block.ref_cnt > 0 and not block.is_null for block in blocks)
