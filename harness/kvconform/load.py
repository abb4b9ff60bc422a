"""The `load` key of a case file, which describes concurrent traffic to simulate on a virtual clock."""

from typing import Literal, get_args

from msgspec import to_builtins
from msgspec.structs import replace

from kvconform.support.documents import Document, StoredStruct
from kvconform.weightless.protocol import FOLLOWS_KV_EVENTS, FaultKind, RouterSettings, Routing

ALL_FAULTS: tuple[FaultKind, ...] = get_args(FaultKind)
"""Every kind of fault that fault injection supports."""


class StatedStepTimes(StoredStruct, frozen=True, omit_defaults=True):
    """The step times and bandwidths in `load.speed`. Each one fully replaces the modelled default."""

    step_ms: float | None = None
    decode_ms: float | None = None
    prefill_ms: float | None = None
    tier_gb_s: float | None = None
    disk_gb_s: float | None = None
    peer_gb_s: float | None = None


class Load(StoredStruct, frozen=True):
    """How a simulated case's requests overlap, and how they are spread over replicas."""

    users: int | None = None
    """The number of concurrent sessions. With None, requests arrive at the trace's timestamps."""
    speedup: float = 1
    think_s: float | None = None
    max_requests: int | None = None
    warmup: int = 0
    """The number of requests that are sent first to fill the caches, and that the metrics leave out."""
    replies: Literal["reused", "unused"] = "unused"
    replicas: int = 1
    prefill_replicas: int = 0
    """The size of the prefill pool in prefill/decode disaggregation. If it is above 0, `replicas` only
    decode."""
    hostile: tuple[FaultKind, ...] = ()
    """The faults to inject."""
    routing: Routing | None = None
    speed: StatedStepTimes = StatedStepTimes()
    scale: float = 1
    """The multiple of the source's users. The other keys describe the load at a scale of 1."""
    router: RouterSettings | None = None
    shared_tier: bool = False
    """Whether all replicas use one LMCache server, or one folder for vLLM's filesystem tier."""
    draft_acceptance: float | None = None
    """The share of speculative tokens that are accepted. With None, it is half of a step's, rounded down."""

    @property
    def needs_kv_events(self) -> bool:
        return self.routing in FOLLOWS_KV_EVENTS and (not self.router or self.router.kv_events)

    def at_scale(self) -> "Load":
        """Return the load that sends the scaled trace, in which each count is multiplied by `scale`."""

        def scaled(count: int | None) -> int | None:
            return count and max(round(count * self.scale), 1)

        return replace(
            self,
            scale=1,
            users=scaled(self.users),
            max_requests=scaled(self.max_requests),
            warmup=scaled(self.warmup) or 0,
        )

    def as_document(self) -> Document:
        """Return the load as it is written in a case file."""
        return {
            key: value
            for key, value in to_builtins(self).items()
            if (value or (key in ("think_s", "draft_acceptance") and value is not None))
            and (key, value) != ("scale", 1)
        }
