"""Extraction of the replies and the token usage from a logged response."""

from dataclasses import dataclass
from typing import Any

from kvconform.support.documents import Document
from kvconform.traces.readers.logs import messages, streams
from kvconform.traces.readers.logs.shapes import decode_json, is_damaged_json, object_in, objects_in
from kvconform.traces.readers.values import BadRow, Fields, count, first_present_name

_ANTHROPIC_CACHE_FIELDS = ("cache_read_input_tokens", "cache_creation_input_tokens")
_CACHED_TOKEN_FIELDS = (
    "cached_tokens",
    "input_cached_tokens",
    "input_cache_read",
    "cache_read_input_tokens",
    "prompt_details.cache_read",
)
_TOKEN_LIMIT_REASONS = ("length", "max_tokens", "incomplete")


@dataclass(frozen=True, slots=True)
class Usage:
    """The token counts that a log reports for one call. A count is None if the log lacks it."""

    prompt: int | None = None
    cached: int | None = None
    output: int | None = None
    prompt_if_inclusive: int | None = None
    """For an ambiguous usage, the prompt's length if the input count already includes the cached tokens."""


@dataclass(frozen=True, slots=True)
class LoggedReply:
    """The model's reply for one choice of a logged response."""

    content: Document | str
    """An assistant message, the `output` of a /v1/responses response, or plain text."""
    hit_token_limit: bool = False
    """True if the reply stopped at the request's token limit, so the model never ended it."""


def parse_response(value: Any) -> Document:
    """Convert a logged response, in any form, to the response object of one of the APIs."""
    parsed = decode_json(value)
    if isinstance(parsed, str) and (events := streams.events_in(parsed)):
        return streams.join_events(events)
    if isinstance(parsed, list) and parsed and all(isinstance(item, dict) for item in parsed):
        if streams.is_an_event(parsed[0]):
            return streams.join_events(parsed)
        if parsed[0].get("type") in ("text", "thinking", "tool_use"):
            return {"content": parsed}
        if parsed[0].get("type"):
            return {"output": parsed}
        if parsed[0].get("role"):
            return {"choices": [{"message": message} for message in parsed]}
    if isinstance(parsed, dict) and parsed.get("role") and parsed.get("type") != "message":
        return {"choices": [{"message": parsed}]}
    if isinstance(parsed, dict):
        return parsed
    return {"choices": [{"text": value}]} if isinstance(value, str) and not is_damaged_json(parsed) else {}


def replies_in(answer: Document) -> list[LoggedReply]:
    """Return the reply of each choice in a response."""
    if isinstance(answer.get("output"), list) and answer["output"]:
        return [LoggedReply({"output": answer["output"]}, answer.get("status") in _TOKEN_LIMIT_REASONS)]
    if isinstance(answer.get("content"), list):
        return [
            LoggedReply({"content": answer["content"]}, answer.get("stop_reason") in _TOKEN_LIMIT_REASONS)
        ]
    if "meta_info" in answer and isinstance(answer.get("text"), str):  # This is SGLang's format.
        return [LoggedReply(answer["text"])]
    replies = []
    for choice in objects_in(answer.get("choices") or [], "choices"):
        content = _reply_content(choice.get("message", choice.get("text")))
        if content is not None:
            replies.append(LoggedReply(content, choice.get("finish_reason") in _TOKEN_LIMIT_REASONS))
    return replies


def _reply_content(message: Any) -> Document | str | None:
    """Return a choice's message or text, or None if it cannot be read.

    An unreadable reply counts as not logged, so that its length is taken from the usage.
    """
    if not isinstance(message, dict):
        return message if isinstance(message, str) else None
    try:
        return next(
            iter(messages.normalize_messages([{"role": "assistant", "content": None} | message])), None
        )
    except BadRow:
        return None


def usage_in(usage: Fields) -> Usage:
    """Parse a usage object in OpenAI's, Anthropic's or Langfuse's form."""
    details = object_in(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
    cached = _first_count({**usage, **details}, *_CACHED_TOKEN_FIELDS)
    if "input" in usage:
        return _parse_langfuse_usage(usage, cached)
    output = _first_count(usage, "completion_tokens", "output_tokens")
    if details or "prompt_tokens" in usage:
        return Usage(_first_count(usage, "prompt_tokens", "input_tokens") or None, cached, output)
    return Usage(_sum_counts(usage, ["input_tokens", *_ANTHROPIC_CACHE_FIELDS]), cached, output)


def _parse_langfuse_usage(usage: Fields, cached: int | None) -> Usage:
    """Parse a Langfuse usage object.

    Langfuse intends each token to be counted under one name, but some SDKs also count cached tokens in
    `input`.
    """
    counts = [name for name in usage if "cost" not in name.lower()]
    all_input = _sum_counts(
        usage, [name for name in counts if "input" in name or name in _CACHED_TOKEN_FIELDS]
    )
    all_output = _sum_counts(usage, [name for name in counts if "output" in name])
    plain_input, plain_output, total = (
        _first_count(usage, name) or 0 for name in ("input", "output", "total")
    )
    if plain_input == (all_input or 0) or plain_input < (cached or 0):
        return Usage(all_input, cached, all_output)
    if total in (plain_input + plain_output, plain_input + (all_output or 0)):
        return Usage(plain_input, cached, total - plain_input or None)
    return Usage(all_input, cached, all_output, prompt_if_inclusive=plain_input)


def _first_count(fields: Fields, *names: str) -> int | None:
    name = first_present_name(fields, names)
    return count(fields, name, 0) if name else None


def _sum_counts(fields: Fields, names: list[str]) -> int | None:
    return sum(_first_count(fields, name) or 0 for name in names) or None
