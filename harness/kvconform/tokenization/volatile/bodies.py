"""Reads and rewrites the parts of a request's body: its texts, its tools and its history."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

from kvconform.support.documents import Document

Place = Literal["system", "user", "assistant", "tool", "tools", "prompt"]
"""The messages of one role, the definitions of the tools, or the prompt of a completion request."""
SETTINGS = ("chat_template_kwargs", "reasoning_effort", "documents", "tool_choice")
REASONING_FIELDS = ("reasoning", "reasoning_content")


def place_of(message: Document) -> Place:
    places: dict[str, Place] = {"system": "system", "developer": "system", "user": "user", "tool": "tool"}
    return places.get(message["role"], "assistant")


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Return a JSON value with each string changed, apart from keys."""
    if isinstance(value, dict):
        return {key: map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def strings_in(value: Any) -> list[str]:
    found: list[str] = []

    def collect(text: str) -> str:
        found.append(text)
        return text

    map_strings(value, collect)
    return found


def map_content(message: Document, change: Callable[[str], str]) -> Document:
    """Return a message with each text of its content changed."""
    content = message.get("content")
    if isinstance(content, list):
        parts = [
            part | {"text": change(part["text"])} if isinstance(part, dict) and "text" in part else part
            for part in content
        ]
        return message | {"content": [change(part) if isinstance(part, str) else part for part in parts]}
    return message | {"content": change(content)} if isinstance(content, str) else message


def texts_of(message: Document) -> list[str]:
    content = message.get("content")
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return [text for text in texts if isinstance(text, str)]


def with_text_added(message: Document, before: str = "", after: str = "") -> Document:
    content = message.get("content") or ""
    if isinstance(content, str):
        return message | {"content": before + content + after}
    first, last = ([{"type": "text", "text": text}] if text else [] for text in (before, after))
    return message | {"content": [*first, *content, *last]}


def map_texts(body: Document, place: Place, change: Callable[[str], str]) -> Document:
    """Return a body with each text in one place changed."""
    if place == "prompt":
        return body | {"prompt": change(body["prompt"])} if isinstance(body.get("prompt"), str) else body
    if place == "tools":
        return body | {"tools": map_strings(body["tools"], change)} if body.get("tools") else body
    if "messages" not in body:
        return body
    messages = [map_content(one, change) if place_of(one) == place else one for one in body["messages"]]
    return body | {"messages": messages}


def with_sorted_keys(text: str) -> str:
    """Return a JSON object's or list's text with its keys sorted, and any other text as it is."""
    if text.lstrip()[:1] in ("{", "["):
        with suppress(ValueError, RecursionError):
            return json.dumps(json.loads(text), sort_keys=True, ensure_ascii=False)
    return text


def tool_name(tool: Document) -> str:
    return str(tool["function"]["name"])


def split_messages(body: Document) -> tuple[list[Document], list[Document]]:
    """Return the system messages with which a request begins, and its other messages."""
    messages = body.get("messages", [])
    count = next((at for at, one in enumerate(messages) if place_of(one) != "system"), len(messages))
    return messages[:count], messages[count:]


def without_reasoning(message: Document) -> Document:
    return {key: value for key, value in message.items() if key not in REASONING_FIELDS}


def are_alike(first: Document, second: Document) -> bool:
    """Return whether two messages have the same role, content and calls. Their reasoning may differ."""
    return all(
        (first.get(key) or None) == (second.get(key) or None) for key in ("role", "content", "tool_calls")
    )


def first_added_message(old: list[Document], new: list[Document]) -> int | None:
    """Return the index of the first message that a turn adds to the history `old`.

    The old messages may have been edited, or the oldest left out. Return None if `new` does not continue
    `old`, as after a retry or on another branch.
    """
    while old and place_of(old[-1]) == "system":  # Such a message is often sent with only the newest turn.
        old = old[:-1]
    if not old:
        return None
    pairs = list(zip(old, new, strict=False))
    has_same_roles = len(new) > len(old) and all(one["role"] == other["role"] for one, other in pairs)
    if has_same_roles and 2 * sum(are_alike(*pair) for pair in pairs) >= len(old) - 1:
        return len(old)
    for end in reversed(range(1, min(len(old), len(new)))):
        if all(map(are_alike, old[::-1][:2], new[:end][::-1])):
            return end
    return None
