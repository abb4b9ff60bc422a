"""The changes to a client's requests that neutralise a volatile part, and the code that applies them."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum

from msgspec import structs

from kvconform.support.documents import Document
from kvconform.tokenization.prompts import RenderedRequest, RequestEncoder
from kvconform.tokenization.volatile import bodies
from kvconform.tokenization.volatile.bodies import Place
from kvconform.tokenization.volatile.spans import cut_spans
from kvconform.traces.readers.entries import Entry
from kvconform.traces.readers.values import BadRow, IgnoredRow

_PLACE_NAMES: dict[Place, str] = {
    "system": "the system prompt",
    "user": "a user message",
    "assistant": "an assistant message",
    "tool": "a tool result",
    "tools": "the tools",
    "prompt": "the prompt",
}
_APPEND_ONLY = "Send earlier messages unchanged, and only append to them"
_NOT_SEEN = "The model no longer sees it, unless you send it in the newest message and keep it there."
_LONGER = "Prompts get longer."
_MARK = "kvconformnext"


class Volatility(Enum):
    """A kind of volatile part: how it is named, its fix, and what the fix costs. {} is for its place."""

    TIMESTAMP = "a timestamp in {}", "Remove the timestamp that varies from {}", _NOT_SEEN
    ID = "an id or a number in {}", "Remove the id or number that varies from {}", _NOT_SEEN
    TEXT = (
        "text that varies in {}",
        "Move the text that varies in {} to the end of {}",
        "The model sees it later.",
    )
    TOOL_ORDER = "the order of the tools", "Sort the tools by name", ""
    KEY_ORDER = "the order of JSON keys in {}", "Sort the JSON keys in {}", ""
    TRUNCATION = "truncation by truncate_prompt_tokens", "Leave out truncate_prompt_tokens", _LONGER
    TOOLS = (
        "tools that change between turns",
        "Send the tools of a session's first turn in all its turns",
        "The first turn must offer every tool that the session needs.",
    )
    SETTINGS = (
        "template settings that change between turns",
        "Keep the chat template settings and the reasoning effort of a session's first turn",
        "A session cannot switch them.",
    )
    SYSTEM = (
        "a system prompt that changes between turns",
        "Keep the system prompt of a session's first turn",
        "What changes has to be sent in a new message.",
    )
    EDIT = "an edited earlier message", _APPEND_ONLY, _LONGER
    TRIMMING = "earlier messages that are left out", _APPEND_ONLY, _LONGER
    ARGUMENT_ORDER = "the order of JSON keys in an earlier tool call", _APPEND_ONLY, ""
    REASONING = (
        "dropped reasoning",
        "Send the reasoning of earlier turns back, and use a chat template that keeps it",
        "Prompts get longer, and the model may have been trained without it.",
    )
    RERENDERING = (
        "an earlier turn that is rendered differently from how it was generated",
        "Send replies back unchanged, and use a chat template that renders them as they were generated",
        "You may have to change the chat template.",
    )


_SPANS = (Volatility.TIMESTAMP, Volatility.ID, Volatility.TEXT)
_HISTORY = {Volatility.EDIT, Volatility.TRIMMING, Volatility.ARGUMENT_ORDER}
_AS_GENERATED = {Volatility.REASONING, Volatility.RERENDERING}
_NEED_THE_PREVIOUS_TURN = {
    Volatility.TOOLS,
    Volatility.SETTINGS,
    Volatility.SYSTEM,
    *_HISTORY,
    *_AS_GENERATED,
}


@dataclass(frozen=True)
class Repair:
    """A change to every request of a log that neutralises one volatile part."""

    kind: Volatility
    place: Place = "prompt"
    patterns: tuple[str, ...] = field(default=(), repr=False)
    """For a span of text, the patterns that find it. They quote the prompts, so they are never shown."""

    @property
    def part(self) -> str:
        return str(self.kind.value[0]).format(_PLACE_NAMES[self.place])

    @property
    def fix(self) -> str:
        destination = "the prompt" if self.place == "prompt" else "the first user message"
        return str(self.kind.value[1]).format(_PLACE_NAMES[self.place], destination)

    @property
    def cost(self) -> str:
        return str(self.kind.value[2])


@dataclass(frozen=True)
class Turn:
    """A request with the repairs applied."""

    alone: Document = field(repr=False)
    """Its body after only the repairs that need no earlier turn."""
    body: Document = field(repr=False)
    request: RenderedRequest = field(repr=False)


def repair_turn(
    request: RenderedRequest, previous: Turn | None, repairs: Sequence[Repair], encoder: RequestEncoder
) -> Turn:
    """Apply repairs to a request. `previous` is the repaired request before it in its session."""
    original = request.chat or request.body
    kinds = {repair.kind for repair in repairs}
    body = alone = _repaired_alone(original, repairs)
    if previous:
        body = _continuing(previous, alone, kinds)
    # A request that the template refuses after a repair, or that gets far too long, stays as it was.
    with suppress(BadRow, IgnoredRow):
        # Equal mappings may differ in the order of their keys.
        if body != original or Volatility.KEY_ORDER in kinds:
            request = encoder.with_body(request, body)
        if previous and kinds & _AS_GENERATED:
            request = _after_the_generated_text(previous, request, body, encoder)
    return Turn(alone, body, request)


def repair_entries(
    entries: Iterable[tuple[int, Entry]],
    previous_turns: Mapping[int, int],
    repairs: Sequence[Repair],
    encoder: RequestEncoder,
) -> Iterator[tuple[int, Entry]]:
    """Yield numbered entries with the repairs applied. `previous_turns` links each to its previous turn.

    An entry that the file has before its previous turn is held back until that turn has been read.
    """
    if not any(repair.kind in _NEED_THE_PREVIOUS_TURN for repair in repairs):
        previous_turns = {}
    next_turns = {before: number for number, before in previous_turns.items()}
    repaired: dict[int, Turn] = {}
    waiting: dict[int, Entry] = {}
    for number, entry in entries:
        waiting[number] = entry
        while number in waiting and (number not in previous_turns or previous_turns[number] in repaired):
            ready = waiting.pop(number)
            assert isinstance(ready.text, RenderedRequest)
            turn = repair_turn(
                ready.text, repaired.pop(previous_turns.get(number, -1), None), repairs, encoder
            )
            yield number, structs.replace(ready, text=turn.request)
            if number in next_turns:
                repaired[number] = turn
                number = next_turns[number]


def _repaired_alone(body: Document, repairs: Sequence[Repair]) -> Document:
    """Apply the repairs that need no earlier turn."""
    for place in dict.fromkeys(repair.place for repair in repairs if repair.kind in _SPANS):
        body = _without_spans(body, place, [repair for repair in repairs if repair.place == place])
    for repair in repairs:
        if repair.kind is Volatility.TRUNCATION:
            body = {key: value for key, value in body.items() if key != "truncate_prompt_tokens"}
        elif repair.kind is Volatility.TOOL_ORDER and body.get("tools"):
            body = body | {"tools": sorted(body["tools"], key=bodies.tool_name)}
        elif repair.kind is Volatility.KEY_ORDER and repair.place != "tools":
            body = bodies.map_texts(body, repair.place, bodies.with_sorted_keys)
        elif repair.kind is Volatility.KEY_ORDER and body.get("tools"):
            body = body | {"tools": json.loads(json.dumps(body["tools"], sort_keys=True))}
    return body


def _without_spans(body: Document, place: Place, repairs: Sequence[Repair]) -> Document:
    """Cut the spans of these repairs out of one place. Free text is moved, since the model needs it."""
    all_patterns = [pattern for repair in repairs for pattern in repair.patterns]
    to_move = [pattern for repair in repairs if repair.kind is Volatility.TEXT for pattern in repair.patterns]
    moved: list[str] = []

    def cut(text: str) -> str:
        moved.extend(text[start:end] for start, end in cut_spans(text, to_move))
        edges = [0, *(edge for span in cut_spans(text, all_patterns) for edge in span), len(text)]
        return "".join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))

    body = bodies.map_texts(body, place, cut)
    if not (addition := "".join(f"\n{text}" for text in moved if text)):
        return body
    if place == "prompt":
        return body | {"prompt": body["prompt"] + addition}
    messages = list(body["messages"])
    first = next((at for at, one in enumerate(messages) if one["role"] == "user"), len(messages) - 1)
    messages[first] = bodies.with_text_added(messages[first], after=addition)
    return body | {"messages": messages}


def _continuing(previous: Turn, body: Document, kinds: set[Volatility]) -> Document:
    """Return a body with the parts that `kinds` name taken from the previous turn, if it continues that."""
    system, history = bodies.split_messages(body)
    added_from = bodies.first_added_message(bodies.split_messages(previous.alone)[1], history)
    if added_from is None:
        return body
    old_system, old_history = bodies.split_messages(previous.body)
    if Volatility.SYSTEM in kinds:
        system = old_system
    if kinds & _HISTORY:
        history = [*old_history, *history[added_from:]]
    kept: list[str] = ["tools"] if Volatility.TOOLS in kinds else []
    kept += bodies.SETTINGS if Volatility.SETTINGS in kinds else ()
    others = {key: value for key, value in body.items() if key not in kept}
    return others | _only(previous.body, kept.__contains__) | {"messages": [*system, *history]}


def _only(body: Document, is_kept: Callable[[str], bool]) -> Document:
    return {key: value for key, value in body.items() if is_kept(key)}


def only_appends(old: Document, new: Document) -> bool:
    """Return whether a request is the previous one, then its reply, and then at least one more message."""
    before, after = old.get("messages", []), new.get("messages", [])
    return (
        len(after) > len(before) + 1
        and after[len(before)]["role"] == "assistant"
        and all(map(bodies.are_alike, before, after))
        and all(json.dumps(old.get(key)) == json.dumps(new.get(key)) for key in ("tools", *bodies.SETTINGS))
    )


def _after_the_generated_text(
    previous: Turn, request: RenderedRequest, body: Document, encoder: RequestEncoder
) -> RenderedRequest:
    """Return a request whose prompt begins with the previous prompt and its reply, exactly as generated."""
    if not only_appends(previous.body, body):
        return request
    renderer, at = encoder.renderer, len(previous.body["messages"])
    messages = list(body["messages"])
    generated = previous.request.reply_text or renderer.reply(messages[at])
    start = f"{previous.request.prompt}{renderer.without_ending(generated)}"
    if str(request.prompt).startswith(start):
        return request
    messages[at] = bodies.map_content(
        bodies.without_reasoning(messages[at]), lambda text: text.rpartition("</think>")[2].lstrip("\n")
    )
    rendered_reply = renderer.without_ending(renderer.reply(messages[at]))
    messages[at + 1] = bodies.with_text_added(messages[at + 1], before=_MARK)
    marked = renderer.prompt(body | {"messages": messages})
    # The prompt is the same after the mark, so its position counted from the end is also that in the prompt.
    next_message_at = len(request.prompt) - len(marked.rpartition(_MARK)[2])
    reply_at = str(request.prompt).rfind(rendered_reply, 0, max(next_message_at, 0))
    if not rendered_reply or reply_at < 0:
        return request
    return replace(request, prompt=start + str(request.prompt)[reply_at + len(rendered_reply) :])
