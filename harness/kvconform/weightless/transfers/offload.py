"""Runs vLLM's OffloadingConnector on the shadow KV."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from .. import releases
from ..bus import FETCH, STORE, Copy
from .connector_worker import ConnectorWorker, EngineBlocks
from .filesystem import FilesystemTier


class OffloadingWorker(ConnectorWorker):
    """Replaces the copy worker that OffloadingConnector's spec would create."""

    def __init__(self, connector: Any, engine_blocks: EngineBlocks, block_size: int) -> None:
        self._engine_blocks, self._bus = engine_blocks, engine_blocks.observer.bus
        connector_worker = connector.connector_worker
        self._blocks_per_chunk, chunks = releases.offload_geometry(connector_worker.spec)
        self.capacity = block_size * self._blocks_per_chunk, chunks
        self.stores_output = not releases.optional(connector_worker.spec, "offload_prompt_only")
        self._may_fail = releases.supports_failed_fetches(connector_worker)
        self._stored: dict[tuple[int, int], Any] = {}
        self._jobs: dict[int, tuple[Copy, bool]] = {}
        """Each pending job's copy, and whether the job succeeds."""
        self._result: Callable[[int, bool], Any] = releases.register_copier(connector_worker, self)
        self._filesystem = None
        if type(connector_worker.spec).__name__ == "TieringOffloadingSpec":
            chunk_bytes = self._blocks_per_chunk * max(engine_blocks.bytes_by_group)
            self._filesystem = FilesystemTier(
                engine_blocks.observer, self._stored, self._blocks_per_chunk, self.capacity[0], chunk_bytes
            )

    def finish_step(self) -> None:
        if self._filesystem:
            self._filesystem.start_loads()

    def submit_store(self, job: int, device: Any, cpu: Any) -> bool:
        def move_data() -> None:
            self._stored.update(
                zip(self._cpu_positions(device, cpu), self._engine_blocks.read(device.block_ids), strict=True)
            )

        copy = self._bus.send(
            STORE, self._copy_bytes(device), move_data if self._engine_blocks.has_shadow_kv else None
        )
        self._jobs[job] = copy, True
        return True

    def submit_load(self, job: int, cpu: Any, device: Any, expedited: bool = False) -> bool:
        def move_data() -> None:
            self._engine_blocks.write(
                device.block_ids, list(map(self._stored.get, self._cpu_positions(device, cpu)))
            )

        # A fetch that the step waits for is never failed, because vLLM would exit.
        succeeds = expedited or not (self._may_fail and self._bus.should_fail_fetch())
        self._engine_blocks.invalidate(device.block_ids)
        moves_data = succeeds and self._engine_blocks.has_shadow_kv
        copy = self._bus.send(FETCH, self._copy_bytes(device), move_data if moves_data else None)
        self._jobs[job] = copy, succeeds
        return True

    def transfer_async(self, job: int, specs: tuple[Any, Any]) -> bool:
        """Start a store or a fetch. Through vLLM 0.24, this one method is called for both."""
        if specs[0].medium() == "CPU":
            return self.submit_load(job, *specs)
        return self.submit_store(job, *specs)

    def get_finished(self) -> list[Any]:
        finished = [job for job, (copy, _) in self._jobs.items() if self._bus.is_finished(copy)]
        return [self._result(job, self._jobs.pop(job)[1]) for job in finished]

    def wait(self, jobs: Iterable[int]) -> None:
        self._bus.wait(self._jobs[job][0] for job in jobs if job in self._jobs)

    make_compute_wait = wait

    def is_ready(self) -> bool:
        return True

    def shutdown(self) -> None:
        """Do nothing, because this worker holds no system resources."""

    def _copy_bytes(self, device: Any) -> int:
        counts = releases.optional(device, "group_sizes") or [len(device.block_ids)]
        return sum(
            count * size for count, size in zip(counts, self._engine_blocks.bytes_by_group, strict=False)
        )

    def _cpu_positions(self, device: Any, cpu: Any) -> Iterator[tuple[int, int]]:
        """Yield each GPU block's chunk in the CPU tier and its offset there.

        Each KV cache group starts a new chunk.
        """
        size = self._blocks_per_chunk
        chunks = cpu.block_ids.tolist()
        first_chunk = 0
        counts = releases.optional(device, "group_sizes") or [len(device.block_ids)]
        starts = releases.optional(device, "block_indices") or [-count for count in counts]
        for count, start in zip(counts, starts, strict=True):
            offsets = range(start % size, start % size + count)
            yield from ((chunks[first_chunk + offset // size], offset % size) for offset in offsets)
            first_chunk += -(-offsets.stop // size) if count else 0

    def count_locks(self, scheduler_side: Any) -> int:
        return sum(
            entry.ref_cnt != 0 for entry in _find_entries(scheduler_side.connector_scheduler.manager, 4)
        )


def _find_entries(owner: Any, depth: int) -> list[Any]:
    """Return the entries of an offloading manager's index, wherever its eviction policy keeps them.

    The search goes through the attributes of `owner`, at most `depth` levels deep.
    """
    if isinstance(owner, Mapping):
        return [entry for entry in owner.values() if releases.optional(entry, "ref_cnt") is not None]
    is_offload_object = type(owner).__module__.startswith("vllm.v1.kv_offload")
    parts = getattr(owner, "__dict__", {}).values() if depth and is_offload_object else ()
    found = (entry for part in parts for entry in _find_entries(part, depth - 1))
    return list({id(entry): entry for entry in found}.values())
