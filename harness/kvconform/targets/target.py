"""The system under test, as the checks see it."""

from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import Protocol

from kvconform.estimates.layout import Layout, TierLayout
from kvconform.support.documents import Document, Scalar
from kvconform.targets.metrics import Metrics
from kvconform.targets.observation import Reply, TierHits, Timed
from kvconform.traces.trace import Trace

_START_IT_OURSELVES = "Gate the same release with --vllm, and --lmcache if it has one."


class Capability(Enum):
    """What a check may need of a target. Each value says what it means to lack it, and gives the fix."""

    PREFIX_CACHING = "prefix caching is off", "Start vLLM with --enable-prefix-caching."
    RESET = "a reset would empty the cache for everyone", "Give --allow-reset if that is acceptable."
    RESTART = "the server is not ours to restart", _START_IT_OURSELVES
    DEFAULT_BLOCK_SIZE = "a flag may have set the block size", _START_IT_OURSELVES
    PLAYBACK = "its model writes replies of its own", _START_IT_OURSELVES
    TIER_COUNTERS = "LMCache's counters are out of reach", "Give its HTTP address with --lmcache-url."
    LOOKUP_LOG = "LMCache's lookup log is out of reach", _START_IT_OURSELVES


class Tier(Protocol):
    """A cache behind the engine's own."""

    @property
    def name(self) -> str: ...
    @property
    def layout(self) -> TierLayout: ...
    @property
    def capabilities(self) -> frozenset[Capability]: ...
    @property
    def request_fields(self) -> Document:
        """What a request must hold for its answer to tell the tiers' hits apart."""

    @property
    def options(self) -> str:
        """The options of `kvconform test` that reach this tier."""

    def hits_in(self, answer: Document) -> TierHits | None: ...
    def metrics(self) -> Metrics: ...
    def settle(self) -> None:
        """Wait until it has stored and evicted all that it will."""

    def empty(self) -> None: ...
    def lookups(self, pass_name: str, scratch: Path) -> Trace:
        """What it logged of one pass. Needs LOOKUP_LOG."""


class Target(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def version(self) -> str: ...
    @property
    def layout(self) -> Layout: ...
    @property
    def tiers(self) -> Sequence[Tier]: ...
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

    def complete(self, body: Document, salt: str, request_id: str | None = None) -> Reply: ...
    def answer_to(self, body: Document, salt: str) -> Reply | int:
        """The reply, or the status of a refusal."""

    def replay(
        self, bodies: Sequence[Document], salt: str, due_s: Sequence[float], ids: Sequence[str], at_once: int
    ) -> list[Timed]: ...
    def tokenize(self, prompts: Sequence[tuple[str, bool]]) -> Iterator[list[int]]:
        """Each text comes with its `add_special_tokens`."""

    def metrics(self) -> Metrics: ...
    def reset(self) -> str:
        """Empty the cache, and describe the reply. Needs RESET."""

    def restart(self) -> None:
        """Start the engine anew, in front of the same tiers. Needs RESTART."""
