"""A case under load, as the run record has it. Every time in it is modelled."""

from typing import Annotated

from msgspec import Meta

from kvconform.load import Load
from kvconform.support.documents import Amount, Count, StoredStruct
from kvconform.weightless.protocol import StepTimes

Seconds = Annotated[float, Meta(gt=0)]


class DecodePool(StoredStruct, frozen=True):
    """Where prefill and decode are split. A run's other hits are then the prefill pool's."""

    hit_tokens: Amount
    pulled_tokens: Amount
    cached_tokens: Amount
    """As its usage has them."""


class LoadMetrics(StoredStruct, frozen=True):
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
    """For how long the GPUs were busy, summed over them."""
    first_token_p50_s: Seconds
    first_token_p90_s: Seconds
    is_overloaded: bool
    """The queue grew for as long as requests came, so those two times tell only how long the trace is."""
    tier_hit_tokens: Amount = 0
    """The part of the hits that a tier gave."""
    disk_tokens: Amount = 0
    """What LMCache read from its disk, also in the warm-up."""
    decode_pool: DecodePool | None = None
    prefill_tokens: Amount | None = None
    """The prompt tokens that were computed, and all tokens that were computed again after preemptions."""
    gpu_work_seconds: Annotated[float, Meta(ge=0)] | None = None
    """The time that the GPUs spent on tokens, without the fixed cost of each step."""
    has_filled_a_cache: bool | None = None
    """Whether an engine used all its blocks. Records before version 4 lack these three fields."""


class Timeline(StoredStruct, frozen=True):
    seconds: list[float]
    hit_percent: list[float | None]
    """Of the prompts that were sent in about the twentieth of the run up to then."""
    cache_percent: list[float]
    """What running requests hold."""
    running: list[Amount]
    waiting: list[Amount]


class SentRequests(StoredStruct, frozen=True):
    """The requests that count, in the order of the case's hits."""

    places: list[Amount] = []
    """In the source, from 0."""
    seconds: list[float] = []
    prompts: list[Count] = []


class UserLoad(StoredStruct, frozen=True):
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


class LoadRecord(StoredStruct, frozen=True):
    settings: Load
    speed: StepTimes
    gpus: Count
    runs: Annotated[list[LoadMetrics], Meta(min_length=1)]
    """The case's hits and the timeline are the first one's."""
    timeline: Timeline
    sent: SentRequests = SentRequests()
