"""What an engine says of one request."""

from dataclasses import dataclass, field

from kvconform.connectors.base import HitsBySource


@dataclass(frozen=True)
class Reply:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int | None
    """None where the usage has no details, which older releases also say for no hit."""
    by_tier: HitsBySource | None = None
    prompt_ids: list[int] | None = field(default=None, repr=False)
    """What the server made of a chat request, where it tells."""

    @property
    def hit(self) -> int:
        return self.cached_tokens or 0

    @property
    def own_hit(self) -> int:
        """In vLLM's own cache. Where they find nothing, older releases of LMCache say that it had none."""
        return self.by_tier.local if self.by_tier and self.by_tier.external else self.hit


@dataclass(frozen=True)
class TimedReply:
    """Seconds from the start of a replay."""

    due: float
    sent: float
    first_token: float
    last_token: float
    ended: float
    reply: Reply
