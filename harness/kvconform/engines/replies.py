"""The token counts and the timings that an engine's reply to one request gives."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kvconform.connectors.base import HitsBySource


def token_digest(tokens: Sequence[int]) -> int:
    """Return a hash of token ids, which stands for them where a case has too many to keep."""
    return hash(tuple(tokens))


@dataclass(frozen=True)
class Reply:
    """The token usage that a server reported for one request."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int | None
    """The reported hit, or None if the usage has no details. Older releases also omit them for no hit."""
    hits_by_source: HitsBySource | None = None
    """The hit in vLLM's GPU cache and in the KV connector, where they are known separately."""
    prompt_ids: list[int] | None = field(default=None, repr=False)
    """The tokens that the server rendered a chat request into, if it reports them."""
    prompt_digest: int | None = None
    """The `token_digest` of a completion request's text prompt, if the server reports its tokens."""

    @property
    def hit(self) -> int:
        return self.cached_tokens or 0

    @property
    def local_hit(self) -> int:
        """The tokens that hit in vLLM's GPU cache.

        The split by source is used only if the connector had a hit, because older LMCache releases report no
        local hit when they find nothing themselves.
        """
        return self.hits_by_source.local if self.hits_by_source and self.hits_by_source.external else self.hit


@dataclass(frozen=True)
class TimedReply:
    """A streamed reply with its timings, in seconds from the start of a replay."""

    due: float
    sent: float
    first_token_at: float
    last_token_at: float
    ended: float
    reply: Reply
