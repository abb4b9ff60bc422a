"""Rows that hold prompts. No message here quotes a value, since any could be part of one."""

import math
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from kvconform.support.documents import Document
from kvconform.traces.readers import values
from kvconform.traces.readers.entries import (
    DEFAULT_OUTPUT_LENGTH,
    INPUT_NAMES,
    OUTPUT_NAMES,
    Api,
    Entry,
    Format,
    Text,
)
from kvconform.traces.readers.rows import PROMPT_FIELDS, Row
from kvconform.traces.readers.values import BadRow, Fields, count, first_of, moment, nested

TEXT_BLOCK_SIZE = 16
_BODIES = ("body", "request", "request_body")
_RESPONSES = ("response", "response_body")
_TURNS = ("messages", "conversations", "conversation")
_LIMITS = ("max_completion_tokens", "max_tokens")
_ONLY_IN_REQUESTS = {*_LIMITS, "stream", "temperature", "continue_final_message", *_RESPONSES}
_SESSIONS = ("session_id", "conversation_id")
_TIMES = ("timestamp", "time", "created_at", "created", "start_time")
_RENDERED_WITH = (
    *("system", "tools", "documents", "chat_template_kwargs", "reasoning_effort"),
    *("add_generation_prompt", "continue_final_message", "add_special_tokens", "cache_salt"),
)
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
}
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking")
_EPOCH_MS = 1e11


def _inside(fields: Fields, names: tuple[str, ...]) -> Document:
    return next((found for name in names if isinstance(found := nested(fields.get(name)), dict)), {})


def _objects(value: Any, name: str) -> list[Document]:
    found = nested(value)
    if not (isinstance(found, list) and all(isinstance(item, dict) for item in found)):
        raise BadRow(f"{name} is not a list of JSON objects")
    return found


def _api_of(body: Fields, messages: list[Document]) -> Api:
    blocks = (block for one in messages if isinstance(one.get("content"), list) for block in one["content"])
    is_anthropic = (
        body.get("system")
        or any("input_schema" in tool for tool in body.get("tools", ()))
        or any(isinstance(block, dict) and block.get("type") in _ANTHROPIC_BLOCKS for block in blocks)
    )
    return "messages" if is_anthropic else "chat"


def _settings(body: Fields) -> Document:
    settings = {name: nested(body[name]) for name in _RENDERED_WITH if values.has(body, name)}
    return settings | ({"tools": _objects(settings["tools"], "tools")} if "tools" in settings else {})


def _seconds(*sources: Fields) -> float | None:
    """From a date, or from seconds or milliseconds of the epoch."""
    for fields in sources:
        if name := first_of(fields, _TIMES):
            if isinstance(fields[name], datetime) or (isinstance(fields[name], str) and ":" in fields[name]):
                return values.date_time(fields, name)
            time = moment(fields, name)
            return time / 1000 if time >= _EPOCH_MS else time
    return None


def _session(*sources: Fields) -> str | None:
    return next((values.label(one[name]) for one in sources if (name := first_of(one, _SESSIONS))), None)


def _prompt(fields: Fields) -> str | list[int]:
    prompt = fields[name] if (name := first_of(fields, PROMPT_FIELDS)) else None
    if isinstance(prompt, list) and len(prompt) == 1 and not isinstance(prompt[0], int):
        prompt = prompt[0]
    if not (isinstance(prompt, str) or values.is_token_ids(prompt)):
        raise BadRow("it has no messages, and no prompt that is one text or one list of token ids")
    return prompt  # type: ignore[return-value]


def _reply(response: Document) -> Document | str | None:
    if isinstance(response.get("content"), list):
        return {"role": "assistant", "content": response["content"]}
    choice = next(iter(_objects(response.get("choices") or [], "choices")), {})
    reply = choice.get("message", choice.get("text"))
    return reply if isinstance(reply, dict | str) else None


