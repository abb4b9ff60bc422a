"""Records what happens to each simulated request, as a core's worker sees it and the core reports it."""

from collections.abc import MutableSequence
from dataclasses import dataclass, field
from typing import Any

from ..observer import TierFiles, WorkerObserver
from ..protocol import RequestResult
from ..sequences import ScheduledChunk, Sequence
from .plan import PrefixesOverTime, SeenPrefixes, TrafficPlan
from .step_times import StepBatch


@dataclass
class SharedTier:
    """A tier outside the engines, through which each of its users can get the KV of the others."""

    users: list["RequestLedger"] = field(default_factory=list)
    files: TierFiles = field(default_factory=dict)


class RequestLedger(WorkerObserver):
    """The observer of one simulated core's worker. A request's id is its index in the plan, as a string."""

    def __init__(self, tier: SharedTier | None = None) -> None:
        super().__init__()
        self._tier = tier or SharedTier()
        self._tier.users.append(self)
        self.tier_files = self._tier.files

    def begin_run(self, plan: TrafficPlan, follows_kv: bool, capacity: int, block_size: int) -> None:
        """Set up the ledger for a run, on a cache that holds `capacity` tokens."""
        self.follows_kv = follows_kv
        self.results: dict[str, RequestResult] = {}
        """The results of the requests that have not ended, by request id."""
        self.batches: dict[int, StepBatch] = {}
        """The work of each step whose output is not handled yet, by the `id` of its scheduler output."""
        self.last_batch = StepBatch()
        self.scheduled_tokens: dict[str, int] = {}
        """The number of tokens of each request in the last step."""
        self.computed_tokens = self.disk_tokens = 0
        self.used_blocks: set[int] = set()
        self.may_evict_from_s: float | None = None
        self.why_kv_is_unchecked: str | None = None
        self._plan = plan
        self._computed_prefixes = SeenPrefixes(plan)
        self._computed_by_all: PrefixesOverTime | None = None
        self._sequences: dict[str, Sequence] = {}
        self._unused_capacity = capacity
        self.block_size = block_size

    def watch_lookups(self, computed_by_all: PrefixesOverTime) -> None:
        """Note at each lookup what was computed. All cores of the run add to `computed_by_all`."""
        self._computed_by_all = computed_by_all

    def on_lookup(self, request_id: str) -> RequestResult | None:
        """Note what is computed of the prefix of a request that has not started.

        A request that waits for blocks is looked up in every step. Return its result only if this core has
        computed more of its prefix than at the last lookup.
        """
        result = self.results.get(request_id)
        if not (self._computed_by_all and result) or result.starts:
            return None
        before, result.computed_here = (
            result.computed_here,
            self._computed_prefixes.longest_match(result.index),
        )
        result.computed_anywhere = self._computed_by_all.longest_match(result.index, self.bus.now)
        return None if before == result.computed_here else result

    def reply_to(self, request_id: str, tokens: MutableSequence[int]) -> list[int]:
        index = int(request_id)
        known = self._plan.prompts[index] + self._plan.replies[index]
        return self._plan.tokens(index, len(tokens), known) if known > len(tokens) else []

    def on_step(self, scheduler_output: Any, chunks: list[ScheduledChunk]) -> None:
        batch = StepBatch(stall_s=self.bus.take_stall_s(), scheduled_s=self.bus.now)
        starts, prefilling = [], []
        for sequence, start, end, rejected, output, is_first, _ in chunks:
            if is_first:
                starts.append((start, sequence))
            if end - start == output + rejected and not is_first:
                start += 1
                batch.decodes.append(start)
            else:
                prefilling.append(sequence)
            if start < end:
                batch.prefills.append((start, end))
        self.batches[id(scheduler_output)] = self.last_batch = batch
        self.scheduled_tokens = {chunk.sequence.name: chunk.end - chunk.start for chunk in chunks}
        self.count_computed(len(batch.decodes) + batch.prefill_tokens, len(starts))
        for hit, sequence in starts:
            self._record_start(self.results[sequence.name], hit, sequence)
        # A request may reuse what another computes in the same step. The request that computes it has the
        # shorter hit, so it is checked first.
        for hit, sequence in sorted(starts, key=lambda start: start[0]):
            self._check_hit(self.results[sequence.name], hit, sequence)
        for sequence in prefilling:
            self._record_computed(sequence)
            batch.prefilled.append((int(sequence.name), sequence.computed))

    def on_step_end(self, batch: StepBatch, now: float) -> None:
        """Note that the time of a step has passed, so that its prefixes count as computed for other cores."""
        if self._computed_by_all:
            for index, length in batch.prefilled:
                self._computed_by_all.add(index, length, now)

    def count_computed(self, tokens: int, starts: int = 0) -> None:
        """Count a step's tokens and starting requests, and record when the cache may first be full."""
        self.computed_tokens += tokens
        self._unused_capacity -= tokens + 2 * self.block_size * starts
        if self._unused_capacity <= 0 and self.may_evict_from_s is None:
            self.may_evict_from_s = self.bus.now

    def _record_start(self, result: RequestResult, hit: int, sequence: Sequence) -> None:
        """Record a request's first start, or its restart after a preemption."""
        if result.computed_here is None:  # This release's lookups cannot be watched.
            self.on_lookup(sequence.name)
        result.starts += 1
        if earlier := self._sequences.get(sequence.name):
            result.recomputed_tokens += earlier.computed - hit
            self.used_blocks.update(*earlier.tables)
        else:
            result.hit = hit
            result.prompt_tokens = len(sequence.tokens)
            result.start_s = self.bus.now
            result.excess_hit_tokens = 0

    def _check_hit(self, result: RequestResult, hit: int, sequence: Sequence) -> None:
        """Record by how much a starting request's hit exceeds what it can have got of its prefix."""
        hit = min(hit, self._plan.prompts[result.index] + self._plan.replies[result.index])
        if earlier := self._sequences.get(sequence.name):
            self._record_computed(earlier)
        if all(hit > ledger._computed_prefixes.longest_match(result.index) for ledger in self._tier.users):
            computed = max(ledger._with_decoded().longest_match(result.index) for ledger in self._tier.users)
            result.excess_hit_tokens = max(result.excess_hit_tokens or 0, hit - computed)
        self._sequences[sequence.name] = sequence

    def _with_decoded(self) -> SeenPrefixes:
        """Return the computed prefixes with the decoded tokens, which are recorded only when they matter."""
        for sequence in self._sequences.values():
            self._record_computed(sequence)
        return self._computed_prefixes

    def _record_computed(self, sequence: Sequence) -> None:
        self._computed_prefixes.add(int(sequence.name), sequence.computed)

    def on_request_end(self, request_id: str) -> None:
        result = self.results.pop(request_id)
        if sequence := self._sequences.pop(request_id, None):
            self._record_computed(sequence)
            self.used_blocks.update(*sequence.tables)
            if self._computed_by_all:
                self._computed_by_all.add(result.index, sequence.computed, result.end_s or 0)

    def on_futile_preemption(self, request_id: str) -> None:
        self.results[request_id].futile_preemptions += 1

    def on_kv_received(self, request_id: str) -> None:
        self._computed_prefixes.add(int(request_id), self._plan.prompts[int(request_id)])

    def on_disk_read(self, tokens: int) -> None:
        self.disk_tokens += tokens

    def on_kv_checked(self, request_id: str, reused: int, wrong: int) -> None:
        if result := self.results.get(request_id):
            result.wrong_kv = max(result.wrong_kv or 0, wrong)

    def on_kv_not_checked(self, request_id: str, reason: str) -> None:
        self.why_kv_is_unchecked = reason
