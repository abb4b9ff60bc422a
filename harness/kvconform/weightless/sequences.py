"""The running requests as a worker knows them, from the scheduler's messages."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from . import releases


@dataclass(eq=False)
class Sequence:
    name: str
    tokens: list[int]
    """Those that it came with."""
    most_output: int
    tables: list[list[int]]
    """Each group's block ids."""
    computed: int
    length: int
    """It gives output once this many tokens are computed."""
    has_just_started: bool = True
    reply: list[int] = field(default_factory=list)
    """The tokens to play back. Every later one is the worker's constant token."""

    def latest_output(self, count: int, constant: int) -> list[int]:
        if not self.reply:
            return [constant] * count
        given = self.length - len(self.tokens)
        played = self.reply[given - count : given]
        return played + [constant] * (count - len(played))


class ScheduledChunk(NamedTuple):
    """One request's part of one step."""

    sequence: Sequence
    start: int
    end: int
    rejected: int
    """The last tokens before `end` that are drafts which the worker rejects."""
    output: int
    is_first: bool
    """Since it started, or started again."""


def accepted_drafts(drafts: int) -> int:
    """Some and not all, so that the scheduler has to roll back."""
    return drafts // 2


class RunningSequences:
    def __init__(self, reply_to: Callable[[str, list[int]], list[int]]) -> None:
        self._reply_to = reply_to
        self._running: dict[str, Sequence] = {}

    def work_in(self, step: Any) -> list[ScheduledChunk]:
        for name in step.finished_req_ids:
            self._running.pop(name, None)
        for new in step.scheduled_new_reqs:
            tokens = list(releases.optional(new, "prefill_token_ids") or new.prompt_token_ids)
            tables = [list(ids) for ids in new.block_ids]
            self._running[new.req_id] = Sequence(
                new.req_id,
                tokens,
                new.sampling_params.max_tokens,
                tables,
                new.num_computed_tokens,
                len(tokens),
                reply=self._reply_to(new.req_id, tokens),
            )
        self._update(step.scheduled_cached_reqs)
        running, drafts = self._running, step.scheduled_spec_decode_tokens
        return [
            _advance(running[name], scheduled, len(drafts[name]) if name in drafts else 0)
            for name, scheduled in step.num_scheduled_tokens.items()
        ]

    def _update(self, seen: Any) -> None:
        resumed = releases.optional(seen, "resumed_req_ids")
        for name, computed, blocks in zip(
            seen.req_ids, seen.num_computed_tokens, seen.new_block_ids, strict=True
        ):
            sequence = self._running[name]
            if name in resumed:
                self._running[name] = sequence = replace(
                    sequence,
                    tables=[[] for _ in sequence.tables],
                    computed=computed,
                    length=len(sequence.tokens) + seen.num_output_tokens[seen.req_ids.index(name)],
                    has_just_started=True,
                )
            elif computed < sequence.computed:
                # An async scheduler takes all drafts to be accepted until it hears otherwise.
                sequence.computed = computed
                if computed < len(sequence.tokens):  # after a failed load, all since then is dropped
                    sequence.length = len(sequence.tokens) + seen.num_output_tokens[seen.req_ids.index(name)]
            if blocks:
                for table, more in zip(sequence.tables, blocks, strict=False):
                    table += more


def _advance(sequence: Sequence, scheduled: int, drafts: int) -> ScheduledChunk:
    start, end, accepted = sequence.computed, sequence.computed + scheduled, accepted_drafts(drafts)
    output = 1 + accepted if end >= sequence.length else 0
    work = ScheduledChunk(sequence, start, end, drafts - accepted, output, sequence.has_just_started)
    sequence.computed, sequence.has_just_started = end - work.rejected, False
    if output:
        sequence.length = sequence.computed + 1
    return work
