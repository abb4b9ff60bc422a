"""Models Mamba and other linear-attention groups. A block holds one Mamba state: that at the block's end."""

from collections.abc import Hashable

from kvconform.estimates.steps.groups import SlidingWindow
from kvconform.estimates.steps.pool import Block, BlockPool
from kvconform.estimates.steps.requests import CacheRequest
from kvconform.estimates.steps.rules import StepRules
from kvconform.layout import Layout
from kvconform.weightless.protocol import KvCacheGroup

_FALLBACK = object()


class MambaAllMode(SlidingWindow):
    """A Mamba group in the cache mode "all", which writes the state of every block.

    It resumes from a single state, so it acts as a sliding window of one token.
    """

    def __init__(self, group: KvCacheGroup, layout: Layout, rules: StepRules, pool: BlockPool) -> None:
        super().__init__(group, layout, rules, pool)
        self.reach = 1
        # The block that attention drops moves the end of a prefill step, but no Mamba state is dropped.
        self.blocks_attention_drops, self.dropped_blocks = self.dropped_blocks, 0

    def safe_position(self, position: int) -> int:
        """Return the position behind which Mamba states may be freed."""
        return (
            max(position - self.group.spare_blocks, 0)
            if self.rules.mamba_waits_for_speculative_tokens
            else position
        )

    def free_behind(self, position: int) -> None:
        super().free_behind(self.safe_position(position))


class MambaAlignMode(MambaAllMode):
    """A Mamba group in the cache mode "align", which writes only the state at the end of a step.

    Steps therefore end on block boundaries, and the block table has gaps.
    """

    def __init__(self, group: KvCacheGroup, layout: Layout, rules: StepRules, pool: BlockPool) -> None:
        super().__init__(group, layout, rules, pool)
        self.turns: dict[Hashable, Hashable] = {}
        """A map from each conversation's latest Mamba state to the state that its request resumed from."""

    def begin(self, request: CacheRequest, hit: int, junction: int) -> None:
        super().begin(request, hit, junction)
        self.hit = hit
        self.has_grown = False
        self.previous_state: int | None = None
        self.last_cached: int | None = None

    def step_end(self, start: int, end: int) -> int:
        prompt, size = self.request.prompt, self.size
        end = end if end == prompt else end - end % size
        if self.group.saves_in_step and end == prompt:
            last_boundary = 0  # The state at that boundary is saved without a separate step.
        elif self.rules.draft_layers_drop_a_block:
            last_boundary = (prompt // size - self.blocks_attention_drops) * size
        else:
            last_boundary = (prompt - 1) // size * size
        return min((stop for stop in (self.junction, last_boundary) if start < stop < end), default=end)

    def _saves_within(self, start: int, end: int) -> bool:
        """Return whether this step also saves a Mamba state at the last block boundary within it."""
        is_wanted = end >= self.request.prompt or self.layout.retention_interval != 0
        crosses_a_boundary = start % self.size == 0 and start < (end - 1) // self.size * self.size
        return self.group.saves_in_step and is_wanted and crosses_a_boundary

    def grow(self, start: int, end: int, draft_slots: int) -> None:
        table, spare = self.table, self.group.spare_blocks
        held = len(table)
        last = self.blocks_for(end) - 1
        if held > last + spare:
            return
        first_spare = held - spare if self.has_grown else held
        self.previous_state = first_spare - 1 if held else None
        self.has_grown = True
        saves_in_table = self._saves_within(start, end) and not self.rules.mamba_detaches_checkpoints
        first_written = last - 1 if saves_in_table else last
        table += [None] * (first_written - held)
        for index in range(first_spare, min(held, first_written)):  # The spare blocks move to the end.
            table.append(table[index])
            table[index] = None
        table += self.pool.take(last + 1 + spare - len(table))

    def save_checkpoint(self, start: int, end: int) -> Block | None:
        is_prefill = start < self.request.prompt - 1
        if not (self.rules.mamba_detaches_checkpoints and is_prefill and self._saves_within(start, end)):
            return None
        (block,) = self.pool.take(1)
        index = (end - 1) // self.size - 1
        block.cache(self.names[index], self.cached_blocks)
        self.last_cached = max(self.last_cached or 0, index)
        return block

    def _output_has_a_state(self, position: int) -> bool:
        """Return whether the output has completed a block whose Mamba state is kept for the next turn."""
        keeps_output_state = (
            self.rules.mamba_follows_conversations and self.layout.retention_interval is not None
        )
        return keeps_output_state and position // self.size > self.request.prompt // self.size

    def free_behind(self, position: int) -> None:
        position = self.safe_position(position)
        if self._output_has_a_state(position):
            position = (position // self.size - 1) * self.size + 1
        unread = min(self.first_token_read(position) // self.size, len(self.table))
        for index in reversed(range(self.freed, unread)):
            if not (self.table[index] or self.rules.mamba_frees_past_gaps):
                break
            self._free(index)
        if self.rules.mamba_frees_past_gaps:
            self.freed = max(self.freed, unread)
        if self.previous_state is not None and self.previous_state < self.blocks_for(position) - 1:
            self._free(self.previous_state)

    def _free(self, index: int) -> None:
        self.pool.free([self.table[index]])
        self.table[index] = None

    def cache_up_to(self, position: int) -> None:
        first = self.considered_blocks
        super().cache_up_to(position)
        for index in range(first, self.considered_blocks):
            if (block := self.table[index]) and block.cached_blocks is not None:
                self.last_cached = index

    def finish(self, position: int) -> None:
        last = position // self.size - 1
        block = self.table[last] if self._output_has_a_state(position) and last < len(self.names) else None
        if block and block.cached_blocks is None:
            block.cache(self.names[last], self.cached_blocks)
            self.last_cached = max(self.last_cached or 0, last)
        if self.rules.mamba_follows_conversations:
            self._record_turn()
        super().finish(position)

    def _record_turn(self) -> None:
        """Record the finished request as a turn of its conversation.

        A conversation keeps its latest Mamba state, and the one before as a fallback. The state of two turns
        back moves to the front of the eviction queue.
        """
        turns = self.turns
        resumed, junction = (
            self.names[at // self.size - 1] if at else None for at in (self.hit, self.junction)
        )
        latest = None if self.last_cached is None else self.names[self.last_cached]
        turns.pop(junction, None)  # Several conversations share the junction's state.
        if latest in (None, resumed, junction):
            return
        two_back = turns.get(resumed, _FALLBACK)
        if two_back is _FALLBACK:  # This is a new conversation, or a branch off an old one.
            turns.pop(resumed, None)
            turns[latest] = None
        else:
            turns[resumed], turns[latest] = _FALLBACK, resumed
            if turns.pop(two_back, None) is not None and two_back in self.cached_blocks:
                self.pool.evict_next(self.cached_blocks[two_back][0])
        if len(turns) > self.pool.size + 1:
            self.turns = {name: before for name, before in turns.items() if name in self.cached_blocks}
