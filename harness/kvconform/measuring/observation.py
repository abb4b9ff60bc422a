"""Defines `Observation`, the record of what an engine did with some traffic, which both drivers return."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from kvconform.errors import BeyondLimit, HarnessFailure
from kvconform.flags.masking import mask_server_message
from kvconform.layout import Layout
from kvconform.traces.trace import Trace
from kvconform.weightless.protocol import EngineTotals, RequestResult


class ObservationPart(Enum):
    """A part of an observation that a driver may be unable to measure."""

    END = auto()
    """The state of the requests and the engines after the last request."""
    HITS = auto()
    """Each request's hit."""
    HITS_BY_SOURCE = auto()
    """The split of each hit into local tokens and tokens that came through a KV connector."""
    STARTS = auto()
    """The prompt length and the hit with which the scheduler started each request."""
    COUNTERS = auto()
    """The growth of the engine's counters that was caused by this traffic alone."""
    KV = auto()
    """The shadow KV's check of each request."""
    PREEMPTIONS = auto()
    """Whether each preemption returned blocks to the pool."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Observation:
    """What an engine did with some traffic: a result for each request, and totals for each engine.

    `unmeasured` has the reason for each part that the driver could not measure.
    """

    layout: Layout
    requests: list[RequestResult]
    """The result of each request, in the order of sending."""
    engines: list[EngineTotals]
    per_request: list[int]
    """The hit tokens of each request, in the order of sending. The run record stores these."""
    unmeasured: Mapping[ObservationPart, Exception] = field(default_factory=dict)
    """The error for each part that was not measured. Its class, from errors.py, says who is at fault."""
    fault: str | None = None
    """The crash or the stall that ended the run early."""
    prefill_requests: list[RequestResult] = field(default_factory=list)
    """With prefill/decode disaggregation: the same requests, in the prefill pool."""

    sent_trace: Trace | None = None
    """The traffic that `RequestResult.index` refers to. None for a probe that no invariant checks."""
    traffic_name: str = "its requests"
    """The words with which a violation's message refers to this traffic."""
    run_name: str = ""
    """A label that distinguishes this run from the other runs of its case, such as "seed 2"."""
    warmup: int = 0
    """The number of warm-up requests, which were sent first and count in no metric."""
    is_sequential: bool = False
    """True if each request was sent only after the previous one, and its KV connector copies, had ended."""
    is_tier_shared: bool = False
    """True if several replicas store into one tier, and so evict each other's chunks."""
    has_injected_faults: bool = False
    had_other_traffic: bool = False
    is_layout_assumed: bool = False
    """True if the engine may have KV cache groups that `layout` lacks."""
    connector_counts_the_last_token: bool = False
    """True if the KV connector counts the last token as cached when it supplies a whole prompt."""

    pass_name: str = ""
    """The prefix of this pass's request ids, by which its requests are found in a server's logs."""
    salt: str = ""
    prompt_ids: list[list[int] | None] = field(default_factory=list)
    """The token ids that the server rendered for each chat request, or None if it does not report them."""
    prompt_digests: list[int | None] = field(default_factory=list)
    """Each reply's `prompt_digest`."""

    def require(self, *parts: ObservationPart) -> None:
        """Raise the error of the first of these parts that was not measured, if there is one."""
        for part in parts:
            if part in self.unmeasured:
                raise self.unmeasured[part]

    @property
    def trace(self) -> Trace:
        assert self.sent_trace is not None
        return self.sent_trace

    @property
    def has_a_predictable_tier(self) -> bool:
        """True if there is a tier, and neither a setting nor a request tells it to leave some KV out."""
        tier = self.layout.cache_tier
        return bool(tier and not tier.selective_setting) and self.trace.transfer_params is None

    @property
    def all_requests(self) -> list[RequestResult]:
        return [*self.prefill_requests, *self.requests]

    @property
    def prefilled_requests(self) -> list[RequestResult]:
        """The requests whose hits saved prefill work. With P/D disaggregation, the prefill pool's."""
        return self.prefill_requests or self.requests

    @property
    def counted_hits(self) -> dict[int, int]:
        """The hit of each request after the warm-up, keyed and sorted by its index in the traffic."""
        indices = (request.index for request in self.requests[self.warmup :])
        return dict(sorted(zip(indices, self.per_request[self.warmup :], strict=True)))

    @property
    def hit_tokens(self) -> int:
        return sum(self.per_request)

    @property
    def local(self) -> list[int]:
        """The part of each reported hit that came from the GPU's cache."""
        # An external hit above the whole hit is a fault, which counters_add_up reports.
        return [max(local_hit(request), 0) for request in self.prefilled_requests]

    @property
    def found_in_tier(self) -> list[int]:
        """The tokens that each request's KV connector lookup found. Empty unless all requests report them."""
        found = [request.found_in_tier for request in self.requests if request.found_in_tier is not None]
        return found if len(found) == len(self.requests) else []

    @property
    def counters(self) -> dict[str, int]:
        """The growth of each counter, summed over all engines. A counter that no engine has is absent."""
        total: Counter[str] = Counter()
        for engine in self.engines:
            total.update(engine.counters)
        return dict(total)


def local_hit(request: RequestResult) -> int:
    """Return the tokens of a request's reported hit that came from the GPU's cache."""
    return (request.reported_hit or 0) - (request.external_hit or 0)


def why_kv_is_unchecked(unfollowed: str | None, stopped_by: str | None) -> Exception | None:
    """Return the error that says why the shadow KV did not check a run, or None if it did.

    `unfollowed` names a feature of the worker that the shadow KV does not support. `stopped_by` is the reason
    why it stopped during the run.
    """
    if unfollowed:
        return BeyondLimit(
            f"KV contents were not checked, because the shadow KV does not follow {unfollowed}"
        )
    if stopped_by:
        return HarnessFailure(
            f"the shadow KV stopped checking KV contents, because {mask_server_message(stopped_by, ())}"
        )
    return None
