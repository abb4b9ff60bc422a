"""What stands in for the copies of one connector's worker half."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..observer import WorkerObserver
from ..shadow import NOTHING


@dataclass(frozen=True)
class EngineBlocks:
    """The engine's blocks. A tier copies their shadow KV, where that is followed."""

    slots: Any
    watcher: WorkerObserver
    bytes_by_group: list[int]
    """Of a block, on one GPU."""

    @property
    def are_followed(self) -> bool:
        return self.slots is not None and self.watcher.follows_kv

    def read(self, blocks: Sequence[int]) -> list[Any]:
        return list(self.slots[list(blocks)]) if self.are_followed else []

    def write(self, blocks: Sequence[int], rows: Sequence[Any]) -> None:
        """A row of None is what nothing has stored."""
        for block, row in zip(blocks, rows, strict=False) if self.are_followed else ():
            self.slots[block] = NOTHING if row is None else row

    def spoil(self, blocks: Sequence[int]) -> None:
        """While a copy into them is under way."""
        self.write(blocks, [None] * len(blocks))


class ConnectorWorker:
    capacity: tuple[int, int] | None = None
    """The tokens of a chunk, and the chunks."""

    def locks(self, scheduler_side: Any) -> int:
        """The entries that cannot be evicted. `scheduler_side` is the same connector's other half."""
        return 0

    def finish_step(self) -> None:
        """After the connector's last call of a step."""


def worker_half(vllm_config: Any, kv_cache_config: Any) -> Any:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole

    return KVConnectorFactory.create_connector(vllm_config, KVConnectorRole.WORKER, kv_cache_config)
