"""One pass of requests, with all that the engine said about it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from kvconform.targets.logs import EngineLog, RequestId
from kvconform.targets.replies import Reply

T = TypeVar("T")


@dataclass(frozen=True)
class Observation:
    name: str
    """Part of each request's id, by which the logs are searched."""
    salt: str = field(repr=False)
    replies: list[Reply] = field(repr=False)
    counters: Mapping[str, int]
    """How much each grew. One that the server lacks is absent."""
    log: EngineLog = field(repr=False)
    had_other_traffic: bool

    @property
    def per_request(self) -> list[int]:
        """Each request's `cached_tokens`."""
        return [reply.hit for reply in self.replies]

    @property
    def hit_tokens(self) -> int:
        return sum(self.per_request)

    @property
    def prompt_tokens(self) -> int:
        return sum(reply.prompt_tokens for reply in self.replies)

    @property
    def token_counts(self) -> list[tuple[int, int]]:
        """Each request's prompt and completion tokens."""
        return [(reply.prompt_tokens, reply.completion_tokens) for reply in self.replies]

    @property
    def prompts_and_hits(self) -> list[tuple[int, int]]:
        """Each request's prompt tokens and hit, as its usage has them."""
        return [(reply.prompt_tokens, reply.hit) for reply in self.replies]

    @property
    def first_starts(self) -> list[tuple[int, int] | None]:
        """Each request's prompt tokens and hit, as the log has them for its first start."""
        logged = self.by_request(self.log.starts)
        return [(starts[0].prompt_tokens, starts[0].computed_tokens) if starts else None for starts in logged]

    @property
    def reports_hits(self) -> bool:
        """Null details mean no hit only if some reply has details, or the counters saw no hit either."""
        counted = self.counters.get("hits", 1) + self.counters.get("external_hits", 0)
        return not counted or any(reply.cached_tokens is not None for reply in self.replies)

    @property
    def reports_tiers(self) -> bool:
        return all(reply.by_tier for reply in self.replies)

    @property
    def local(self) -> list[int]:
        return [reply.own_hit for reply in self.replies if reply.by_tier]

    @property
    def external(self) -> list[int]:
        return [reply.by_tier.external for reply in self.replies if reply.by_tier]

    def usage_as_counters(self, prefix_caching: bool) -> dict[str, int]:
        """The sums of the usage, by the prefix-cache counter that should grow by each."""
        return {"queries": self.prompt_tokens if prefix_caching else 0, "hits": self.hit_tokens}

    def by_request(self, logged: Mapping[RequestId, T]) -> list[T | None]:
        """What a part of the log says about each request, in the order of sending."""
        found = {str(key).partition(self.name)[2].partition("-")[0]: value for key, value in logged.items()}
        return [found.get(request_id("", index)) for index in range(len(self.replies))]


def request_id(pass_name: str, index: int) -> str:
    return f"{pass_name}n{index}"
