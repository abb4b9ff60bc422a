"""What an engine did with some traffic. The served and the simulated driver both return this."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from kvconform.errors import BeyondLimit, HarnessFailure
from kvconform.flags.masking import quoted
from kvconform.layout import Layout
from kvconform.traces.trace import Trace
from kvconform.weightless.protocol import EngineTotals, RequestResult


class ObservationPart(Enum):
    """A part of an observation that a driver may be unable to measure."""

    END = auto()
    """The state of the requests and the engines after the last request."""
    HITS = auto()
    """Each request's hit."""
    HITS_BY_TIER = auto()
    """Which part of each hit is local, and which is external."""
    STARTS = auto()
    """The prompt and the hit with which each request reached the model."""
    COUNTERS = auto()
    """By how much this traffic, and no other, moved the engine's counters."""
    KV = auto()
    """The shadow KV's check of each request."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Observation:
    """A result for each request and totals for each engine, with the reason for each part that is missing."""

    layout: Layout
    requests: list[RequestResult]
    """In the order of sending."""
    engines: list[EngineTotals]
    per_request: list[int]
    """The hit of each request that goes into the record. It is in the same order."""
    unmeasured: Mapping[ObservationPart, Exception] = field(default_factory=dict)
    """The class of each reason, from errors.py, says whose fault it is."""
    fault: str | None = None
    """The crash or the stall that ended the run early."""
    prefill_requests: list[RequestResult] = field(default_factory=list)
    """With prefill/decode disaggregation: the same requests, in the prefill pool."""

    sent: Trace | None = None
    """The traffic that `RequestResult.index` refers to. A probe that no invariant judges has none."""
    traffic_name: str = "its requests"
    run_name: str = ""
    """What tells this run from the other runs of its case, such as its seed."""
    warmup: int = 0
    """So many requests were sent first, and count in no metric."""
    is_sequential: bool = False
    """Each request was sent after the one before had ended, and after all copies to a tier."""
    has_injected_faults: bool = False
    had_other_traffic: bool = False
    is_layout_assumed: bool = False
    """The engine may have KV cache groups that `layout` lacks."""
    tier_counts_the_last_token: bool = False
    """Its KV connector reports a prompt that it supplied in full as fully cached."""

    pass_name: str = ""
    """The part of each request's id by which a server's logs are searched."""
    salt: str = ""
    prompt_ids: list[list[int] | None] = field(default_factory=list)
    """The tokens that a server made of each chat request, where it tells."""

    def require(self, *parts: ObservationPart) -> None:
        """Raise the reason of the first of these parts that was not measured."""
        for part in parts:
            if part in self.unmeasured:
                raise self.unmeasured[part]

    @property
    def trace(self) -> Trace:
        assert self.sent is not None
        return self.sent

    @property
    def all_requests(self) -> list[RequestResult]:
        return [*self.prefill_requests, *self.requests]

    @property
    def prefilled_requests(self) -> list[RequestResult]:
        """The requests whose hits spared a prefill."""
        return self.prefill_requests or self.requests

    @property
    def counted_hits(self) -> dict[int, int]:
        """The hits after the warm-up, by each request's place in the traffic and in that order."""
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
        """What each lookup in the tier found. It is empty unless the engine tells that of every request."""
        found = [one.found_in_tier for one in self.requests if one.found_in_tier is not None]
        return found if len(found) == len(self.requests) else []

    @property
    def counters(self) -> dict[str, int]:
        """How much each counter grew, over all engines. One that they lack is absent."""
        total: Counter[str] = Counter()
        for engine in self.engines:
            total.update(engine.counters)
        return dict(total)


def local_hit(request: RequestResult) -> int:
    return (request.reported_hit or 0) - (request.external_hit or 0)


def why_kv_is_unchecked(unfollowed: str | None, stopped_by: str | None) -> Exception | None:
    """Return the reason for Part.KV, from what the worker never follows and from what stopped it."""
    if unfollowed:
        return BeyondLimit(f"the shadow KV does not follow {unfollowed}")
    return (
        HarnessFailure(f"the shadow KV stopped judging, as {quoted(stopped_by, ())}") if stopped_by else None
    )
