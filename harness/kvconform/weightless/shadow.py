"""The shadow KV, which holds for each KV slot a hash of the prefix whose KV a GPU would have put there.

It follows the block tables and knows no release's rules, so it can tell whether a hit was correct even where
the estimate copies a bug. All groups write into one pool, as they do on a GPU.
"""

import math
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from . import releases
from .observer import WorkerObserver
from .protocol import KvCacheGroup
from .sequences import ScheduledChunk, Sequence

NOTHING = 0
_RECHECK_TOKENS, _RECHECK_TOKENS_WHILE_SKIPPING = 16, 64
_SPECULATIVE_TOKEN_MARGIN = 1024
_CHECKPOINTS = "mamba_prefill_checkpoints"
# The KV connector acts on these fields of the scheduler output itself.
CONNECTOR_FIELDS = frozenset(["kv_connector_metadata", "has_sync_kv_loads", "has_pending_kv_transfers"])
TRACKED_FIELDS = CONNECTOR_FIELDS | {_CHECKPOINTS, "new_block_ids_to_zero", "kv_cache_block_copies"}


def _prefix_hashes(tokens: Any, groups: int) -> list[Any]:
    """Return, for each group and position, a hash of the group and of all tokens up to there.

    No hash is `NOTHING`.
    """
    terms = (tokens + 1) * np.uint32(0x9E3779B1) + np.arange(len(tokens), dtype=np.uint32)
    for factor in (0x85EBCA6B, 0xC2B2AE35):
        terms ^= terms >> 15
        terms *= np.uint32(factor)
    first = (terms ^ terms >> 16).cumsum(dtype=np.uint32) | 1
    return [first, *(first ^ np.uint32(2 * group) for group in range(1, groups))]


def first_attended_position(group: KvCacheGroup, position: int) -> int:
    """Return the earliest position that the token at `position` attends to."""
    if not group.window:
        return 0
    if group.kind == "sliding_window":
        return max(position - group.window + 1, 0)
    return position - position % group.window if group.kind == "chunked_attention" else 0


