"""The kinds of attention group. Positions are in tokens, and indices in a group's own blocks."""

from collections.abc import Hashable, Sequence

from kvconform.estimates.steps.pool import Block, BlockPool, Shelf
from kvconform.estimates.steps.requests import CacheRequest
from kvconform.estimates.steps.rules import StepRules
from kvconform.layout import Layout
from kvconform.weightless.protocol import KvCacheGroup


class FullAttention:
    """Reads every earlier token, so it holds and caches every block. The other kinds say how they differ."""

    def __init__(self, group: KvCacheGroup, layout: Layout, rules: StepRules, pool: BlockPool) -> None:
        self.group, self.layout, self.rules, self.pool = group, layout, rules, pool
        self.size = group.block_size
        self.shelf: Shelf = {}
        has_draft_layers = layout.speculation is not None and layout.speculation.has_draft_layers
        self.dropped_blocks = int(has_draft_layers and rules.drafts_drop_a_block)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.size)

    def longest_hit(self, request: CacheRequest, at_most: int) -> int:
        names, limit = request.names[self.size], at_most // self.size
        found = next((index for index in range(limit) if names[index] not in self.shelf), limit)
        tokens = max(found - self.dropped_blocks, 0) * self.size
        return tokens - tokens % self.layout.block_size

    def first_token_read(self, position: int) -> int:
        """The earliest token whose KV is needed to go on from `position`."""
        return 0

    def begin(self, request: CacheRequest, hit: int, junction: int) -> None:
        """Take up a request, and hold the blocks of its hit."""
        self.request, self.junction = request, junction
        self.names: Sequence[Hashable] = request.names[self.size]
        self.freed = self.first_token_read(hit) // self.size
        found = [self.shelf[name][0] for name in self.names[self.freed : hit // self.size]]
        self.pool.reuse(found)
        self.table: list[Block | None] = [None] * self.freed
        self.table += found
        self.offered = len(self.table)

    def free_behind(self, position: int) -> None:
        """Tail first."""
        unread = min(self.first_token_read(position) // self.size, len(self.table))
        if unread > self.freed:
            self.pool.free(reversed(self.table[self.freed : unread]))
            self.table[self.freed : unread] = [None] * (unread - self.freed)
            self.freed = unread

    def step_end(self, start: int, end: int) -> int:
        """Where a prefill step must end, if the budget of tokens would end it at `end`."""
        return end

    def grow(self, start: int, end: int, draft_slots: int) -> None:
        missing = self.blocks_for(end + draft_slots) + self.group.spare_blocks - len(self.table)
        if missing > 0:
            self.table += self.pool.take(missing)

    def is_retained(self, index: int) -> bool:
        return True

    def cache_up_to(self, position: int) -> None:
        """Each whole block is offered to the cache once."""
        whole = position // self.size
        for index in range(self.offered, whole):
            if (block := self.table[index]) and self.is_retained(index):
                block.cache(self.names[index], self.shelf)
        self.offered = max(self.offered, whole)

    def save_checkpoint(self, start: int, end: int) -> Block | None:
        """A cached block that this step writes, and that the request does not hold."""
        return None

    def next_boundary(self, position: int) -> int:
        """The first position from here on near which a step takes, frees or caches a block."""
        return self.blocks_for(position) * self.size

    def finish(self, position: int) -> None:
        self.pool.free(reversed(self.table))


class ChunkedAttention(FullAttention):
    """Reads back to the start of the chunk that it is in, as in Llama 4."""

    def first_token_read(self, position: int) -> int:
        return position - position % (self.group.window or 1)

    def longest_hit(self, request: CacheRequest, at_most: int) -> int:
        names, first = request.names[self.size], self.first_token_read(at_most) // self.size
        missing = (index for index in range(first, at_most // self.size) if names[index] not in self.shelf)
        return next(missing, at_most // self.size) * self.size


class SlidingWindow(FullAttention):
    """Reads only the last tokens. It can resume wherever the blocks of one window are cached."""

    def __init__(self, group: KvCacheGroup, layout: Layout, rules: StepRules, pool: BlockPool) -> None:
        super().__init__(group, layout, rules, pool)
        self.reach = (group.window or 1) - 1

    @property
    def blocks_to_resume(self) -> int:
        return self.blocks_for(self.reach) + self.dropped_blocks

    def first_token_read(self, position: int) -> int:
        return max(position - self.reach, 0)

    def longest_hit(self, request: CacheRequest, at_most: int) -> int:
        names, needed, run = request.names[self.size], self.blocks_to_resume, 0
        end = min(at_most // self.size + self.dropped_blocks, (request.prompt - 1) // self.size)
        for index in reversed(range(end)):
            run = run + 1 if names[index] in self.shelf else 0
            if run == needed:
                return (index + run - self.dropped_blocks) * self.size
        return max(run - self.dropped_blocks, 0) * self.size  # a prefix that is shorter than the window

    def begin(self, request: CacheRequest, hit: int, junction: int) -> None:
        super().begin(request, hit, junction)
        # Where a later request is likely to resume: at this prompt's end, and where it left a cached one.
        points = [request.prompt - 1] + [request.prompt] * self.rules.retains_the_prompts_end
        ends = [point // self.size + self.dropped_blocks for point in points + [junction] * bool(junction)]
        self.before_likely_points = {
            index for end in ends for index in range(end - self.blocks_to_resume, end)
        }

    def is_retained(self, index: int) -> bool:
        interval = self.layout.retention_interval
        if interval is None or index in self.before_likely_points:
            return True
        if not interval:
            return False
        period, place = max(interval // self.size, 1), index - self.dropped_blocks
        return self.blocks_to_resume >= period or (
            place >= 0 and -(place + 1) % period < self.blocks_to_resume
        )

    def next_boundary(self, position: int) -> int:
        leaves_a_block = super().next_boundary(position - self.reach) + self.reach
        return min(super().next_boundary(position), leaves_a_block)
