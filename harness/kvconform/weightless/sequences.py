"""Tracks the running requests on the worker's side, from the scheduler's outputs."""

from array import array
from collections.abc import Callable, MutableSequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from . import releases


@dataclass(eq=False)
class Sequence:
    """The worker's state of one running request."""

    name: str
    """The request's id."""
    tokens: MutableSequence[int]
    """The tokens with which the request reached the worker."""
    max_output_tokens: int
    """The number of tokens that the request may generate after `tokens`."""
    tables: list[list[int]]
    """The block table (a list of block ids) of each KV cache group."""
    computed: int
    length: int
    """The number of tokens that must be computed before the request produces its next output."""
    has_just_started: bool = True
    reply: list[int] = field(default_factory=list)
    """The output tokens to play back. After them, the worker generates its constant token."""
    skipped: int = 0
    """The tokens of skipped decode steps, whose KV the request's next chunk writes."""
    draft_credit: float = 0.5
    """The fraction of a speculative token that earlier steps were due to accept."""

    @property
    def has_all_output(self) -> bool:
        return self.length - len(self.tokens) >= self.max_output_tokens

    def skip(self, tokens: int) -> None:
        """Advance by `tokens` output tokens without a step."""
        self.computed += tokens
        self.length += tokens
        self.skipped += tokens

    def last_skipped_chunk(self) -> "ScheduledChunk":
        """Return the last skipped step, which had no speculative tokens, as a chunk."""
        return ScheduledChunk(self, self.computed - 1, self.computed, 0, 1, False, self.skipped - 1)

    def latest_output(self, count: int, constant: int) -> list[int]:
        """Return the last `count` output tokens: those of the reply, and `constant` beyond its end."""
        if not self.reply:
            return [constant] * count
        generated = self.length - len(self.tokens)
        played = self.reply[generated - count : generated]
        return played + [constant] * (count - len(played))


class ScheduledChunk(NamedTuple):
    """The tokens of one request that one step computes, from `start` to `end`."""

    sequence: Sequence
    start: int
    end: int
    rejected: int
    """The number of speculative tokens just before `end` that the worker rejects."""
    output: int
    """The number of output tokens that the step produces for the request."""
    is_first: bool
    """Whether this is the request's first chunk since it started, or restarted after a preemption."""
    skipped: int = 0
    """The tokens just before `start` that skipped decode steps have computed."""

    @property
    def is_decode(self) -> bool:
        """Return whether the chunk is one output token, with any speculative tokens after it."""
        return self.end - self.start == self.output + self.rejected


def accepted_speculative_tokens(speculative: int) -> int:
    """Return how many speculative tokens are accepted by default: half, so that the scheduler rolls back."""
    return speculative // 2


class RunningSequences:
    """The `Sequence` of each request that is running on a worker."""

    def __init__(self, reply_to: Callable[[str, MutableSequence[int]], list[int]]) -> None:
        self._reply_to = reply_to
        self._running: dict[str, Sequence] = {}

    def apply_step(self, scheduler_output: Any, acceptance: float | None = None) -> list[ScheduledChunk]:
        """Update the sequences from one scheduler output, and return the chunks that the step computes."""
        for request_id in scheduler_output.finished_req_ids:
            self._running.pop(request_id, None)
        for new in scheduler_output.scheduled_new_reqs:
            tokens = array("i", releases.optional(new, "prefill_token_ids") or new.prompt_token_ids)
            tables = [list(ids) for ids in new.block_ids]
            self._running[new.req_id] = Sequence(
                new.req_id,
                tokens,
                new.sampling_params.max_tokens - (len(tokens) - len(new.prompt_token_ids)),
                tables,
                new.num_computed_tokens,
                len(tokens),
                reply=self._reply_to(new.req_id, tokens),
            )
        self._update(scheduler_output.scheduled_cached_reqs)
        speculative = scheduler_output.scheduled_spec_decode_tokens
        return [
            _advance(
                self._running[request_id],
                scheduled,
                len(speculative[request_id]) if request_id in speculative else 0,
                acceptance,
            )
            for request_id, scheduled in scheduler_output.num_scheduled_tokens.items()
        ]

    def _update(self, cached: Any) -> None:
        """Apply the scheduler's changes to the requests that the worker already knows."""
        resumed = releases.optional(cached, "resumed_req_ids")
        for request_id, computed, blocks in zip(
            cached.req_ids, cached.num_computed_tokens, cached.new_block_ids, strict=True
        ):
            sequence = self._running[request_id]
            if request_id in resumed:
                self._running[request_id] = sequence = replace(
                    sequence,
                    tables=[[] for _ in sequence.tables],
                    computed=computed,
                    length=len(sequence.tokens) + cached.num_output_tokens[cached.req_ids.index(request_id)],
                    has_just_started=True,
                    skipped=0,
                )
            elif computed < sequence.computed:
                # An async scheduler assumes that all speculative tokens are accepted until it learns
                # otherwise.
                sequence.computed = computed
                # After a failed fetch, the scheduler drops everything that was computed since.
                if computed < len(sequence.tokens):
                    sequence.length = (
                        len(sequence.tokens) + cached.num_output_tokens[cached.req_ids.index(request_id)]
                    )
            if blocks:
                for table, new_blocks in zip(sequence.tables, blocks, strict=False):
                    table += new_blocks


def _accept(sequence: Sequence, speculative: int, acceptance: float | None) -> int:
    """Return how many of a step's speculative tokens are accepted, so that on average the rate holds."""
    if acceptance is None:
        return accepted_speculative_tokens(speculative)
    accepted, sequence.draft_credit = divmod(sequence.draft_credit + acceptance * speculative, 1)
    return int(accepted)


def _advance(
    sequence: Sequence, scheduled: int, speculative: int, acceptance: float | None
) -> ScheduledChunk:
    """Advance a sequence by `scheduled` tokens, including `speculative` ones, and return the chunk."""
    start, end = sequence.computed, sequence.computed + scheduled
    # A request that has just started has no drafts, but the scheduler may pad it with placeholders.
    accepted = 0 if sequence.has_just_started else _accept(sequence, speculative, acceptance)
    output = 1 + accepted if end >= sequence.length else 0
    chunk = ScheduledChunk(
        sequence, start, end, speculative - accepted, output, sequence.has_just_started, sequence.skipped
    )
    sequence.computed = end - chunk.rejected
    sequence.has_just_started, sequence.skipped = False, 0
    if output:
        sequence.length = sequence.computed + 1
    return chunk
