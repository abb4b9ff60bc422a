"""The types that trace readers produce from rows, and the description of a trace format."""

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
    """A numbered model or adapter together with a numbered salt. Requests share KV only within one scope."""

    weights: int
    salt: int

    @property
    def salt_name(self) -> str:
        """A `cache_salt` that separates this scope from every other. It is empty for the default scope."""
        return f"w{self.weights}s{self.salt}" if any(self) else ""


SHARED = CacheScope(0, 0)


class TentativeSession(NamedTuple):
    """A session id that counts only if another request has it too, because a gateway may have made it up."""

    name: str


@dataclass(frozen=True, slots=True)
class RequestText:
    """The content of a request as its client sent it, with the logged reply if there is one."""

    api: Api
    body: Document = field(repr=False)
    reply: Document | str | None = field(default=None, repr=False)
    """The reply, as an assistant message of any API or as plain text."""
    hit_token_limit: bool = False
    """True if the reply stopped at the request's token limit."""
    earlier_turns: tuple["RequestText", ...] = field(default=(), repr=False)
    """The earlier turns that the request's `previous_response_id` refers to, oldest first."""


class Entry(Struct, frozen=True):
    """One request as read from a row, with its time still in the trace format's unit.

    An entry is copied several times while it is read, which is far faster for a Struct than for a dataclass.
    """

    time: float
    input_length: int
    """The prompt's length in tokens. For a row with text, this is the length that the row claims, or 0."""
    output_length: int
    block_ids: Sequence[Hashable] = ()
    block_size: int | None = None
    session: Hashable | None = None
    parent_session: Hashable | None = None
    """The `session` value of the parent turn, in a format that links turns instead of naming sessions."""
    model: str | None = None
    kv_bytes_per_token: int | None = None
    delay: float | None = None
    """The time since the session's previous request, for a row that has no timestamp."""
    absent: tuple[str, ...] = ()
    """The values that the row lacks, out of "time", "ids" and "output"."""
    text: RequestText | None = None
    ticks_per_second: int | None = None
    """The unit of `time`, if the row determines it and the format's default does not apply."""
    is_whole_prompt: bool = False
    """True if the row is marked as a whole prompt, and so is not only a session's new turn."""
    adapter: str | None = None
    salt: str | None = None
    scope: CacheScope = SHARED
    logged_length: int | None = None
    """The prompt tokens in the usage that the server reported."""
    logged_hit: int | None = None
    """The cached tokens in the usage that the server reported."""
    other_logged_length: int | None = None
    """A second reading of an ambiguous usage. The reading nearer to the tokenized length is used."""
    call_id: str | None = None
    """The id of the logged response, or else the id of the request."""
    transfer_params: str = ""
    notes: tuple[str, ...] = ()
    """Warnings about this request. Each completes the sentence "N requests ..."."""

    def __repr__(self) -> str:
        """Return the time and lengths only, because the salt is a tenant's secret."""
        return (
            f"Entry(time={self.time}, input_length={self.input_length}, output_length={self.output_length})"
        )


@dataclass(frozen=True)
class TraceFormat:
    """A trace format: the fields that identify it, its row parser, its block size and its time unit."""

    name: str
    required: frozenset[str]
    parse: Callable[[Row], Iterator[Entry]]
    block_size: int = 512
    ticks_per_second: int = 1
    ids: str = "none"
    """The blocks that have an id: "all", only the "complete" blocks, or "none"."""
    may_be_growing: bool = False
    """True if a running server appends to such files, so that the last line may be half written."""
    holds_text: bool = False
    is_call_log: bool = False
    """True if the rows are API calls that a gateway, a tracer or a server logged."""
