"""The results of a case under load, as a run record stores them. All times are modelled."""

from typing import Annotated

from msgspec import Meta

from kvconform.load import Load
from kvconform.support.documents import Amount, Count, StoredStruct
from kvconform.weightless.protocol import StepTimes

Seconds = Annotated[float, Meta(gt=0)]


class DecodePool(StoredStruct, frozen=True):
    """The hits of the decode replicas under prefill/decode (P/D) disaggregation.

    The run's other hit counts are then those of the prefill replicas.
    """

    hit_tokens: Amount
    pulled_tokens: Amount
    cached_tokens: Amount
    """The sum of `cached_tokens` in the usage that the decode replicas report."""


class LoadMetrics(StoredStruct, frozen=True):
    """The metrics of one simulated run of a load, with one seed."""

    seed: Amount
    requests: Count
    prompt_tokens: Count
    hit_tokens: Amount
    output_tokens: Amount
    recomputed_tokens: Amount
    """The tokens computed again after preemptions, plus rejected speculative tokens.

    Unlike the token counts above, this one includes the warm-up.
    """
    preemptions: Amount
    seconds: Seconds
    gpu_seconds: Seconds
    """The time for which the GPUs were busy, summed over all GPUs."""
    first_token_p50_s: Seconds
    first_token_p90_s: Seconds
    is_overloaded: bool
    """True if the queue grew for as long as requests arrived.

    The TTFT percentiles then reflect only the length of the trace.
    """
    tier_hit_tokens: Amount = 0
    """The hit tokens that a KV connector supplied."""
    disk_tokens: Amount = 0
    """The tokens that LMCache read from its disk, including those of the warm-up."""
    decode_pool: DecodePool | None = None
    prefill_tokens: Amount | None = None
    """The prompt tokens that were computed, and all tokens that were computed again after preemptions."""
    gpu_work_seconds: Annotated[float, Meta(ge=0)] | None = None
    """The time that the GPUs spent on tokens, without the fixed cost of each step."""
    has_filled_a_cache: bool | None = None
    """True if an engine used all its blocks.

    Records before version 4 lack this field, `prefill_tokens` and `gpu_work_seconds`.
    """
    users: Count | None = None
    """With `load.users`, the number of users that had a session to send after the warm-up."""
    offered_per_s: Annotated[float, Meta(gt=0)] | None = None
    """Without `load.users`, the rate at which the requests were due. None if all were due at once."""
    is_queue_growing: bool = False
    """True if the queue was still growing when the last requests arrived, even if not since the start."""


class Timeline(StoredStruct, frozen=True):
    """The hit rate, cache usage and queue lengths of one run, sampled at the times in `seconds`."""

    seconds: list[float]
    hit_percent: list[float | None]
    """The hit rate of the prompts sent shortly before each sample, within about 5% of the run."""
    cache_percent: list[float]
    """The share of the KV cache that running requests hold."""
    running: list[Amount]
    waiting: list[Amount]


class SentRequests(StoredStruct, frozen=True):
    """The requests after the warm-up, in the same order as the case's hits."""

    places: list[Amount] = []
    """Each request's index in the case's source, counted from 0."""
    seconds: list[float] = []
    prompts: list[Count] = []
    copies: list[Amount] = []
    """With `load.scale`, the copy of the source that each request belongs to, counted from 0."""
    engines: list[Amount] = []
    """With several replicas or ranks, the one that prefilled each request, counted from 0."""

    @property
    def origins(self) -> list[tuple[int, int]]:
        """Each request's index in the source and its copy, which together identify it."""
        return list(zip(self.places, self.copies or [0] * len(self.places), strict=False))


class UserLoad(StoredStruct, frozen=True):
    """A description of a load that uses the user's log or deployment file."""

    model: str
    tp: Count
    kv_type: str
    cache_origin: str | None
    guess_end: str | None
    """Which end of a guessed range of cache sizes the case has, or None if the size is no guess."""
    tier: str | None
    """The name of the deployment's KV connector, if it has one."""
    is_logged: bool
    stretch: tuple[Count, Count] | None
    """The first and the last request of the time window, counted from 1, or None for the whole log."""


class LoadRecord(StoredStruct, frozen=True):
    """The settings and the results of a case under load."""

    settings: Load
    speed: StepTimes
    gpus: Count
    runs: Annotated[list[LoadMetrics], Meta(min_length=1)]
    """The metrics of each seed. The case's hits and the timeline are those of the first seed."""
    timeline: Timeline
    sent: SentRequests = SentRequests()
