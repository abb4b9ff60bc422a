"""Runs vLLM's filesystem tier behind the CPU tier, with its files in memory and its I/O on the `Bus`.

The release decides what to store, look up and load. Its threads are not started, and their work is done at
fixed points, so that a run is reproducible.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest import mock

from ..bus import DISK, DISK_WRITE, Copy
from ..observer import WorkerObserver

_TIERING = "vllm.v1.kv_offload.tiering"
Task = Callable[[], None]
_working: list["FilesystemTier"] = []
"""The tier on whose behalf the release's code is running, since all simulated engines share its modules."""


class FilesystemTier:
    """One engine's access to the files of the tier. `stored` is the shadow KV of the engine's CPU tier."""

    def __init__(
        self,
        observer: WorkerObserver,
        stored: dict[tuple[int, int], Any],
        blocks_per_chunk: int,
        chunk_tokens: int,
        chunk_bytes: int,
    ) -> None:
        """Patch vLLM, so that the scheduler side that it creates next belongs to this engine."""
        self._observer, self._bus, self._files = observer, observer.bus, observer.tier_files
        self._stored, self._offsets = stored, range(blocks_per_chunk)
        self._chunk_tokens, self._chunk_bytes = chunk_tokens, chunk_bytes
        self.pools: list[Any] = []
        self.last_copy: Copy | None = None
        pool, lookups = _patched_classes()
        module = vars(import_module(f"{_TIERING}.fs.manager"))
        module["DualQueueThreadPool"] = functools.partial(pool, self)
        module["FsAsyncLookupManager"] = functools.partial(lookups, self)

    def run(self, work: Task) -> None:
        _working.append(self)
        try:
            work()
        finally:
            _working.pop()

    def start_loads(self) -> None:
        """Start the queued loads. They take a lock that the scheduler holds while it queues them."""
        for pool in self.pools:
            pool.start_loads()

    def exists(self, path: str) -> bool:
        file = self._files.get(hash(path))
        return file is not None and file[0] <= self._bus.now

    def store(self, paths: Sequence[str], chunks: Sequence[int]) -> int:
        """Write the chunks that have no file yet, and return how many those are."""
        new = {
            key: chunk for key, chunk in zip(map(hash, paths), chunks, strict=True) if key not in self._files
        }

        def write(ready_s: float) -> None:
            for key, chunk in new.items():
                blocks = (
                    [self._stored.get((chunk, offset)) for offset in self._offsets] if self._stored else ()
                )
                self._files[key] = ready_s, tuple(blocks)

        # The files are entered now, since other engines must find them while this one is idle. They are
        # written again at the end, to show if the release has reused the chunks in the meantime.
        self.last_copy = self._bus.send(
            DISK_WRITE, len(new) * self._chunk_bytes, lambda: write(self._bus.now)
        )
        write(self.last_copy.end_s)
        return len(new)

    def load(self, paths: Sequence[str], chunks: Sequence[int]) -> None:
        if self._bus.should_fail_fetch():
            self._files.pop(hash(paths[0]), None)
        if not all(map(self.exists, paths)):
            raise FileNotFoundError("a file of the filesystem tier has been deleted")
        positions = [(chunk, offset) for chunk in chunks for offset in self._offsets]
        contents = [block for path in paths for block in self._files[hash(path)][1]]
        for position in positions:
            self._stored.pop(position, None)
        self._observer.on_disk_read(len(paths) * self._chunk_tokens)
        self.last_copy = self._bus.send(
            DISK,
            len(paths) * self._chunk_bytes,
            lambda: self._stored.update(zip(positions, contents, strict=False)),
        )

    def is_finished(self, copy: Copy | None) -> bool:
        return copy is None or self._bus.is_finished(copy)

    def wait(self, copies: Iterable[Copy | None]) -> None:
        self._bus.wait(filter(None, copies))


def _region_without_memory(*_: Any, **__: Any) -> Any:
    """Return a CPU tier whose chunks take one byte, so that an offset in it is the number of a chunk."""
    return SimpleNamespace(create_kv_memoryview=lambda: memoryview(bytearray(1)), cleanup=lambda: None)


@functools.cache
def _patched_classes() -> tuple[type, type]:
    """Replace the tier's memory and file operations, and return its two classes without their threads."""
    vars(import_module(f"{_TIERING}.spec"))["SharedOffloadRegion"] = _region_without_memory
    module = import_module(f"{_TIERING}.fs.manager")
    if not hasattr(module, "batch_store_block"):
        raise NotImplementedError("kvconform runs the filesystem tier from vLLM 0.27.0 on")
    vars(module).update(
        batch_store_block=lambda paths, _, offsets, *__: _working[-1].store(paths, offsets),
        batch_load_block=lambda paths, _, offsets, *__: _working[-1].load(paths, offsets),
    )
    vars(inspect.getmodule(module.FsAsyncLookupManager)).update(
        _HAS_BATCH_LOOKUP_C=True, batch_lookup_C=lambda paths: list(map(_working[-1].exists, paths))
    )
    return (
        type("Pool", (_PoolOnTheBus, module.DualQueueThreadPool), {}),
        type("Lookups", (_LookupsInTheStep, module.FsAsyncLookupManager), {}),
    )


class _WithoutThreads:
    """The base of a class that is mixed into one of vLLM's, whose threads then never start."""

    def __init__(self, tier: FilesystemTier, /, *args: Any, **kwargs: Any) -> None:
        self.simulated_tier = tier
        self.real: Any = super()
        with mock.patch.object(threading, "Thread"):
            super().__init__(*args, **kwargs)


class _LookupsInTheStep(_WithoutThreads):
    """Answers a step's lookups at its end, so that the scheduler finds the results in its next step."""

    _lookup_queue: Any

    def flush(self) -> None:
        self.real.flush()
        if not self._lookup_queue.empty():
            self._lookup_queue.put(None)  # This ends the thread's loop.
            self.simulated_tier.run(self.real._worker)


class _PoolOnTheBus(_WithoutThreads):
    """Runs each job's task at once, and reports the job only when its copy has ended."""

    def __init__(self, tier: FilesystemTier, /, *args: Any, **kwargs: Any) -> None:
        super().__init__(tier, *args, **kwargs)
        self._loads: list[tuple[int, list[Task]]] = []
        self._copying: list[tuple[Copy | None, Any]] = []
        tier.pools.append(self)

    def enqueue_load(self, job: int, _: int, tasks: Iterable[Task]) -> None:
        self._loads.append((job, list(tasks)))

    def enqueue_store(self, job: int, _: int, tasks: Iterable[Task]) -> None:
        self._run(job, list(tasks))

    def start_loads(self) -> None:
        while self._loads:
            self._run(*self._loads.pop(0))

    def _run(self, job: int, tasks: list[Task]) -> None:
        def work_and_end_the_loop() -> None:
            self._stop = True
            for task in tasks:
                task()

        tier = self.simulated_tier
        tier.last_copy = None
        self.real.enqueue_load(job, 1, [work_and_end_the_loop])
        tier.run(lambda: self.real._worker(True))
        self._stop = False
        self._copying += [(tier.last_copy, report) for report in self.real.get_finished()]

    def get_finished(self) -> list[Any]:
        is_finished = self.simulated_tier.is_finished
        finished = [report for copy, report in self._copying if is_finished(copy)]
        self._copying = [job for job in self._copying if not is_finished(job[0])]
        return finished

    def wait_idle(self) -> None:
        self.start_loads()
        self.simulated_tier.wait(copy for copy, _ in self._copying)
