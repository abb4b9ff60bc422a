"""How long a step takes. `StepTimes` says what each term stands for."""

from dataclasses import dataclass, field

from ..protocol import StepTimes


@dataclass(slots=True)
class StepBatch:
    """One core's work in one step."""

    decodes: list[int] = field(default_factory=list)
    """The length that each decoding request has reached."""
    prefills: list[tuple[int, int]] = field(default_factory=list)
    """The start and the end of each stretch that is computed at once. Drafts are such a stretch."""
    stall_s: float = 0
    """For which it waits for copies."""

    @property
    def has_work(self) -> bool:
        return bool(self.decodes or self.prefills)

    @property
    def prefill_tokens(self) -> int:
        return sum(end - start for start, end in self.prefills)


def step_cost(speed: StepTimes, batches: list[StepBatch], ranks: int) -> tuple[float, float]:
    """Return the duration of a step, and the work of all its ranks, both in seconds.

    Work leaves out reading the weights, which takes as long for one token as for a full batch. Ranks that
    share their experts wait for the slowest, and all of them work on each other's tokens.
    """
    decodes, prefill = sum(len(one.decodes) for one in batches), sum(one.prefill_tokens for one in batches)
    own_ms = [_own_ms(speed, batch) for batch in batches]
    duration_ms, work_ms = speed.step_ms + max(own_ms), sum(own_ms)
    if experts := speed.experts:
        duration_ms += experts.read_ms * (1 - (1 - experts.share) ** (decodes + prefill))
        shared_ms = experts.decode_ms * decodes + experts.prefill_ms * prefill
        duration_ms += shared_ms
        work_ms += shared_ms * ranks
    return duration_ms / 1000, work_ms / 1000


def _own_ms(speed: StepTimes, batch: StepBatch) -> float:
    total = speed.decode_ms * len(batch.decodes) + speed.prefill_ms * batch.prefill_tokens
    for attention in speed.attention:
        lengths, window = batch.decodes, attention.window
        read = sum([length if length < window else window for length in lengths] if window else lengths)
        pairs = sum((end - start) * min((start + end) / 2, window or end) for start, end in batch.prefills)
        total += attention.decode_ms * read + attention.prefill_ms * pairs
    return total