def _request(row: Row) -> Iterator[Entry]:
    body, response = _inside(row.fields, _BODIES) or row.fields, _inside(row.fields, _RESPONSES)
    response = _inside(response, ("body",)) or response  # as in a batch's output
    settings, reply, usage = _settings(body), _reply(response), _inside(response, ("usage",))
    if values.has(body, "messages"):
        messages = _objects(body["messages"], "messages")
        is_anthropic = str(row.fields.get("url")).endswith("/messages") or response.get("type") == "message"
        api = "messages" if is_anthropic else _api_of(settings, messages)
        text = Text(api, settings | {"messages": messages}, reply if isinstance(reply, dict) else None)
    else:
        body_fields = {"prompt": _prompt(body), "add_special_tokens": True} | settings
        text = Text("completions", body_fields, reply if isinstance(reply, str) else None)
    # A limit is no length, and is often far above it.
    limit = count(body, name) if (name := first_of(body, _LIMITS)) else math.inf
    output = (
        count(usage, name, 0)
        if (name := first_of(usage, OUTPUT_NAMES))
        else min(limit, DEFAULT_OUTPUT_LENGTH)
    )
    time = _seconds(row.fields, response)
    yield Entry(
        time or 0.0,
        count(usage, "prompt_tokens", 0) if values.has(usage, "prompt_tokens") else 0,
        int(output),
        session=_session(row.fields, body, _inside(body, ("metadata",))),
        model=values.label(body.get("model")),
        absent=("time",) * (time is None),
        text=text,
    )


def _turns(fields: Fields) -> list[Document]:
    name = first_of(fields, _TURNS) or "messages"
    return [
        {"role": _ROLES.get(str(turn["from"]), turn["from"]), "content": turn.get("value")}
        if "from" in turn
        else turn
        for turn in _objects(values.field(fields, name), name)
    ]


def _conversation(row: Row) -> Iterator[Entry]:
    messages, settings, time = _turns(row.fields), _settings(row.fields), _seconds(row.fields)
    api = _api_of(settings, messages)
    for place, message in enumerate(messages):
        if place and message.get("role") == "assistant":
            yield Entry(
                time or 0.0,
                0,
                DEFAULT_OUTPUT_LENGTH,
                session=row.where,
                model=values.label(row.fields.get("model")),
                absent=("time",) * (time is None),
                text=Text(api, settings | {"messages": messages[:place]}, message),
            )


def _dataset_row(row: Row) -> Iterator[Entry]:
    fields = row.fields
    claim, output = first_of(fields, INPUT_NAMES), first_of(fields, (*OUTPUT_NAMES, *_LIMITS))
    ticks = {"relative_timestamp": 1, "timestamp": 1000}
    time = first_of(fields, ticks)
    yield Entry(
        moment(fields, time) / ticks[time] if time else 0.0,
        count(fields, claim, 0) if claim else 0,
        count(fields, output, 0) if output else DEFAULT_OUTPUT_LENGTH,
        session=_session(fields),
        absent=("time",) * (not time),
        text=Text("completions", {"prompt": _prompt(fields)}),
    )


_REQUESTS, _CONVERSATIONS, _PROMPTS, _LINES = FORMATS = [
    Format(name, frozenset(), parse, TEXT_BLOCK_SIZE, live=name == "requests", holds_text=True)
    for name, parse in (
        ("requests", _request),
        ("conversations", _conversation),
        ("prompts", _dataset_row),
        ("lines", _dataset_row),
    )
]


def format_of(fields: Fields) -> Format | None:
    """By a file's first row, or by its header with None for each value."""
    body = _inside(fields, _BODIES)
    is_header = not any(fields.values())
    if body.keys() & {"messages", "prompt"} or (is_header and fields.keys() & set(_BODIES)):
        return _REQUESTS
    if fields.keys() & set(_TURNS):
        turns = nested(fields.get("messages"))
        roles = (
            [turn.get("role") for turn in turns if isinstance(turn, dict)] if isinstance(turns, list) else []
        )
        is_whole = "assistant" in roles and (roles[-1] == "assistant" or "model" not in fields)
        is_request = "messages" in fields and (fields.keys() & _ONLY_IN_REQUESTS or not is_whole)
        return _REQUESTS if is_request else _CONVERSATIONS
    if fields.keys() & set(PROMPT_FIELDS):
        return _REQUESTS if "prompt" in fields and fields.keys() & {"model", *_RESPONSES} else _PROMPTS
    return None
