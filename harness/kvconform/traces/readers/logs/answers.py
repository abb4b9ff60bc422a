"""What a call got back: its replies, and its usage."""

from dataclasses import dataclass
from typing import Any

from kvconform.support.documents import Document
from kvconform.traces.readers.logs import messages, streams
from kvconform.traces.readers.logs.shapes import is_damaged, object_in, objects_in, opened
from kvconform.traces.readers.values import BadRow, Fields, count, first_of

_ANTHROPICS_CACHE = ("cache_read_input_tokens", "cache_creation_input_tokens")
_CACHED = (
    "cached_tokens",
    "input_cached_tokens",
    "input_cache_read",
    "cache_read_input_tokens",
    "prompt_details.cache_read",
)
_AT_ITS_LIMIT = ("length", "max_tokens", "incomplete")


@dataclass(frozen=True, slots=True)
class Usage:
    prompt: int | None = None
    cached: int | None = None
    output: int | None = None
    prompt_if_inclusive: int | None = None
    """The prompt's length if the input count includes the cached tokens, where the usage does not tell."""


@dataclass(frozen=True, slots=True)
class LoggedReply:
    content: Document | str
    """An assistant's message, the `output` of a Responses answer, or plain text."""
    is_cut: bool = False
    """At the request's limit, so the model never wrote its end."""


def answer_in(value: Any) -> Document:
    """In the shape of one of the APIs, however it was logged."""
    found = opened(value)
    if isinstance(found, str) and (events := streams.events_in(found)):
        return streams.whole_answer(events)
    if isinstance(found, list) and found and all(isinstance(item, dict) for item in found):
        if streams.is_an_event(found[0]):
            return streams.whole_answer(found)
        if found[0].get("type") in ("text", "thinking", "tool_use"):
            return {"content": found}
        if found[0].get("type"):
            return {"output": found}
        if found[0].get("role"):
            return {"choices": [{"message": one} for one in found]}
    if isinstance(found, dict) and found.get("role") and found.get("type") != "message":
        return {"choices": [{"message": found}]}
    if isinstance(found, dict):
        return found
    return {"choices": [{"text": value}]} if isinstance(value, str) and not is_damaged(found) else {}


def replies_in(answer: Document) -> list[LoggedReply]:
    """One for each choice."""
    if isinstance(answer.get("output"), list) and answer["output"]:
        return [LoggedReply({"output": answer["output"]}, answer.get("status") in _AT_ITS_LIMIT)]
    if isinstance(answer.get("content"), list):
        return [LoggedReply({"content": answer["content"]}, answer.get("stop_reason") in _AT_ITS_LIMIT)]
    if "meta_info" in answer and isinstance(answer.get("text"), str):  # SGLang's
        return [LoggedReply(answer["text"])]
    return [
        LoggedReply(content, choice.get("finish_reason") in _AT_ITS_LIMIT)
        for choice in objects_in(answer.get("choices") or [], "choices")
        if (content := _said(choice.get("message", choice.get("text")))) is not None
    ]


def _said(stated: Any) -> Document | str | None:
    """A reply that cannot be read counts as not logged, so that the usage gives its length."""
    if not isinstance(stated, dict):
        return stated if isinstance(stated, str) else None
    try:
        return next(iter(messages.readable([{"role": "assistant", "content": None} | stated])), None)
    except BadRow:
        return None


def usage_in(stated: Fields) -> Usage:
    details = object_in(stated.get("prompt_tokens_details") or stated.get("input_tokens_details"))
    cached = _figure({**stated, **details}, *_CACHED)
    if "input" in stated:
        return _usage_of_langfuse(stated, cached)
    output = _figure(stated, "completion_tokens", "output_tokens")
    if details or "prompt_tokens" in stated:
        return Usage(_figure(stated, "prompt_tokens", "input_tokens") or None, cached, output)
    return Usage(_total(stated, ["input_tokens", *_ANTHROPICS_CACHE]), cached, output)


def _usage_of_langfuse(stated: Fields, cached: int | None) -> Usage:
    """Langfuse means to count each token under one name, but some SDKs leave the cached ones in `input`."""
    counts = [name for name in stated if "cost" not in name.lower()]
    read = _total(stated, [name for name in counts if "input" in name or name in _CACHED])
    written = _total(stated, [name for name in counts if "output" in name])
    given, output, total = (_figure(stated, name) or 0 for name in ("input", "output", "total"))
    if given == (read or 0) or given < (cached or 0):
        return Usage(read, cached, written)
    if total in (given + output, given + (written or 0)):
        return Usage(given, cached, total - given or None)
    return Usage(read, cached, written, prompt_if_inclusive=given)


def _figure(fields: Fields, *names: str) -> int | None:
    return count(fields, name, 0) if (name := first_of(fields, names)) else None


def _total(fields: Fields, names: list[str]) -> int | None:
    return sum(_figure(fields, name) or 0 for name in names) or None
