"""Small real tensors that carry the shadow KV to and from a KV connector that copies real bytes.

They hold only the blocks of one copy, so their size does not grow with the cache.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from .. import releases
from ..shadow import NOTHING
from .connector_worker import EngineBlocks

# Each slot is stored once per mask, so that torn or swapped bytes no longer decode to a valid slot.
_MASKS = np.array([0, 0x1F123BB5, 0x2C1B3C6D, 0x297A2D39], dtype=np.uint32)
BYTES_PER_TOKEN = _MASKS.nbytes


class StagingTensors:
    """The staging tensors of one rank, with one tensor for each KV cache group.

    `engine_blocks` is None for every rank but the first, since only the first has a shadow KV.
    """

    def __init__(self, vllm_config: Any, block_sizes: list[int], engine_blocks: EngineBlocks | None) -> None:
        self._engine_blocks = engine_blocks
        max_tokens = vllm_config.model_config.max_model_len if engine_blocks else 0
        self.tensors = [
            releases.kv_tensor(vllm_config.cache_config, 2 + max_tokens // size, size, BYTES_PER_TOKEN)
            for size in block_sizes
        ]

    def staged_block_ids(self, table: list[int]) -> list[int]:
        """Return the position of each block of `table` in the staging tensor. The null block 0 stays 0."""
        positions = {block: position for position, block in enumerate(dict.fromkeys([0, *table]))}
        return [positions[block] if self._engine_blocks else min(block, 1) for block in table]

    @contextmanager
    def stage(self, tables: dict[int, list[int]], keeps_changes: bool) -> Iterator[None]:
        """Put the shadow KV of the blocks in `tables` into the staging tensors for the length of one copy.

        `tables` has a block table for each group. With `keeps_changes`, blocks that the copy changed are
        written back to the shadow KV.
        """
        if not (self._engine_blocks and self._engine_blocks.has_shadow_kv):
            yield
            return
        slots = self._engine_blocks.slots
        staged = []
        for group, table in tables.items():
            blocks = np.array(list(dict.fromkeys([0, *table])))
            view = releases.view_by_slot(self.tensors[group])[: len(blocks)]
            block_slots = slots[blocks][:, np.arange(view.shape[1]) % slots.shape[1]]
            view[:] = before = (block_slots[..., None] ^ _MASKS).reshape(view.shape)
            staged.append((blocks, view, before))
        yield
        if not keeps_changes:
            return
        for blocks, view, before in staged:
            changed = (view != before).reshape(len(blocks), -1).any(axis=1)
            copies = view[changed].reshape(-1, view.shape[1], len(_MASKS))[:, : slots.shape[1]] ^ _MASKS
            is_whole = (copies == copies[..., :1]).all(axis=-1)
            slots[blocks[changed], : copies.shape[1]] = np.where(is_whole, copies[..., 0], NOTHING)
