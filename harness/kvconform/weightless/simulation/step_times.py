"""Computes the modelled duration of a step. `StepTimes` explains each term."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..protocol import StepTimes


@dataclass(slots=True)
class StepBatch:
    """One core's work in one step."""

    decodes: list[int] = field(default_factory=list)
    """The length that each decoding request has reached."""
    prefills: list[tuple[int, int]] = field(default_factory=list)
    """The start and end of each token range that is computed at once, including speculative tokens."""
    stall_s: float = 0
    """The time for which the step waits for KV copies."""
    scheduled_s: float = 0
    prefilled: list[tuple[int, int]] = field(default_factory=list)
    """The index of each request that prefills, with the length that it reaches."""

    @property
    def has_work(self) -> bool:
        return bool(self.decodes or self.prefills)

    @property
    def prefill_tokens(self) -> int:
        return sum([end - start for start, end in self.prefills])

    def later_by(self, tokens: int) -> "StepBatch":
        """Return the work of the same requests' decode step when each is `tokens` tokens further."""
        return StepBatch(
            [length + tokens for length in self.decodes],
            [(start + tokens, end + tokens) for start, end in self.prefills],
        )


def step_cost(speed: StepTimes, batches: list[StepBatch], ranks: int, later: Any = None) -> tuple[Any, Any]:
    """Return the duration of a step and the total work of its ranks, both in seconds.

    Work leaves out reading the weights, which takes as long for one token as for a full batch. Ranks that
    share their experts wait for the slowest rank, and all of them work on each other's tokens.

    For a single batch, `later` may be an array of token counts. The results are then arrays too, with the
    cost of `batch.later_by(tokens)` for each count.
    """
    decodes = sum([len(batch.decodes) for batch in batches])
    prefill = sum([batch.prefill_tokens for batch in batches])
    rank_ms = [_batch_ms(speed, batch, later) for batch in batches]
    duration_ms, work_ms = speed.step_ms + max(rank_ms), sum(rank_ms)
    if experts := speed.experts:
        duration_ms += experts.read_ms * (1 - (1 - experts.share) ** (decodes + prefill))
        shared_ms = experts.decode_ms * decodes + experts.prefill_ms * prefill
        duration_ms += shared_ms
        work_ms += shared_ms * ranks
    return duration_ms / 1000, work_ms / 1000


def _batch_ms(speed: StepTimes, batch: StepBatch, later: Any) -> Any:
    """Return the time that one rank spends on its batch, without the experts and the fixed time per step."""
    total: Any = speed.decode_ms * len(batch.decodes) + speed.prefill_ms * batch.prefill_tokens
    if later is not None:
        total = np.full(len(later), total, dtype=float)
    for attention in speed.attention:
        window = attention.window or math.inf
        context_tokens, pairs = (
            _attended(batch, window) if later is None else _attended_later(batch, window, later)
        )
        total += attention.decode_ms * context_tokens + attention.prefill_ms * pairs
    return total


def _attended(batch: StepBatch, window: float) -> tuple[float, float]:
    """Return the context tokens of the decoding requests, and the pairs of tokens in the prefills."""
    context_tokens = sum([length if length < window else window for length in batch.decodes])
    return context_tokens, sum(
        [(end - start) * min((start + end) / 2, window) for start, end in batch.prefills]
    )


def _attended_later(batch: StepBatch, window: float, later: Any) -> tuple[Any, Any]:
    """Return `_attended` for each token count in `later`. No sum is rounded, so the results are equal."""
    context_tokens = np.minimum(np.add.outer(batch.decodes, later), window).sum(axis=0)
    return context_tokens, sum(
        (end - start) * np.minimum((start + end) / 2 + later, window) for start, end in batch.prefills
    )


class Pipeline:
    """Works out when each step leaves the last stage, if all stages take equally long."""

    def __init__(self, stages: int) -> None:
        self._ends_s = deque([0.0] * stages, maxlen=stages)

    def end_s(self, scheduled_s: float, duration_s: float) -> float:
        """Return the end of the next step, which takes `duration_s` in all stages together."""
        ends_s = self._ends_s
        through_all_stages = max(scheduled_s, ends_s[0]) + duration_s
        ends_s.append(max(through_all_stages, ends_s[-1] + duration_s / len(ends_s)))
        return ends_s[-1]
