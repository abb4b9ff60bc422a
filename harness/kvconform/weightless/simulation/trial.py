"""The engine's part in a run that is compared with another: a smaller cache, and a digest of its state."""

import hashlib

from .cores import SimulatedCore
from .plan import TrafficPlan

# A trial's cache holds a quarter of its tokens, but at least one and a half times its longest request.
_SHARE_OF_ALL_TOKENS, _TIMES_THE_LONGEST = 0.25, 1.5
_MAMBA_BLOCKS = 4


def shrink_cache(core: SimulatedCore, plan: TrafficPlan) -> None:
    """Take blocks out of a core's cache, so that even a few requests evict, wait and preempt."""
    manager = core.engine.scheduler.kv_cache_manager
    lengths = [prompt + output for prompt, output in zip(plan.prompts, plan.outputs, strict=True)]
    tokens = int(max(_SHARE_OF_ALL_TOKENS * sum(lengths), _TIMES_THE_LONGEST * max(lengths)))
    kept = sum(
        _MAMBA_BLOCKS + group.spare_blocks + (0 if group.kind == "mamba" else tokens // blocks.block_size)
        for group, blocks in zip(
            core.ledger.worker.groups, manager.coordinator.single_type_managers, strict=True
        )
    )
    manager.block_pool.get_new_blocks(max(manager.block_pool.get_num_free_blocks() - kept, 0))


def cache_digest(core: SimulatedCore) -> str:
    """Return a hash of the prefixes in a core's free blocks, in the order in which they would be evicted."""
    blocks = core.engine.scheduler.kv_cache_manager.block_pool.free_block_queue.get_all_free_blocks()
    return hashlib.sha256(repr([block.block_hash for block in blocks]).encode()).hexdigest()
