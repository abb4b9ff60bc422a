"""Models vLLM's scheduler for one request at a time, from its cache lookup through each of its steps."""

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
    """Yield each request's hit in tokens, by replaying its scheduler steps on one shared block pool."""
    # An unbounded cache takes nothing from the queue, so a block that is not cached need not wait in it.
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
    """Return the longest prefix at which every group can resume, and have each group hold those blocks."""
    full = [group for group in groups if group.group.kind == kinds.FULL_ATTENTION]
    others = [group for group in groups if group not in full]
    limit = request.prompt - 1  # The last token is always computed, since its logits are needed.
    hit = full_attention_hit = min(group.longest_hit(request, limit) for group in full)
    if rules.mamba_finds_the_dropped_block and any(group.group.kind == kinds.MAMBA for group in others):
        hit += full[0].dropped_blocks * full[0].size
    while (shorter := min((group.longest_hit(request, hit) for group in others), default=hit)) < hit:
        hit = shorter
    junction = full_attention_hit if rules.remembers_junctions and full_attention_hit > hit else 0
    for group in groups:
        group.begin(request, min(hit, full_attention_hit) if group in full else hit, junction)
    return hit


@dataclass(frozen=True, slots=True)
class _Step:
    """One scheduler step of a request. With speculative decoding, it also verifies speculative tokens."""

    tokens: int = 0
    speculative_tokens: int = 0
    gives_output: bool = False


class _Steps:
    """The scheduler steps of one request.

    With async scheduling, a step is scheduled while the one before it is still in flight.
    """

    def __init__(
        self, request: CacheRequest, hit: int, groups: list[FullAttention], layout: Layout, rules: StepRules
    ) -> None:
        self.groups, self.layout, self.rules = groups, layout, rules
        self.hit, self.prompt, self.total = hit, request.prompt, request.prompt + request.output
        speculation = layout.speculation
        self.speculative_tokens = speculation.drafts if speculation else 0
        self.accepted = speculation.accepted if speculation else 0
        self.draft_slots = self.speculative_tokens if speculation and speculation.has_draft_layers else 0
        self.hashed_ahead = speculation.hashed_ahead if speculation else 0
        self.in_flight: deque[_Step] = deque()
        self.scheduled = hit
        """The position after the steps in flight, if all their speculative tokens are accepted."""
        self.known = request.prompt
        """The number of tokens in the prompt and in the output so far."""
        self.awaited = 0
        """The most output tokens that the steps in flight can give."""

    def run(self) -> None:
        steps_ahead = 1 if self.layout.async_scheduling else 0
        while self.known < self.total:
            self.in_flight.append(self._schedule() if self._needs_a_step() else _Step())
            if len(self.in_flight) <= steps_ahead:
                continue
            step = self.in_flight.popleft()
            if step.gives_output:
                self._take_output(step)
                self._skip_uneventful_steps()
        for group in self.groups:
            group.finish(self._finished_position())

    def _finished_position(self) -> int:
        """Return the position that the finished steps have reached."""
        return self.scheduled - sum(step.tokens for step in self.in_flight)

    def _needs_a_step(self) -> bool:
        """Return whether to schedule another step.

        None is needed if the steps in flight will end the output even with every speculative token rejected.
        """
        sure = sum(step.gives_output for step in self.in_flight) if self.rules.counts_output_exactly else 1
        return not self.awaited or self.scheduled + 1 + max(sure, 1) - self.awaited < self.total

    def _schedule(self) -> _Step:
        start, rules = self.scheduled, self.rules
        is_first = start == self.hit
        is_padded = rules.pads_a_one_token_prefill and 0 < self.hit == start == self.prompt - 1
        speculative_tokens = self.speculative_tokens if start >= self.prompt or is_padded else 0
        if start >= self.prompt - 1:
            end = start + 1 + speculative_tokens
        else:
            budget = min(self.prompt, start + self.layout.prefill_chunk)
            end = min(group.step_end(start, budget) for group in self.groups)

        behind = self._finished_position() if rules.frees_behind_finished_steps else start
        if not is_first:
            for group in self.groups:
                group.free_behind(behind)
        for group in self.groups:
            group.grow(
                start, end, self.draft_slots if rules.first_step_has_draft_slots or not is_first else 0
            )
        checkpoints = [group.save_checkpoint(start, end) for group in self.groups]
        self._cache_up_to(end)
        self.groups[0].pool.free(checkpoints)

        self.scheduled = end
        if end >= self.prompt:
            self.awaited += 1 + speculative_tokens
        return _Step(end - start, speculative_tokens, gives_output=end >= self.prompt)

    def _cache_up_to(self, position: int) -> None:
        """Cache the blocks before `position` whose tokens are known, since a block's name needs them."""
        named = min(position, self.known - self.hashed_ahead)
        for group in self.groups:
            group.cache_up_to(named - named % self.layout.block_size)

    def _take_output(self, step: _Step) -> None:
        """Account for the tokens that a finished step generated, and for those that it rejected."""
        generated = 1 + min(self.accepted, step.speculative_tokens)
        kept = min(generated, self.total - self.known)
        rejected = 1 + step.speculative_tokens - generated
        is_exact = self.rules.counts_output_exactly
        self.known += kept
        self.scheduled -= rejected + (generated - kept if is_exact else 0)
        self.awaited -= rejected + kept
        has_mamba_state = is_exact and any(isinstance(group, MambaAlignMode) for group in self.groups)
        if self.layout.async_scheduling or (is_exact and self.speculative_tokens) or has_mamba_state:
            self._cache_up_to(self._finished_position() if is_exact else self.scheduled - self.awaited)

    def _skip_uneventful_steps(self) -> None:
        """Skip the decode steps that only move the position, which is most of them."""
        step_tokens = 1 + self.speculative_tokens
        stride = 1 + min(self.accepted, self.speculative_tokens)
        earliest = self.known - 2 - 2 * step_tokens
        if earliest > self.prompt:
            event = min(self.total, *(group.next_boundary(earliest) for group in self.groups))
            furthest = self.scheduled + step_tokens + self.draft_slots
            skipped = max((event - furthest) // stride - 1, 0) * stride
            self.scheduled += skipped
            self.known += skipped
