"""The shadow KV: for each slot, a hash of the prefix whose KV a GPU would have put there.

It follows the block tables and knows no release's rules, so it tells whether a hit was true even where
the estimate copies a bug. All groups write into one pool, as they do on a GPU.
"""

from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from . import releases
from .observer import WorkerObserver
from .protocol import KvCacheGroup
from .sequences import ScheduledChunk, Sequence

NOTHING = 0
_RECHECK_TOKENS = 16
_DRAFT_ROOM = 1024
_CHECKPOINTS = "mamba_prefill_checkpoints"
# A connector acts on these itself.
CONNECTOR_FIELDS = frozenset(["kv_connector_metadata", "has_sync_kv_loads", "has_pending_kv_transfers"])
FOLLOWED_FIELDS = CONNECTOR_FIELDS | {_CHECKPOINTS, "new_block_ids_to_zero", "kv_cache_block_copies"}


def _prefix_hashes(tokens: Any, group: int) -> Any:
    """At each position, a hash of the group and of every token up to there. It is never `NOTHING`."""
    terms = (tokens + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + np.arange(len(tokens), dtype=np.uint64)
    terms = (terms ^ terms >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)
    sums = (terms ^ terms >> np.uint64(32)).cumsum() + np.uint64(group)
    return (sums * np.uint64(0x94D049BB133111EB) >> np.uint64(32)).astype(np.uint32) | 1


def first_read(group: KvCacheGroup, position: int) -> int:
    """The earliest position that attention at `position` looks at."""
    if not group.window:
        return 0
    if group.kind == "sliding_window":
        return max(position - group.window + 1, 0)
    return position - position % group.window if group.kind == "chunked_attention" else 0


class _Attention:
    """A slot for each token."""

    def __init__(self, group: KvCacheGroup, slots: Any) -> None:
        self.group, self.size, self.slots = group, group.block_size, slots

    def write(self, work: ScheduledChunk, table: list[int], hashes: Any) -> None:
        values = hashes[work.start : work.end].copy()
        values[len(values) - work.rejected :] = NOTHING
        for index in range(work.start // self.size, -(-work.end // self.size)):
            base = index * self.size
            low, high = max(work.start, base), min(work.end, base + self.size)
            if table[index]:  # block 0 stands for none
                self.slots[table[index], low - base : high - base] = values[
                    low - work.start : high - work.start
                ]

    def wrong_tokens(self, work: ScheduledChunk, table: list[int], hashes: Any) -> int:
        low, high = first_read(self.group, work.start), work.end - work.rejected
        held = self.slots[table[low // self.size : -(-high // self.size)], : self.size].reshape(-1)
        return int((held[low % self.size :][: high - low] != hashes[low:high]).sum())


class _Mamba:
    """A block holds one state, which stands for every token before it."""

    def __init__(self, group: KvCacheGroup, slots: Any) -> None:
        self.group, self.size, self.slots = group, group.block_size, slots
        self.saves_in_table = group.saves_in_step and not releases.names_checkpoints()

    def write(self, work: ScheduledChunk, table: list[int], hashes: Any) -> None:
        running, reached = (work.end - 1) // self.size, work.end - work.rejected
        # Only drafts, or one token, carry a decode step over a boundary, and then its state is copied there.
        is_decode = work.end - work.start == work.output + work.rejected
        states = {running: reached}
        for index in range(work.start // self.size, reached // self.size):
            is_saved = self.saves_in_table and index == running - 1 and work.start % self.size == 0
            if is_decode or is_saved or self.group.saves_every_state:
                states[index] = (index + 1) * self.size
        for index, position in states.items():
            if index < len(table) and table[index]:
                self.slots[table[index]] = hashes[position - 1]

    def wrong_tokens(self, work: ScheduledChunk, table: list[int], hashes: Any) -> int:
        if not work.start:
            return 0
        is_right = (self.slots[table[(work.start - 1) // self.size]] == hashes[work.start - 1]).all()
        return 0 if is_right else work.start


_KINDS: dict[str, type[_Attention | _Mamba]] = {
    "full_attention": _Attention,
    "sliding_window": _Attention,
    "chunked_attention": _Attention,
    "mamba": _Mamba,
}


def why_not_followed(vllm_config: Any, groups: list[KvCacheGroup]) -> str | None:
    if releases.optional(vllm_config.cache_config, "prefix_match_unit"):
        return "--prefix-match-unit"  # a hit then ends within a block
    for stage in ("decode", "prefill"):
        if releases.optional(vllm_config.parallel_config, f"{stage}_context_parallel_size") > 1:
            return "context parallelism"  # a block's slots then lie on several GPUs
    unknown = [group.kind for group in groups if group.kind not in _KINDS]
    return f"groups of the kind {unknown[0]}" if unknown else None


class ShadowKv:
    def __init__(
        self, groups: list[KvCacheGroup], num_blocks: int, output_token: int, watcher: WorkerObserver
    ) -> None:
        width = max((group.block_size for group in groups if group.kind != "mamba"), default=1)
        self.slots = np.zeros((num_blocks, width), dtype=np.uint32)
        self.groups = [_KINDS[group.kind](group, self.slots) for group in groups]
        self._output_token, self._watcher = output_token, watcher
        self._hashes: WeakKeyDictionary[Sequence, list[Any]] = WeakKeyDictionary()
        self._excused: WeakSet[Sequence] = WeakSet()

    def prepare(self, orders: Any) -> None:
        """`orders` is the scheduler's own account of the step. A tier's loads come after this."""
        if fresh := releases.optional(orders, "new_block_ids_to_zero"):
            self.slots[fresh] = NOTHING
        for source, copy in releases.optional(orders, "kv_cache_block_copies") or ():
            self.slots[copy] = self.slots[source]

    def excuse(self, invalid: set[int], step: list[ScheduledChunk]) -> None:
        """A load into these blocks has failed. The scheduler will drop what is computed on them."""
        for work in step if invalid else ():
            if any(invalid.intersection(table) for table in work.sequence.tables):
                self._excused.add(work.sequence)

    def run(self, orders: Any, step: list[ScheduledChunk]) -> None:
        # A state is read before a step. Attention reads after it, so it can use what another request wrote.
        wrong = [self._wrong(work, _Mamba) if work.is_first else 0 for work in step]
        for work in step:
            for group, table, hashes in self._by_group(work.sequence):
                group.write(work, table, hashes)
        self._save_checkpoints(releases.optional(orders, _CHECKPOINTS) or {}, step)
        for work, in_states in zip(step, wrong, strict=True):
            # What is overwritten stays wrong, so a decoding request need not be checked at every token.
            if work.is_first or work.start // _RECHECK_TOKENS != work.end // _RECHECK_TOKENS:
                found = 0 if work.sequence in self._excused else max(in_states, self._wrong(work, _Attention))
                if work.is_first or found:
                    self._watcher.kv_checked(work.sequence.name, work.start, found)

    def _save_checkpoints(
        self, by_group: dict[int, dict[str, tuple[int, int]]], step: list[ScheduledChunk]
    ) -> None:
        for group, by_request in by_group.items():
            for work in step:
                if work.sequence.name in by_request:
                    offset, block = by_request[work.sequence.name]
                    self.slots[block] = self._hashes[work.sequence][group][work.start + offset - 1]

    def _wrong(self, work: ScheduledChunk, kind: type) -> int:
        parts = self._by_group(work.sequence)
        return max(
            (
                group.wrong_tokens(work, table, hashes)
                for group, table, hashes in parts
                if isinstance(group, kind)
            ),
            default=0,
        )

    def _by_group(self, sequence: Sequence) -> list[tuple[_Attention | _Mamba, list[int], Any]]:
        if sequence not in self._hashes:
            output = [self._output_token] * (sequence.most_output + _DRAFT_ROOM)
            tokens = np.array(sequence.tokens + sequence.reply + output, dtype=np.uint64)
            self._hashes[sequence] = [_prefix_hashes(tokens, group) for group in range(len(self.groups))]
        return list(zip(self.groups, sequence.tables, self._hashes[sequence], strict=True))
