"""Mamba and other linear-attention groups. A block holds one state: that at the block's end."""

from collections.abc import Hashable

from kvconform.estimates.steps.groups import SlidingWindow
from kvconform.estimates.steps.pool import Block, BlockPool
from kvconform.estimates.steps.requests import CacheRequest
from kvconform.estimates.steps.rules import StepRules
from kvconform.layout import Layout
from kvconform.weightless.protocol import KvCacheGroup

_FALLBACK = object()


class MambaAllMode(SlidingWindow):
    """Writes the state of every block. It resumes from one state, so it acts as a window of one token."""

    def __init__(self, group: KvCacheGroup, layout: Layout, rules: StepRules, pool: BlockPool) -> None:
        super().__init__(group, layout, rules, pool)
        self.reach = 1
        # Attention's dropped block moves the end of a prefill step, but a state is never dropped.
        self.blocks_attention_drops, self.dropped_blocks = self.dropped_blocks, 0

    def safe_position(self, position: int) -> int:
        """The position behind which states may be freed."""
        return max(position - self.group.spare_blocks, 0) if self.rules.mamba_waits_for_drafts else position

    def free_behind(self, position: int) -> None:
        super().free_behind(self.safe_position(position))


class MambaAlignMode(MambaAllMode):
    """Writes only the state at the end of a step. So steps end on boundaries, and the table has gaps."""

    def __init__(self, group: KvCacheGroup, layout: Layout, rules: StepRules, pool: BlockPool) -> None:
        super().__init__(group, layout, rules, pool)
        self.turns: dict[Hashable, Hashable] = {}
        """Each conversation's latest state, with the state that its request resumed from."""

    def begin(self, request: CacheRequest, hit: int, junction: int) -> None:
        super().begin(request, hit, junction)
        self.hit, self.has_grown = hit, False
        self.previous_state: int | None = None
        self.last_cached: int | None = None

    def step_end(self, start: int, end: int) -> int:
        prompt, size = self.request.prompt, self.size
        end = end if end == prompt else end - end % size
        if self.group.saves_in_step and end == prompt:
            last_boundary = 0  # it needs no step of its own
        elif self.rules.drafts_drop_a_block:
            last_boundary = (prompt // size - self.blocks_attention_drops) * size
        else:
            last_boundary = (prompt - 1) // size * size
        return min((stop for stop in (self.junction, last_boundary) if start < stop < end), default=end)

    def _saves_within(self, start: int, end: int) -> bool:
        is_wanted = end >= self.request.prompt or self.layout.retention_interval != 0
        crosses_a_boundary = start % self.size == 0 and start < (end - 1) // self.size * self.size
        return self.group.saves_in_step and is_wanted and crosses_a_boundary

    def grow(self, start: int, end: int, draft_slots: int) -> None:
        table, spare = self.table, self.group.spare_blocks
        held, last = len(table), self.blocks_for(end) - 1
        if held > last + spare:
            return
        first_spare = held - spare if self.has_grown else held
        self.previous_state, self.has_grown = first_spare - 1 if held else None, True
        first_written = last - (self._saves_within(start, end) and not self.rules.mamba_detaches_checkpoints)
        table += [None] * (first_written - held)
        for index in range(first_spare, min(held, first_written)):  # spare blocks move along
            table.append(table[index])
            table[index] = None
        table += self.pool.take(last + 1 + spare - len(table))

    def save_checkpoint(self, start: int, end: int) -> Block | None:
        is_prefill = start < self.request.prompt - 1
        if not (self.rules.mamba_detaches_checkpoints and is_prefill and self._saves_within(start, end)):
            return None
        (block,), index = self.pool.take(1), (end - 1) // self.size - 1
        block.cache(self.names[index], self.shelf)
        self.last_cached = max(self.last_cached or 0, index)
        return block

    def _output_has_a_state(self, position: int) -> bool:
        keeps_it = self.rules.mamba_follows_conversations and self.layout.retention_interval is not None
        return keeps_it and position // self.size > self.request.prompt // self.size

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
        first = self.offered
        super().cache_up_to(position)
        for index in range(first, self.offered):
            if (block := self.table[index]) and block.shelf is not None:
                self.last_cached = index

    def finish(self, position: int) -> None:
        last = position // self.size - 1
        block = self.table[last] if self._output_has_a_state(position) and last < len(self.names) else None
        if block and block.shelf is None:
            block.cache(self.names[last], self.shelf)
            self.last_cached = max(self.last_cached or 0, last)
        if self.rules.mamba_follows_conversations:
            self._note_the_turn()
        super().finish(position)

    def _note_the_turn(self) -> None:
        """A conversation keeps its latest state, and the one before as a fallback. The third is demoted."""
        turns = self.turns
        resumed, junction = (
            self.names[at // self.size - 1] if at else None for at in (self.hit, self.junction)
        )
        latest = None if self.last_cached is None else self.names[self.last_cached]
        turns.pop(junction, None)  # several conversations share it
        if latest in (None, resumed, junction):
            return
        two_back = turns.get(resumed, _FALLBACK)
        if two_back is _FALLBACK:  # a new conversation, or a branch off an old one
            turns.pop(resumed, None)
            turns[latest] = None
        else:
            turns[resumed], turns[latest] = _FALLBACK, resumed
            if turns.pop(two_back, None) is not None and two_back in self.shelf:
                self.pool.evict_next(self.shelf[two_back][0])
        if len(turns) > self.pool.size + 1:
            self.turns = {name: before for name, before in turns.items() if name in self.shelf}
