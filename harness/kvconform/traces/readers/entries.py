"""What a reader makes of a row."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec import Struct

from kvconform.support.documents import Document
from kvconform.traces.readers.rows import Row

DEFAULT_OUTPUT_LENGTH = 128
INPUT_NAMES = (
    "input_length",
    "input_tokens",
    "input_len",
    "prompt_len",
    "prompt_tokens",
    "prompt_tokens_count",
)
OUTPUT_NAMES = ("output_length", "output_tokens", "output_len", "completion_tokens", "output_tokens_count")
Api = Literal["completions", "chat", "messages", "responses"]


class CacheScope(NamedTuple):
    """Requests share KV only within one."""

    weights: int
    salt: int

    @property
    def salt_name(self) -> str:
        """A `cache_salt` that keeps it apart from any other."""
        return f"w{self.weights}s{self.salt}" if any(self) else ""


SHARED = CacheScope(0, 0)


class TentativeSession(NamedTuple):
    """A session's name that counts only if another request has it too."""

    name: str


@dataclass(frozen=True, slots=True)
class RequestText:
    """A request as its client sent it."""

    api: Api
    body: Document = field(repr=False)
    reply: Document | str | None = field(default=None, repr=False)
    """An assistant's message in any API, or plain text."""
    is_cut: bool = False
    """The reply ended at the request's limit."""
    earlier: tuple["RequestText", ...] = field(default=(), repr=False)
    """The turns that a `previous_response_id` stands for."""


class Entry(Struct, frozen=True):
    """One request, with its time still in the format's own unit.

    It is copied several times on its way, which is far faster for a Struct than for a dataclass.
    """

    time: float
    input_length: int
    """Beside text, what the row claims, or 0."""
    output_length: int
    block_ids: Sequence[Hashable] = ()
    block_size: int | None = None
    session: Hashable | None = None
    follows: Hashable | None = None
    """The `session` value of the turn before, where a format links turns and does not name sessions."""
    model: str | None = None
    kv_bytes_per_token: int | None = None
    delay: float | None = None
    """In place of a time: that since its session's previous request."""
    absent: tuple[str, ...] = ()
    """Which of "time", "ids" and "output" the row does not state."""
    text: RequestText | None = None
    ticks_per_second: int | None = None
    """Of this time, where the row tells more than its format does."""
    is_whole: bool = False
    """The row says that it is no mere new turn."""
    adapter: str | None = None
    salt: str | None = None
    scope: CacheScope = SHARED
    logged_length: int | None = None
    cached: int | None = None
    """These two are from the usage that a server gave."""
    other_logged_length: int | None = None
    """A second reading of an ambiguous usage. The one nearer to the prompt's own length holds."""
    call: str | None = None
    """The id of its response, or else of itself."""
    notes: tuple[str, ...] = ()
    """What the user is warned of. Each completes "N requests ..."."""

    def __repr__(self) -> str:
        """Leave out the salt, which is a tenant's secret."""
        return (
            f"Entry(time={self.time}, input_length={self.input_length}, output_length={self.output_length})"
        )


@dataclass(frozen=True)
class TraceFormat:
    name: str
    required: frozenset[str]
    parse: Callable[[Row], Iterator[Entry]]
    block_size: int = 512
    ticks_per_second: int = 1
    ids: str = "none"
    """Which blocks have an id: "all", only "complete" ones, or "none"."""
    live: bool = False
    """A server appends to it, so its last line may be half written."""
    holds_text: bool = False
    is_of_calls: bool = False
    """Its rows are what a gateway or a server logged."""
