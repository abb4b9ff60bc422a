"""vLLM's OffloadingConnector."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from .. import releases
from ..bus import LOAD, STORE, Copy
from .connector_worker import ConnectorWorker, EngineBlocks


class OffloadingWorker(ConnectorWorker):
    """It takes the place of the copier that the connector's spec would make."""

    def __init__(self, connector: Any, pages: EngineBlocks, block_size: int) -> None:
        self._pages, self._bus, side = pages, pages.watcher.bus, connector.connector_worker
        self._blocks_per_chunk, chunks = releases.offload_geometry(side.spec)
        self.capacity = block_size * self._blocks_per_chunk, chunks
        self._may_fail = releases.takes_failed_loads(side)
        self._held: dict[tuple[int, int], Any] = {}
        self._jobs: dict[int, tuple[Copy, bool]] = {}
        self._result: Callable[[int, bool], Any] = releases.register_copier(side, self)

    def submit_store(self, job: int, device: Any, cpu: Any) -> bool:
        def land() -> None:
            self._held.update(zip(self._places(device, cpu), self._pages.read(device.block_ids), strict=True))

        self._jobs[job] = (
            self._bus.send(STORE, self._size(device), land if self._pages.are_followed else None),
            True,
        )
        return True

    def submit_load(self, job: int, cpu: Any, device: Any, expedited: bool = False) -> bool:
        def land() -> None:
            self._pages.write(device.block_ids, list(map(self._held.get, self._places(device, cpu))))

        # vLLM ends itself over a load that the step waits for.
        succeeds = expedited or not (self._may_fail and self._bus.fails())
        self._pages.spoil(device.block_ids)
        lands = succeeds and self._pages.are_followed
        self._jobs[job] = self._bus.send(LOAD, self._size(device), land if lands else None), succeeds
        return True

    def transfer_async(self, job: int, specs: tuple[Any, Any]) -> bool:
        """Through 0.24, one call does both."""
        return (self.submit_load if specs[0].medium() == "CPU" else self.submit_store)(job, *specs)

    def get_finished(self) -> list[Any]:
        over = [job for job, (copy, _) in self._jobs.items() if self._bus.is_over(copy)]
        return [self._result(job, self._jobs.pop(job)[1]) for job in over]

    def wait(self, jobs: Iterable[int]) -> None:
        self._bus.wait(self._jobs[job][0] for job in jobs if job in self._jobs)

    make_compute_wait = wait

    def is_ready(self) -> bool:
        return True

    def shutdown(self) -> None:
        """It holds nothing of the machine's."""

    def _size(self, device: Any) -> int:
        counts = releases.optional(device, "group_sizes") or [len(device.block_ids)]
        return sum(count * size for count, size in zip(counts, self._pages.bytes_by_group, strict=False))

    def _places(self, device: Any, cpu: Any) -> Iterator[tuple[int, int]]:
        """Each block's chunk, and its place in that. Every group begins a chunk of its own."""
        size, chunks, first = self._blocks_per_chunk, cpu.block_ids.tolist(), 0
        counts = releases.optional(device, "group_sizes") or [len(device.block_ids)]
        starts = releases.optional(device, "block_indices") or [-count for count in counts]
        for count, start in zip(counts, starts, strict=True):
            places = range(start % size, start % size + count)
            yield from ((chunks[first + place // size], place % size) for place in places)
            first += -(-places.stop // size) if count else 0

    def locks(self, scheduler_side: Any) -> int:
        return sum(entry.ref_cnt != 0 for entry in _entries(scheduler_side.connector_scheduler.manager, 3))


def _entries(owner: Any, depth: int) -> list[Any]:
    """Of a manager's index, wherever its policy keeps them."""
    if isinstance(owner, Mapping):
        return [entry for entry in owner.values() if releases.optional(entry, "ref_cnt") is not None]
    is_its_own = type(owner).__module__.startswith("vllm.v1.kv_offload")
    parts = getattr(owner, "__dict__", {}).values() if depth and is_its_own else ()
    found = (entry for part in parts for entry in _entries(part, depth - 1))
    return list({id(entry): entry for entry in found}.values())
