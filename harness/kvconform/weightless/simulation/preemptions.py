"""Watches vLLM's preemptions for those that return no block to the pool."""

from collections.abc import Callable
from typing import Any


def watch_preemptions(scheduler: Any, on_futile: Callable[[str], None]) -> bool:
    """Call `on_futile` with the id of each request whose preemption frees nothing, though it could have.

    A request whose blocks are all shared with another, or pinned for a copy, has nothing to free. Return
    whether this release's preemptions can be watched.
    """
    preempt = getattr(scheduler, "_preempt_request", None)
    if not preempt:
        return False
    manager = scheduler.kv_cache_manager

    def preempt_and_count(request: Any, *args: Any, **kwargs: Any) -> Any:
        tables = manager.get_blocks(request.request_id).blocks
        has_own_blocks = any(block.ref_cnt == 1 and not block.is_null for table in tables for block in table)
        free_before = manager.block_pool.get_num_free_blocks()
        result = preempt(request, *args, **kwargs)
        if has_own_blocks and manager.block_pool.get_num_free_blocks() <= free_before:
            on_futile(request.request_id)
        return result

    scheduler._preempt_request = preempt_and_count
    return True
