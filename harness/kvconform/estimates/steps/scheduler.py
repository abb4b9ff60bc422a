"""One request at a time, from its lookup through each of its steps."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kvconform import layout as kinds
from kvconform.errors import InputError
from kvconform.estimates.steps.groups import ChunkedAttention, FullAttention, SlidingWindow
from kvconform.estimates.steps.mamba import MambaAlignMode, MambaAllMode
from kvconform.estimates.steps.pool import BlockPool
from kvconform.estimates.steps.requests import CacheRequest
from kvconform.estimates.steps.rules import StepRules
from kvconform.layout import Layout
from kvconform.weightless.protocol import KvCacheGroup

GROUP_CLASSES: dict[str, type[FullAttention]] = {
    kinds.FULL_ATTENTION: FullAttention,
    kinds.SLIDING_WINDOW: SlidingWindow,
    kinds.CHUNKED_ATTENTION: ChunkedAttention,
    kinds.MAMBA: MambaAlignMode,
}


def stepped_hits(
    requests: Iterable[CacheRequest], layout: Layout, rules: StepRules, frees_uncached_to_front: bool
) -> Iterator[int]:
    # With ample room, nothing is taken from the queue, so a block that is not cached need not wait in it.
    pool = BlockPool((layout.num_blocks or sys.maxsize) - 1, frees_uncached_to_front or not layout.num_blocks)
    groups = [_class_of(group)(group, layout, rules, pool) for group in layout.groups]
    for index, request in enumerate(requests):
        try:
            hit = _look_up(request, groups, rules)
            _Steps(request, hit, groups, layout, rules).run()
        except InputError as error:
            raise InputError(f"request {index} does not fit the cache: {error}") from None
        yield hit


def _class_of(group: KvCacheGroup) -> type[FullAttention]:
    return MambaAllMode if group.saves_every_state else GROUP_CLASSES[group.kind]


def _look_up(request: CacheRequest, groups: list[FullAttention], rules: StepRules) -> int:
    """The longest prefix at which every group can resume. Each group then holds its blocks of it."""
    full = [group for group in groups if group.group.kind == kinds.FULL_ATTENTION]
    others = [group for group in groups if group not in full]
    limit = request.prompt - 1  # the last token is always computed, since its logits are needed
    hit = in_full = min(group.longest_hit(request, limit) for group in full)
    if rules.mamba_finds_the_dropped_block and any(group.group.kind == kinds.MAMBA for group in others):
        hit += full[0].dropped_blocks * full[0].size
    while (shorter := min((group.longest_hit(request, hit) for group in others), default=hit)) < hit:
        hit = shorter
    junction = in_full if rules.remembers_junctions and in_full > hit else 0
    for group in groups:
        group.begin(request, min(hit, in_full) if group in full else hit, junction)
    return hit


@dataclass(frozen=True, slots=True)
class _Step:
    tokens: int = 0
    drafts: int = 0
    gives_output: bool = False


class _Steps:
    """With async scheduling, a step is scheduled while the one before it is still in flight."""

    def __init__(
        self, request: CacheRequest, hit: int, groups: list[FullAttention], layout: Layout, rules: StepRules
    ) -> None:
        self.groups, self.layout, self.rules = groups, layout, rules
        self.hit, self.prompt, self.total = hit, request.prompt, request.prompt + request.output
        speculation = layout.speculation
        self.drafts, self.accepted = (speculation.drafts, speculation.accepted) if speculation else (0, 0)
        self.draft_slots = self.drafts if speculation and speculation.has_draft_layers else 0
        self.hashed_ahead = speculation.hashed_ahead if speculation else 0
        self.in_flight: deque[_Step] = deque()
        self.scheduled = hit
        """The position after the steps in flight, if all their drafts were accepted."""
        self.known = request.prompt
        """The tokens of the prompt, and of the output so far."""
        self.awaited = 0
        """The most output tokens that the steps in flight can give."""

    def run(self) -> None:
        while self.known < self.total:
            self.in_flight.append(self._schedule() if self._needs_a_step() else _Step())
            if (
                len(self.in_flight) > self.layout.async_scheduling
                and (step := self.in_flight.popleft()).gives_output
            ):
                self._take_output(step)
                self._skip_uneventful_steps()
        for group in self.groups:
            group.finish(self._finished())

    def _finished(self) -> int:
        return self.scheduled - sum(step.tokens for step in self.in_flight)

    def _needs_a_step(self) -> bool:
        """Not if the steps in flight are sure to end the output, even with every draft rejected."""
        sure = sum(step.gives_output for step in self.in_flight) if self.rules.counts_output_exactly else 1
        return not self.awaited or self.scheduled + 1 + max(sure, 1) - self.awaited < self.total

    def _schedule(self) -> _Step:
        start, rules = self.scheduled, self.rules
        is_first = start == self.hit
        is_padded = rules.pads_a_one_token_prefill and 0 < self.hit == start == self.prompt - 1
        drafts = self.drafts if start >= self.prompt or is_padded else 0
        if start >= self.prompt - 1:
            end = start + 1 + drafts
        else:
            budget = min(self.prompt, start + self.layout.prefill_chunk)
            end = min(group.step_end(start, budget) for group in self.groups)

        behind = self._finished() if rules.frees_behind_finished_steps else start
        for group in () if is_first else self.groups:
            group.free_behind(behind)
        for group in self.groups:
            group.grow(
                start, end, self.draft_slots if rules.first_step_has_draft_slots or not is_first else 0
            )
        checkpoints = [group.save_checkpoint(start, end) for group in self.groups]
        self._cache_up_to(end)
        self.groups[0].pool.free(checkpoints)

        self.scheduled = end
        self.awaited += 1 + drafts if end >= self.prompt else 0
        return _Step(end - start, drafts, gives_output=end >= self.prompt)

    def _cache_up_to(self, position: int) -> None:
        """A block's name needs its tokens, so it cannot be cached before they are known."""
        named = min(position, self.known - self.hashed_ahead)
        for group in self.groups:
            group.cache_up_to(named - named % self.layout.block_size)

    def _take_output(self, step: _Step) -> None:
        given = 1 + min(self.accepted, step.drafts)
        kept, rejected = min(given, self.total - self.known), 1 + step.drafts - given
        is_exact = self.rules.counts_output_exactly
        self.known += kept
        self.scheduled -= rejected + (given - kept if is_exact else 0)
        self.awaited -= rejected + kept
        has_states = any(isinstance(group, MambaAlignMode) for group in self.groups) if is_exact else False
        if self.layout.async_scheduling or (is_exact and self.drafts) or has_states:
            self._cache_up_to(self._finished() if is_exact else self.scheduled - self.awaited)

    def _skip_uneventful_steps(self) -> None:
        """Most decode steps only move the position, and those are taken in one stride."""
        step_tokens, stride = 1 + self.drafts, 1 + min(self.accepted, self.drafts)
        earliest = self.known - 2 - 2 * step_tokens
        if earliest > self.prompt:
            event = min(self.total, *(group.next_boundary(earliest) for group in self.groups))
            furthest = self.scheduled + step_tokens + self.draft_slots
            skipped = max((event - furthest) // stride - 1, 0) * stride
            self.scheduled += skipped
            self.known += skipped
