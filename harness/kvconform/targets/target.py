"""The system under test, as the checks see it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from enum import Enum
from pathlib import Path
from typing import Protocol

from kvconform.deployments.deployment import Deployment
from kvconform.errors import OurFailure, SetupFailure, Unsupported
from kvconform.layout import Layout
from kvconform.records.record import Hook
from kvconform.servers.metrics import Metrics
from kvconform.support.documents import Document, Scalar
from kvconform.targets.events.stream import EventStream
from kvconform.targets.replies import Reply, Timed
from kvconform.tiers.tier import Tier

_START_IT_OURSELVES = "Gate the same release with --vllm, and --lmcache if it has one."


class Capability(Enum):
    """What a check may need of a target. Each value says what it means to lack it, and gives the fix."""

    PREFIX_CACHING = "prefix caching is off", "Start vLLM with --enable-prefix-caching."
    RESET = "a reset would empty the cache for everyone", "Give --allow-reset if that is acceptable."
    RESTART = "the server is not ours to restart", _START_IT_OURSELVES
    DEFAULT_BLOCK_SIZE = "a flag may have set the block size", _START_IT_OURSELVES
    PLAYBACK = "its model writes replies of its own", _START_IT_OURSELVES
    TIER_COUNTERS = "LMCache's counters are out of reach", "Give its HTTP address with --lmcache-url."
    EVENTS = "its KV events are out of reach", _START_IT_OURSELVES
    ADAPTERS = "it cannot load kvconform's adapters", _START_IT_OURSELVES
    LOOKUP_LOG = "LMCache's lookup log is out of reach", _START_IT_OURSELVES


class Target(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def version(self) -> str: ...
    @property
    def layout(self) -> Layout: ...
    @property
    def tier(self) -> Tier | None: ...
    @property
    def started_as(self) -> Deployment | None:
        """With every flag that it was given. None for someone else's."""

    @property
    def capabilities(self) -> frozenset[Capability]: ...
    @property
    def is_ours(self) -> bool:
        """We started it, so nothing else uses it, and it must be able to do all that the checks ask."""

    @property
    def weightless(self) -> bool: ...
    @property
    def log(self) -> Path | None: ...
    @property
    def flags(self) -> Sequence[str]:
        """The user's flags that it runs with. These three hold no path or secret."""

    @property
    def settings(self) -> Mapping[str, Scalar]: ...
    @property
    def notes(self) -> Sequence[str]: ...
    @property
    def hooks(self) -> Sequence[Hook]: ...
    @property
    def unfollowed(self) -> str | None:
        """What its worker has that the shadow KV does not follow."""

    @property
    def events(self) -> EventStream | None: ...

    def complete(self, body: Document, salt: str | None, request_id: str | None = None) -> Reply: ...
    def answer_to(self, body: Document, salt: str) -> Reply | int:
        """The reply, or the status of a refusal."""

    def replay(
        self, bodies: Sequence[Document], salt: str, due_s: Sequence[float], ids: Sequence[str], at_once: int
    ) -> list[Timed]: ...
    def abort(self, bodies: Sequence[Document], salt: str, after_tokens: int) -> None:
        """Send all at once. After this many tokens hang up on those that wait, and later on the rest."""

    def adapter(self, name: str, weights: str) -> AbstractContextManager[None]:
        """Keeps an adapter loaded. Equal `weights` stand for the same files. Needs ADAPTERS."""

    def tokenize(self, prompts: Sequence[tuple[str, bool]]) -> Iterator[list[int]]:
        """Each text comes with its `add_special_tokens`."""

    def metrics(self) -> Metrics: ...
    def reset(self, with_tiers: bool = False) -> str:
        """Empty vLLM's own cache, and describe the reply. Needs RESET."""

    def restart(self) -> None:
        """Start the engine anew, in front of the same tiers. Needs RESTART."""


def lacking(target: Target, reason: str, fix: str) -> Exception:
    """A server of ours was started with all that it needs, so there this is a failure and not a skip."""
    return SetupFailure(f"{target.name}: {reason}") if target.is_ours else Unsupported(f"{reason}. {fix}")


def out_of_reach(target: Target, reason: str, fix: str) -> Exception:
    """For what only kvconform has use for. A release that moves it has broken no rule."""
    return OurFailure(f"on {target.name}, {reason}") if target.is_ours else Unsupported(f"{reason}. {fix}")
