"""A memory copy in place of CUDA's. The connector, its manager and its eviction are vLLM's own."""

import ctypes
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from .releases import by_slot, optional


class Copier:
    """For one group of KV. Copies end as they start."""

    def __init__(self, tensors: dict[str, Any], result: Callable[[int, bool], Any]) -> None:
        self._layers, self._result = list(map(by_slot, tensors.values())), result
        self._held: dict[Hashable, Any] = {}
        self._done: list[Any] = []

    def submit_store(self, job: int, device: Any, cpu: Any) -> bool:
        if optional(device, "ptrs") is not None:
            for page, address, size in _pages(device, cpu):
                self._held[page] = ctypes.string_at(address, size)
        else:
            for block, chunk in _blocks(device, cpu):
                self._held[chunk] = [layer[block].clone() for layer in self._layers]
        return self._finish(job)

    def submit_load(self, job: int, cpu: Any, device: Any, expedited: bool = False) -> bool:
        if optional(device, "ptrs") is not None:
            for page, address, size in _pages(device, cpu):
                ctypes.memmove(address, self._held[page], size)
        else:
            for block, chunk in _blocks(device, cpu):
                for layer, values in zip(self._layers, self._held[chunk], strict=True):
                    layer[block] = values
        return self._finish(job)

    def transfer_async(self, job: int, specs: tuple[Any, Any]) -> bool:
        """Through 0.24, one call does both."""
        return (self.submit_load if specs[0].medium() == "CPU" else self.submit_store)(job, *specs)

    def _finish(self, job: int) -> bool:
        self._done.append(self._result(job, True))
        return True

    def get_finished(self) -> list[Any]:
        done, self._done = self._done, []
        return done

    def is_ready(self) -> bool:
        return True

    def _nothing(self, *args: Any) -> None:
        """What the connector asks of copies that take time."""

    wait = make_compute_wait = shutdown = start_deferred_setup = _nothing


def _blocks(device: Any, cpu: Any) -> Iterator[tuple[int, int]]:
    return zip(device.block_ids.tolist(), cpu.block_ids.tolist(), strict=True)


def _pages(device: Any, cpu: Any) -> Iterator[tuple[tuple[int, int], int, int]]:
    """Layer by layer."""
    chunks = cpu.block_ids.tolist()
    for index, (address, size) in enumerate(zip(device.ptrs.tolist(), device.sizes.tolist(), strict=True)):
        layer, block = divmod(index, len(chunks))
        yield (layer, chunks[block]), address, size
