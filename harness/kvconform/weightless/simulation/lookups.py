"""Observes each request's cache lookup, so that kvconform can say why the rest of its prompt missed."""

from array import array
from bisect import bisect_left
from collections.abc import Callable
from typing import Any

import numpy as np

from .ledger import RequestLedger

_KEYS_BETWEEN_MERGES = 2**18


def watch_lookups(scheduler: Any, ledger: RequestLedger) -> None:
    """Have the ledger note what was computed and kept of each request's prefix, just before it gets blocks.

    That is the last moment at which the cache holds nothing of the request itself.
    """
    if not (manager := getattr(scheduler, "kv_cache_manager", None)):
        return
    groups = ledger.worker.groups
    stateful = [number for number, group in enumerate(groups) if group.kind != "full_attention"]
    history = _if_supported(lambda: EvictionHistory(manager, stateful)) if stateful else None
    allocate = manager.allocate_slots

    def observe_and_allocate(request: Any, *args: Any, **kwargs: Any) -> Any:
        if not request.num_computed_tokens and (result := ledger.on_lookup(request.request_id)) and history:
            limit = min(result.computed_here or 0, request.num_tokens - 1)
            result.hit_without_evictions = _if_supported(lambda: history.lookup(request, limit))
        return allocate(request, *args, **kwargs)

    manager.allocate_slots = observe_and_allocate


def _if_supported(call: Callable[[], Any]) -> Any:
    """Return the result of a call that uses vLLM's internals, or None if this release has changed them.

    The explanation then says that it cannot tell two causes apart. The run itself is not affected.
    """
    try:
        return call()
    except (AttributeError, ImportError, TypeError, IndexError):
        return None


class EvictionHistory:
    """Remembers the attention windows and Mamba states that an engine evicted, to look requests up in them.

    Full attention needs no history, because it caches every block that it computes.
    """

    def __init__(self, manager: Any, stateful_groups: list[int]) -> None:
        from vllm.v1.core.kv_cache_utils import make_block_hash_with_group_id

        self._coordinator = manager.coordinator
        self._key_endings = tuple(make_block_hash_with_group_id(b"", group) for group in stateful_groups)
        self._pools = list({id(one.block_pool): one.block_pool for one in self._managers}.values())
        self._evicted = _CompactSet()
        self._is_evicting = False
        for pool in self._pools:
            self._watch(pool)

    @property
    def _managers(self) -> Any:
        return self._coordinator.single_type_managers

    def _watch(self, pool: Any) -> None:
        index = pool.cached_block_hash_to_block
        get_new_blocks, pop = pool.get_new_blocks, index.pop

        # A release also drops hashes for other reasons, as when a longer state replaces a shorter one.
        def get_and_evict(*args: Any, **kwargs: Any) -> Any:
            self._is_evicting = True
            blocks = get_new_blocks(*args, **kwargs)
            self._is_evicting = False
            return blocks

        def pop_and_remember(key: bytes, *args: Any) -> Any:
            if self._is_evicting and key.endswith(self._key_endings):
                self._evicted.add(hash(key))
            return pop(key, *args)

        pool.get_new_blocks, index.pop = get_and_evict, pop_and_remember

    def lookup(self, request: Any, limit: int) -> int:
        """Return the hit of at most `limit` tokens that vLLM's lookup finds if nothing was ever evicted."""
        indexes = [pool.cached_block_hash_to_block for pool in self._pools]
        try:
            for pool, index in zip(self._pools, indexes, strict=True):
                index.get_one_block = self._with_evicted(index.get_one_block, pool.blocks[-1])
            return int(self._coordinator.find_longest_cache_hit(request.block_hashes, limit)[1])
        finally:
            for index in indexes:
                vars(index).pop("get_one_block", None)

    def _with_evicted(self, get_block: Callable[[bytes], Any], any_block: Any) -> Callable[[bytes], Any]:
        def get_cached_or_evicted(key: bytes) -> Any:
            if not key.endswith(self._key_endings) or get_block(key) or hash(key) in self._evicted:
                return any_block
            return None

        return get_cached_or_evicted


class _CompactSet:
    """A set of 64-bit numbers that takes 8 bytes for each, since a long run evicts millions of blocks."""

    def __init__(self) -> None:
        self._recent: set[int] = set()
        self._sorted = array("q")

    def add(self, number: int) -> None:
        self._recent.add(number)
        if len(self._recent) == _KEYS_BETWEEN_MERGES:
            self._sorted.extend(self._recent)
            np.frombuffer(self._sorted, dtype=np.int64).sort()
            self._recent.clear()

    def __contains__(self, number: int) -> bool:
        if number in self._recent:
            return True
        position = bisect_left(self._sorted, number)
        return position < len(self._sorted) and self._sorted[position] == number
