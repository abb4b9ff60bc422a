"""A case under load, as the run record has it. Every time in it is modelled."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Annotated

from msgspec import Meta

from kvconform.load import Load, Speed
from kvconform.support.documents import Amount, Count, Stored

Seconds = Annotated[float, Meta(gt=0)]


class DecodePool(Stored, frozen=True):
    """Where prefill and decode are split. A run's other hits are then the prefill pool's."""

    hit_tokens: Amount
    pulled_tokens: Amount
    cached_tokens: Amount
    """As its usage has them."""


class LoadFigures(Stored, frozen=True):
    """Of the run with one seed."""

    seed: Amount
    requests: Count
    prompt_tokens: Count
    hit_tokens: Amount
    output_tokens: Amount
    recomputed_tokens: Amount
    """Computed again after preemptions, or as rejected drafts. It alone counts the warm-up too."""
    preemptions: Amount
    seconds: Seconds
    gpu_seconds: Seconds
    """In steps, summed over the GPUs."""
    first_token_p50_s: Seconds
    first_token_p90_s: Seconds
    is_overloaded: bool
    """The queue grew for as long as requests came, so those two times tell only how long the trace is."""
    tier_hit_tokens: Amount = 0
    """The part of the hits that a tier gave."""
    disk_tokens: Amount = 0
    """What LMCache read from its disk, also in the warm-up."""
    decode_pool: DecodePool | None = None

    @property
    def gpu_seconds_per_token(self) -> float:
        """Under `max_requests`, two runs may not send the same ones."""
        return self.gpu_seconds / (self.prompt_tokens + self.output_tokens)


class Timeline(Stored, frozen=True):
    seconds: list[float]
    hit_percent: list[float | None]
    """Of the prompts that were sent in about the twentieth of the run up to then."""
    cache_percent: list[float]
    """What running requests hold."""
    running: list[Amount]
    waiting: list[Amount]


class Sent(Stored, frozen=True):
    """The requests that count, in the order of the case's hits."""

    places: list[Amount] = []
    """In the source, from 0."""
    seconds: list[float] = []
    prompts: list[Count] = []


class Own(Stored, frozen=True):
    """What marks a load as a team's own: it has the team's log, or its deployment file."""

    model: str
    tp: Count
    kv_type: str
    cache_origin: str | None
    guess_end: str | None
    tier: str | None
    is_logged: bool
    stretch: tuple[Count, Count] | None
    """The first and the last request, counted from 1. None for the whole log."""


class LoadRecord(Stored, frozen=True):
    settings: Load
    speed: Speed
    gpus: Count
    runs: Annotated[list[LoadFigures], Meta(min_length=1)]
    """The case's hits and the timeline are the first one's."""
    timeline: Timeline
    sent: Sent = Sent()

    @property
    def is_overloaded(self) -> bool:
        return any(run.is_overloaded for run in self.runs)

    def mean(self, figure: Callable[[LoadFigures], float]) -> float:
        return fmean(map(figure, self.runs))


@dataclass(frozen=True)
class Shift:
    """How one figure moved between two sides, over the seeds that both ran."""

    percent: float
    noise: float | None
    """In percent: the widest range over the seeds, of either side or of their ratio. None with one seed."""

    @property
    def least(self) -> float:
        return self.percent - (self.noise or 0)

    @property
    def is_beyond_noise(self) -> bool:
        return abs(self.percent) > (self.noise or 0)


def shift(old: LoadRecord, new: LoadRecord, figure: Callable[[LoadFigures], float]) -> Shift:
    pairs = [(figure(was), figure(now)) for was, now in zip(old.runs, new.runs, strict=False)]
    was, now = zip(*pairs, strict=True)
    ratios = [after / before for before, after in pairs]
    ranges = [100 * (max(values) - min(values)) / fmean(values) for values in (was, now, ratios)]
    # Rounded, so that a change of just the tolerance is not taken to be over it.
    return Shift(round(100 * (fmean(now) / fmean(was) - 1), 6), max(ranges) if len(pairs) > 1 else None)
