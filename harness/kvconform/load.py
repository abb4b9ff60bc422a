"""A case's `load` key."""

from typing import Literal, get_args

from msgspec import to_builtins

from kvconform.support.documents import Document, StoredStruct
from kvconform.weightless.protocol import Hostile, Routing

ALL_HOSTILE: tuple[Hostile, ...] = get_args(Hostile)


class StatedStepTimes(StoredStruct, frozen=True, omit_defaults=True):
    """Each takes the place of all that the default has for it."""

    step_ms: float | None = None
    decode_ms: float | None = None
    prefill_ms: float | None = None
    tier_gb_s: float | None = None
    disk_gb_s: float | None = None
    peer_gb_s: float | None = None


class Load(StoredStruct, frozen=True):
    users: int | None = None
    """Sessions at once. Without them, requests come at the trace's own times."""
    speedup: float = 1
    think_s: float | None = None
    max_requests: int | None = None
    warmup: int = 0
    """So many requests are sent first, and count in no figure."""
    replies: Literal["reused", "unused"] = "unused"
    replicas: int = 1
    prefill_replicas: int = 0
    """With any, they compute the prompts, and `replicas` only decode."""
    hostile: tuple[Hostile, ...] = ()
    routing: Routing | None = None
    speed: StatedStepTimes = StatedStepTimes()

    def as_document(self) -> Document:
        """As a case file states it."""
        return {
            key: value
            for key, value in to_builtins(self).items()
            if value or (key == "think_s" and value is not None)
        }
