"""A case's `load` key, and the step times that it runs at."""

from typing import Literal, get_args

from msgspec import to_builtins

from kvconform.support.documents import Document, Stored

Routing = Literal["round_robin", "least_loaded", "session", "prefix"]

Hostile = Literal["slow_copies", "failed_loads", "aborts", "resets"]
ALL_HOSTILE: tuple[Hostile, ...] = get_args(Hostile)


class StatedSpeed(Stored, frozen=True, omit_defaults=True):
    """Each takes the place of all that the default has for it."""

    step_ms: float | None = None
    decode_ms: float | None = None
    prefill_ms: float | None = None
    tier_gb_s: float | None = None
    disk_gb_s: float | None = None
    peer_gb_s: float | None = None


class Load(Stored, frozen=True):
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
    speed: StatedSpeed = StatedSpeed()

    def as_document(self) -> Document:
        """As a case file states it."""
        return {
            key: value
            for key, value in to_builtins(self).items()
            if value or (key == "think_s" and value is not None)
        }


class Attention(Stored, frozen=True):
    """The time that grows with the context, in the layers that have one window."""

    window: int | None
    decode_ms: float
    """For each token that a decoding request looks back on."""
    prefill_ms: float
    """For each pair of a prefilled token and one that it looks back on."""


class Experts(Stored, frozen=True):
    read_ms: float
    """To read them all. A step reads those that any of its tokens chooses."""
    share: float
    """Of them, for one token."""
    decode_ms: float
    prefill_ms: float
    """These two count the tokens of all data-parallel ranks."""


class Speed(Stored, frozen=True):
    """A step's modelled time is the sum of these terms."""

    step_ms: float
    decode_ms: float
    """For each decoding request."""
    prefill_ms: float
    """For each prefilled token, and each draft."""
    attention: tuple[Attention, ...] = ()
    experts: Experts | None = None
    tier_gb_s: float = 25
    disk_gb_s: float = 3
    peer_gb_s: float = 40
    """For each GPU: to or from a CPU tier, from a disk, and from the prefill pool."""
