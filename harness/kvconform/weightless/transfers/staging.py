"""Small real tensors, through which the shadow KV reaches a tier that copies for itself.

They hold only the blocks of one copy, so their size does not grow with the cache.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from .. import releases
from ..shadow import NOTHING
from .connector_worker import EngineBlocks

# A slot is held once under each mask, so KV that comes back torn or swapped is no longer a slot's.
_MASKS = np.array([0, 0x1F123BB5, 0x2C1B3C6D, 0x297A2D39], dtype=np.uint32)
BYTES_PER_TOKEN = _MASKS.nbytes


class StagingTensors:
    """One tensor for each group of layers."""

    def __init__(self, vllm_config: Any, block_sizes: list[int], pages: EngineBlocks | None) -> None:
        """Without `pages`, it is that of a further rank, whose KV nothing follows."""
        self._pages, longest = pages, vllm_config.model_config.max_model_len
        self.tensors = [
            releases.kv_tensor(
                vllm_config.cache_config, 2 + longest // size * bool(pages), size, BYTES_PER_TOKEN
            )
            for size in block_sizes
        ]

    def numbered(self, table: list[int]) -> list[int]:
        """The places of these blocks in their tensor. Block 0 stands for none, here too."""
        places = {block: place for place, block in enumerate(dict.fromkeys([0, *table]))}
        return [places[block] if self._pages else min(block, 1) for block in table]

    @contextmanager
    def holding(self, tables: dict[int, list[int]], keeps_changes: bool) -> Iterator[None]:
        """Around a copy from or to these blocks, by group."""
        if not (self._pages and self._pages.are_followed):
            yield
            return
        slots, staged = self._pages.slots, []
        for group, table in tables.items():
            blocks = np.array(list(dict.fromkeys([0, *table])))
            view = releases.by_slot(self.tensors[group])[: len(blocks)]
            rows = slots[blocks][:, np.arange(view.shape[1]) % slots.shape[1]]
            view[:] = before = (rows[..., None] ^ _MASKS).reshape(view.shape)
            staged.append((blocks, view, before))
        yield
        for blocks, view, before in staged if keeps_changes else ():
            changed = (view != before).reshape(len(blocks), -1).any(axis=1)
            copies = view[changed].reshape(-1, view.shape[1], len(_MASKS))[:, : slots.shape[1]] ^ _MASKS
            is_whole = (copies == copies[..., :1]).all(axis=-1)
            slots[blocks[changed], : copies.shape[1]] = np.where(is_whole, copies[..., 0], NOTHING)