class _Attention:
    """The shadow KV of an attention group, which has one slot per token."""

    def __init__(self, group: KvCacheGroup, slots: Any) -> None:
        self.group, self.block_size, self.slots = group, group.block_size, slots

    def write(self, chunk: ScheduledChunk, table: list[int], hashes: Any) -> None:
        start, end, size = chunk.start - chunk.skipped, chunk.end, self.block_size
        values = hashes[start:end]
        if chunk.rejected:
            values = values.copy()
            values[-chunk.rejected :] = NOTHING
        # The tokens fill the rest of a block, then whole blocks, and then the start of a block.
        whole_from = min(-(-start // size) * size, end)
        whole_to = max(end // size * size, whole_from)
        for low, high in ((start, whole_from), (whole_to, end)):
            if low < high and (block := table[low // size]):  # Block 0 is vLLM's null block.
                self.slots[block, low % size : low % size + high - low] = values[low - start : high - start]
        if whole_from < whole_to:
            blocks = np.array(table[whole_from // size : whole_to // size])
            rows = values[whole_from - start : whole_to - start].reshape(-1, size)
            self.slots[blocks[blocks > 0], :size] = rows[blocks > 0]

    def count_wrong_tokens(self, chunk: ScheduledChunk, table: list[int], hashes: Any) -> int:
        low, high = self._first_read(chunk), chunk.end - chunk.rejected
        blocks = table[low // self.block_size : -(-high // self.block_size)]
        stored = self.slots.take(blocks, axis=0)[:, : self.block_size].reshape(-1)
        return int(np.count_nonzero(stored[low % self.block_size :][: high - low] != hashes[low:high]))

    def _first_read(self, chunk: ScheduledChunk) -> int:
        return first_attended_position(self.group, chunk.start)


class _DraftWindow(_Attention):
    """The shadow KV of a DFlash draft with a sliding window, which reads only before the last token."""

    def _first_read(self, chunk: ScheduledChunk) -> int:
        end = chunk.end - chunk.rejected
        return max(end - (self.group.window or end) + 1, 0) if chunk.output else end


def _saves_unnamed_states(group: KvCacheGroup) -> bool:
    """Return whether a Mamba group saves a state within a step, without the scheduler output saying where."""
    return group.saves_in_step and not releases.has_named_mamba_checkpoints()


class _Mamba:
    """The shadow KV of a Mamba group, where a block holds one state that covers every token before it."""

    def __init__(self, group: KvCacheGroup, slots: Any) -> None:
        self.group, self.block_size, self.slots = group, group.block_size, slots
        self.saves_in_table = _saves_unnamed_states(group)

    def write(self, chunk: ScheduledChunk, table: list[int], hashes: Any) -> None:
        last_block = (chunk.end - 1) // self.block_size
        accepted_end = chunk.end - chunk.rejected
        # A decode step covers one token plus any speculative tokens. If it crosses a block boundary, the
        # Mamba state at that boundary is copied into the block.
        states = {last_block: accepted_end}
        for index in range((chunk.start - chunk.skipped) // self.block_size, accepted_end // self.block_size):
            is_saved = self.saves_in_table and index == last_block - 1 and chunk.start % self.block_size == 0
            if chunk.is_decode or is_saved or self.group.saves_every_state:
                states[index] = (index + 1) * self.block_size
        for index, position in states.items():
            if index < len(table) and table[index]:
                self.slots[table[index]] = hashes[position - 1]

    def count_wrong_tokens(self, chunk: ScheduledChunk, table: list[int], hashes: Any) -> int:
        if not chunk.start:
            return 0
        is_right = (self.slots[table[(chunk.start - 1) // self.block_size]] == hashes[chunk.start - 1]).all()
        return 0 if is_right else chunk.start


_GroupPart = tuple[_Attention | _Mamba, list[int], Any]
_KINDS: dict[str, type[_Attention | _Mamba]] = {
    "full_attention": _Attention,
    "sliding_window": _Attention,
    "chunked_attention": _Attention,
    "DFlashSlidingWindow": _DraftWindow,
    "mamba": _Mamba,
}


def unsupported_feature(vllm_config: Any, groups: list[KvCacheGroup]) -> str | None:
    """Return the name of a feature of this deployment that the shadow KV cannot track, or None."""
    for stage in ("decode", "prefill"):
        if releases.optional(vllm_config.parallel_config, f"{stage}_context_parallel_size") > 1:
            return "context parallelism"  # A block's slots are then spread over several GPUs.
    has_match_unit = releases.optional(vllm_config.cache_config, "prefix_match_unit")
    if has_match_unit and any(map(_saves_unnamed_states, groups)):
        # Only the GPU's worker then knows at which position inside a block it saves the state.
        return "--prefix-match-unit with Mamba states that this release saves within a step"
    unknown = [group.kind for group in groups if group.kind not in _KINDS]
    return f"groups of the kind {unknown[0]}" if unknown else None


class ShadowKv:
    """The shadow KV of one worker, which checks that each request reads the KV of its own prefix."""

    def __init__(
        self, groups: list[KvCacheGroup], num_blocks: int, output_token: int, observer: WorkerObserver
    ) -> None:
        width = max((group.block_size for group in groups if group.kind != "mamba"), default=1)
        self.slots = np.zeros((num_blocks, width), dtype=np.uint32)
        self.groups = [_KINDS[group.kind](group, self.slots) for group in groups]
        self._write_unit = math.gcd(_RECHECK_TOKENS_WHILE_SKIPPING, *(group.block_size for group in groups))
        self._output_token, self._observer = output_token, observer
        self._parts: WeakKeyDictionary[Sequence, list[_GroupPart]] = WeakKeyDictionary()
        self._exempted: WeakSet[Sequence] = WeakSet()

    def prepare(self, scheduler_output: Any) -> None:
        """Zero and copy the blocks that the scheduler output lists. The KV connector's fetches come next."""
        if blocks_to_zero := releases.optional(scheduler_output, "new_block_ids_to_zero"):
            self.slots[blocks_to_zero] = NOTHING
        for source, target in releases.optional(scheduler_output, "kv_cache_block_copies") or ():
            self.slots[target] = self.slots[source]

    def exempt(self, invalid: set[int], chunks: list[ScheduledChunk]) -> None:
        """Stop checking the requests that use `invalid` blocks, whose fetch has failed.

        The scheduler will discard whatever is computed on those blocks.
        """
        if not invalid:
            return
        for chunk in chunks:
            if any(invalid.intersection(table) for table in chunk.sequence.tables):
                self._exempted.add(chunk.sequence)

    def run(self, scheduler_output: Any, chunks: list[ScheduledChunk]) -> None:
        """Write the KV of one step, check the KV that its requests read, and report to the observer."""
        if self._observer.skips_steps:
            chunks = [chunk for chunk in chunks if not self._postpone(chunk)]
        # A Mamba state is read before the step writes. Attention reads afterwards, so it can use KV that
        # another request wrote in the same step.
        wrong_by_chunk = [self._count_wrong(chunk, _Mamba) if chunk.is_first else 0 for chunk in chunks]
        for chunk in chunks:
            for group, table, hashes in self._by_group(chunk.sequence):
                group.write(chunk, table, hashes)
        self._save_checkpoints(releases.optional(scheduler_output, _CHECKPOINTS) or {}, chunks)
        for chunk, wrong_in_mamba in zip(chunks, wrong_by_chunk, strict=True):
            # Overwritten KV stays wrong, so a decoding request need not be checked at every token.
            is_due = (chunk.start - chunk.skipped) // _RECHECK_TOKENS != chunk.end // _RECHECK_TOKENS
            if chunk.is_first or is_due or chunk.sequence.has_all_output:
                if chunk.sequence in self._exempted:
                    wrong_count = 0
                else:
                    wrong_count = max(wrong_in_mamba, self._count_wrong(chunk, _Attention))
                if chunk.is_first or wrong_count:
                    self._observer.on_kv_checked(chunk.sequence.name, chunk.start, wrong_count)

    def _postpone(self, chunk: ScheduledChunk) -> bool:
        """Treat a decode step within a block as skipped, and return whether that was done.

        No other request can read a block before it is full.
        """
        start, sequence = chunk.start - chunk.skipped, chunk.sequence
        is_within_a_block = start // self._write_unit == chunk.end // self._write_unit
        if chunk.is_first or not (is_within_a_block and chunk.is_decode) or sequence.has_all_output:
            return False
        sequence.skipped = sequence.computed - start
        return True

    def _save_checkpoints(
        self, by_group: dict[int, dict[str, tuple[int, int]]], chunks: list[ScheduledChunk]
    ) -> None:
        """Write the Mamba states that the scheduler asks to save within this step."""
        for group, by_request in by_group.items():
            for chunk in chunks:
                if chunk.sequence.name in by_request:
                    offset, block = by_request[chunk.sequence.name]
                    self.slots[block] = self._by_group(chunk.sequence)[group][2][chunk.start + offset - 1]

    def _count_wrong(self, chunk: ScheduledChunk, kind: type) -> int:
        """Return the most tokens with wrong KV that `chunk` reads in any group of the class `kind`."""
        groups = self._by_group(chunk.sequence)
        return max(
            (
                group.count_wrong_tokens(chunk, table, hashes)
                for group, table, hashes in groups
                if isinstance(group, kind)
            ),
            default=0,
        )

    def _by_group(self, sequence: Sequence) -> list[_GroupPart]:
        """Return each group with the sequence's block table and prefix hashes in that group."""
        if not (parts := self._parts.get(sequence)):
            prompt_end = len(sequence.tokens)
            reply_end = prompt_end + len(sequence.reply)
            length = reply_end + sequence.max_output_tokens + _SPECULATIVE_TOKEN_MARGIN
            tokens = np.full(length, self._output_token, dtype=np.uint32)
            tokens[:prompt_end], tokens[prompt_end:reply_end] = sequence.tokens, sequence.reply
            hashes = _prefix_hashes(tokens, len(self.groups))
            self._parts[sequence] = parts = list(zip(self.groups, sequence.tables, hashes, strict=True))
        return parts
