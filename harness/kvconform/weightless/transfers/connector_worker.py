"""The base class for replacing a KV connector's GPU copies, and its access to the engine's blocks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..observer import WorkerObserver
from ..shadow import NOTHING


@dataclass(frozen=True)
class EngineBlocks:
    """The engine's KV blocks as a KV connector sees them. Copies move shadow KV, if that is tracked."""

    slots: Any
    observer: WorkerObserver
    bytes_by_group: list[int]
    """The size of one block of each KV cache group, on one GPU."""

    @property
    def has_shadow_kv(self) -> bool:
        return self.slots is not None and self.observer.follows_kv

    def read(self, blocks: Sequence[int]) -> list[Any]:
        return list(self.slots[list(blocks)]) if self.has_shadow_kv else []

    def write(self, blocks: Sequence[int], contents: Sequence[Any]) -> None:
        """Set the shadow KV of `blocks`. A content of None marks a block as holding no valid KV."""
        if not self.has_shadow_kv:
            return
        for block, content in zip(blocks, contents, strict=False):
            self.slots[block] = NOTHING if content is None else content

    def invalidate(self, blocks: Sequence[int]) -> None:
        """Mark `blocks` as holding no valid KV, because a copy into them is in flight."""
        self.write(blocks, [None] * len(blocks))


class ConnectorWorker:
    """The base class of the objects that replace the GPU copies on a KV connector's worker side."""

    capacity: tuple[int, int] | None = None
    """The tokens per chunk and the number of chunks of the connector's cache tier, if it has one."""
    stores_output = True
    """Whether the connector may store KV while requests only decode."""

    def count_locks(self, scheduler_side: Any) -> int:
        """Return how many entries cannot be evicted. `scheduler_side` is the scheduler's connector."""
        return 0

    def finish_step(self) -> None:
        """Do any work that must follow the connector's last call in a step."""


def create_worker_connector(vllm_config: Any, kv_cache_config: Any) -> Any:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole

    return KVConnectorFactory.create_connector(vllm_config, KVConnectorRole.WORKER, kv_cache_config)
