"""What happened to each request, as a core's worker saw it and as the core reported it."""

from typing import Any

from ..observer import WorkerObserver
from ..protocol import RequestResult
from ..sequences import ScheduledChunk, Sequence
from .plan import SeenPrefixes, TrafficPlan
from .step_times import StepBatch


class RequestLedger(WorkerObserver):
    """One core's. A request's name is its index."""

    def open(self, plan: TrafficPlan, follows_kv: bool, capacity: int, block_size: int) -> None:
        self.follows_kv = follows_kv
        self.rows: dict[str, RequestResult] = {}
        """Of the requests that have not ended."""
        self.batches: dict[int, StepBatch] = {}
        """By the id of a step whose output has yet to be handled."""
        self.computed_tokens = self.disk_tokens = 0
        self.used_blocks: set[int] = set()
        self.may_evict_from_s: float | None = None
        self.why_kv_is_unchecked: str | None = None
        self._plan, self._computed = plan, SeenPrefixes(plan)
        self._sequences: dict[str, Sequence] = {}
        self._untouched, self._block_size = capacity, block_size

    def reply_to(self, name: str, tokens: list[int]) -> list[int]:
        index = int(name)
        known = self._plan.prompts[index] + self._plan.replies[index]
        return self._plan.tokens(index, len(tokens), known) if known > len(tokens) else []

    def ran(self, step: Any, work: list[ScheduledChunk]) -> None:
        batch, starts, stretches = StepBatch(stall_s=self.bus.take_stall_s()), [], []
        for sequence, start, end, rejected, output, is_first in work:
            if is_first:
                starts.append((start, sequence))
            if end - start == output + rejected and not is_first:
                start += 1
                batch.decodes.append(start)
            else:
                stretches.append(sequence)
            if start < end:
                batch.prefills.append((start, end))
        tokens = len(batch.decodes) + batch.prefill_tokens
        self.batches[id(step)] = batch
        self.computed_tokens += tokens
        self._use_up(tokens + 2 * self._block_size * len(starts))
        for hit, sequence in starts:
            self._enter_start(self.rows[sequence.name], hit, sequence)
        # A request may reuse what another computes in the same step. That other one then has the shorter hit.
        for hit, sequence in sorted(starts, key=lambda start: start[0]):
            self._judge_start(self.rows[sequence.name], hit, sequence)
        for sequence in stretches:
            self._note(sequence)

    def _use_up(self, tokens: int) -> None:
        self._untouched -= tokens
        if self._untouched <= 0 and self.may_evict_from_s is None:
            self.may_evict_from_s = self.bus.now

    def _enter_start(self, row: RequestResult, hit: int, sequence: Sequence) -> None:
        row.starts += 1
        if earlier := self._sequences.get(sequence.name):
            row.recomputed_tokens += earlier.computed - hit
            self.used_blocks.update(*earlier.tables)
        else:
            row.hit, row.prompt_tokens, row.start_s = hit, len(sequence.tokens), self.bus.now
            row.overreach = 0

    def _judge_start(self, row: RequestResult, hit: int, sequence: Sequence) -> None:
        hit = min(hit, self._plan.prompts[row.index] + self._plan.replies[row.index])
        if earlier := self._sequences.get(sequence.name):
            self._note(earlier)
        if hit > self._computed.longest(row.index):
            # Decoding is noted only when it matters, which spares a look at each request on every step.
            for other in self._sequences.values():
                self._note(other)
            row.overreach = max(row.overreach or 0, hit - self._computed.longest(row.index))
        self._sequences[sequence.name] = sequence

    def _note(self, sequence: Sequence) -> None:
        self._computed.add(int(sequence.name), sequence.computed)

    def ended(self, name: str) -> None:
        del self.rows[name]
        if sequence := self._sequences.pop(name, None):
            self._note(sequence)
            self.used_blocks.update(*sequence.tables)

    def received(self, name: str) -> None:
        self._computed.add(int(name), self._plan.prompts[int(name)])

    def read_from_disk(self, tokens: int) -> None:
        self.disk_tokens += tokens

    def kv_checked(self, name: str, reused: int, wrong: int) -> None:
        if row := self.rows.get(name):
            row.wrong_kv = max(row.wrong_kv or 0, wrong)

    def kv_not_checked(self, name: str, reason: str) -> None:
        self.why_kv_is_unchecked = reason
