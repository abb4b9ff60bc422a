"""Models each kind of attention group. Positions count tokens, and indices count the group's blocks."""

from collections.abc import Hashable, Sequence

from kvconform.estimates.steps.pool import Block, BlockPool, BlocksByName
from kvconform.estimates.steps.requests import CacheRequest
from kvconform.estimates.steps.rules import StepRules
from kvconform.layout import Layout
from kvconform.weightless.protocol import KvCacheGroup


class FullAttention:
    """A full-attention group, which reads every earlier token and so holds and caches every block.

    It is the base class of the other kinds of group, which override what differs.
    """

    def __init__(self, group: KvCacheGroup, layout: Layout, rules: StepRules, pool: BlockPool) -> None:
        self.group, self.layout, self.rules, self.pool = group, layout, rules, pool
        self.size = group.block_size
        self.cached_blocks: BlocksByName = {}
        has_draft_layers = layout.speculation is not None and layout.speculation.has_draft_layers
        self.dropped_blocks = 1 if has_draft_layers and rules.draft_layers_drop_a_block else 0

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.size)

    def longest_hit(self, request: CacheRequest, at_most: int) -> int:
        """Return the longest prefix, up to `at_most` tokens, at which this group can resume the request."""
        names = request.names[self.size]
        limit = at_most // self.size
        found = next((index for index in range(limit) if names[index] not in self.cached_blocks), limit)
        tokens = max(found - self.dropped_blocks, 0) * self.size
        return tokens - tokens % self.layout.block_size

    def first_token_read(self, position: int) -> int:
        """Return the earliest token whose KV is needed to continue from `position`."""
        return 0

    def begin(self, request: CacheRequest, hit: int, junction: int) -> None:
        """Start a request, and hold the blocks of its hit.

        `junction` is where the request diverges from a prefix that only full attention has cached, or else 0.
        """
        self.request, self.junction = request, junction
        self.names: Sequence[Hashable] = request.names[self.size]
        self.freed = self.first_token_read(hit) // self.size
        found = [self.cached_blocks[name][0] for name in self.names[self.freed : hit // self.size]]
        self.pool.reuse(found)
        self.table: list[Block | None] = [None] * self.freed
        self.table += found
        self.considered_blocks = len(self.table)

    def free_behind(self, position: int) -> None:
        """Free the blocks that are no longer read from `position` on, the last block first."""
        unread = min(self.first_token_read(position) // self.size, len(self.table))
        if unread > self.freed:
            self.pool.free(reversed(self.table[self.freed : unread]))
            self.table[self.freed : unread] = [None] * (unread - self.freed)
            self.freed = unread

    def step_end(self, start: int, end: int) -> int:
        """Return where a prefill step must end, if the token budget would end it at `end`."""
        return end

    def grow(self, start: int, end: int, draft_slots: int) -> None:
        """Allocate the blocks for a step from `start` to `end`, with `draft_slots` for speculative tokens."""
        missing = self.blocks_for(end + draft_slots) + self.group.spare_blocks - len(self.table)
        if missing > 0:
            self.table += self.pool.take(missing)

    def is_retained(self, index: int) -> bool:
        """Return whether the block at `index` is cached once it is full."""
        return True

    def cache_up_to(self, position: int) -> None:
        """Cache the retained full blocks before `position`. Each block is considered only once."""
        whole = position // self.size
        for index in range(self.considered_blocks, whole):
            if (block := self.table[index]) and self.is_retained(index):
                block.cache(self.names[index], self.cached_blocks)
        self.considered_blocks = max(self.considered_blocks, whole)

    def save_checkpoint(self, start: int, end: int) -> Block | None:
        """Return the cached block, if any, that this step writes outside the request's block table."""
        return None

    def next_boundary(self, position: int) -> int:
        """Return the first position from `position` on near which a step takes, frees or caches a block."""
        return self.blocks_for(position) * self.size

    def finish(self, position: int) -> None:
        """Free the blocks of the request, which ended at `position`."""
        self.pool.free(reversed(self.table))


class ChunkedAttention(FullAttention):
    """A chunked-attention group, as in Llama 4, in which a token reads back to the start of its chunk."""

    def first_token_read(self, position: int) -> int:
        return position - position % (self.group.window or 1)

    def longest_hit(self, request: CacheRequest, at_most: int) -> int:
        names = request.names[self.size]
        first = self.first_token_read(at_most) // self.size
        missing = (
            index for index in range(first, at_most // self.size) if names[index] not in self.cached_blocks
        )
        return next(missing, at_most // self.size) * self.size


class SlidingWindow(FullAttention):
    """A sliding-window attention group, which can resume wherever the blocks of one window are cached."""

    def __init__(self, group: KvCacheGroup, layout: Layout, rules: StepRules, pool: BlockPool) -> None:
        super().__init__(group, layout, rules, pool)
        self.reach = (group.window or 1) - 1

    @property
    def blocks_to_resume(self) -> int:
        return self.blocks_for(self.reach) + self.dropped_blocks

    def first_token_read(self, position: int) -> int:
        return max(position - self.reach, 0)

    def longest_hit(self, request: CacheRequest, at_most: int) -> int:
        names = request.names[self.size]
        needed = self.blocks_to_resume
        run = 0
        end = min(at_most // self.size + self.dropped_blocks, (request.prompt - 1) // self.size)
        for index in reversed(range(end)):
            run = run + 1 if names[index] in self.cached_blocks else 0
            if run == needed:
                return (index + run - self.dropped_blocks) * self.size
        return max(run - self.dropped_blocks, 0) * self.size  # The prefix is shorter than the window.

    def begin(self, request: CacheRequest, hit: int, junction: int) -> None:
        super().begin(request, hit, junction)
        # A later request is likely to resume at this prompt's end, or where it diverged from a cached one.
        points = [request.prompt - 1]
        if self.rules.retains_the_prompts_end:
            points.append(request.prompt)
        if junction:
            points.append(junction)
        ends = [point // self.size + self.dropped_blocks for point in points]
        self.resume_point_blocks = {
            index for end in ends for index in range(end - self.blocks_to_resume, end)
        }

    def is_retained(self, index: int) -> bool:
        interval = self.layout.retention_interval
        if interval is None or index in self.resume_point_blocks:
            return True
        if not interval:
            return False
        period = max(interval // self.size, 1)
        place = index - self.dropped_blocks
        return self.blocks_to_resume >= period or (
            place >= 0 and -(place + 1) % period < self.blocks_to_resume
        )

    def next_boundary(self, position: int) -> int:
        leaves_a_block = super().next_boundary(position - self.reach) + self.reach
        return min(super().next_boundary(position), leaves_a_block)
