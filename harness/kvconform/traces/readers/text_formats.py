"""Rows that hold prompts. No message here quotes a value, since any could be part of one."""

from collections.abc import Iterator
from functools import partial

from kvconform.support.documents import Document
from kvconform.traces.readers import bodies, values
from kvconform.traces.readers.clocks import ticks_of_an_epoch
from kvconform.traces.readers.entries import (
    DEFAULT_OUTPUT_LENGTH,
    INPUT_NAMES,
    OUTPUT_NAMES,
    Entry,
    Format,
    Text,
)
from kvconform.traces.readers.logs.calls import requests_in
from kvconform.traces.readers.logs.envelopes import TOKEN_FIELDS, is_a_log
from kvconform.traces.readers.logs.shapes import objects_in
from kvconform.traces.readers.rows import PROMPT_FIELDS, Row
from kvconform.traces.readers.values import Fields, count, first_of, moment, nested

TEXT_BLOCK_SIZE = 16
_RESPONSES = ("response", "response_body")
_TURNS = ("messages", "conversations", "conversation")
_LIMITS = ("max_completion_tokens", "max_tokens")
_ONLY_IN_REQUESTS = {*_LIMITS, "stream", "temperature", "continue_final_message", *_RESPONSES}
_TIMES = ("timestamp", "time", "created_at", "created", "start_time")
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
}


def _turns(fields: Fields) -> list[Document]:
    name = first_of(fields, _TURNS) or "messages"
    return [
        {"role": _ROLES.get(str(turn["from"]), turn["from"]), "content": turn.get("value")}
        if "from" in turn
        else turn
        for turn in objects_in(values.field(fields, name), name)
    ]


def _conversation(row: Row) -> Iterator[Entry]:
    messages, settings = _turns(row.fields), bodies.settings_in(row.fields)
    api, (time, ticks) = bodies.api_of(settings, messages), bodies.time_in([row.fields], _TIMES)
    for place, message in enumerate(messages):
        if place and message.get("role") == "assistant":
            yield Entry(
                time or 0.0,
                0,
                DEFAULT_OUTPUT_LENGTH,
                session=row.where,
                model=values.label(row.fields.get("model")),
                absent=("time",) * (time is None) + ("output",),
                text=Text(api, settings | {"messages": messages[:place]}, message),
                ticks_per_second=ticks,
                salt=values.label(row.fields.get("cache_salt")),
            )


def _dataset_row(row: Row) -> Iterator[Entry]:
    fields = row.fields
    claim, output = first_of(fields, INPUT_NAMES), first_of(fields, (*OUTPUT_NAMES, *_LIMITS))
    ticks = {"relative_timestamp": 1, "timestamp": 1000}
    name = first_of(fields, ticks)
    time, session = moment(fields, name) if name else 0.0, first_of(fields, ("session_id", "conversation_id"))
    yield Entry(
        time,
        count(fields, claim, 0) if claim else 0,
        count(fields, output, 0) if output else DEFAULT_OUTPUT_LENGTH,
        session=values.label(fields[session]) if session else None,
        absent=("time",) * (not name),
        text=Text("completions", {"prompt": bodies.prompt_in(fields)}),
        ticks_per_second=ticks_of_an_epoch(time) or ticks.get(name or ""),
        salt=values.label(fields.get("cache_salt")),
    )


REQUESTS, _, _CONVERSATIONS, _PROMPTS, _LINES = FORMATS = [
    Format(
        name, frozenset(), parse, TEXT_BLOCK_SIZE, live=is_of_calls, holds_text=True, is_of_calls=is_of_calls
    )
    for name, parse, is_of_calls in (
        ("requests", requests_in, True),
        ("responses", partial(requests_in, input_is_a_prompt=True), True),
        ("conversations", _conversation, False),
        ("prompts", _dataset_row, False),
        ("lines", _dataset_row, False),
    )
]


def format_of(fields: Fields) -> Format | None:
    """By a file's first row, or by its header with None for each value."""
    if is_a_log(fields) or (
        fields.keys() & set(TOKEN_FIELDS) and not fields.keys() & {*_TURNS, *PROMPT_FIELDS}
    ):
        return REQUESTS
    if fields.keys() & set(_TURNS):
        turns = nested(fields.get("messages"))
        roles = (
            [turn.get("role") for turn in turns if isinstance(turn, dict)] if isinstance(turns, list) else []
        )
        is_whole = "assistant" in roles and (roles[-1] == "assistant" or "model" not in fields)
        is_request = "messages" in fields and (fields.keys() & _ONLY_IN_REQUESTS or not is_whole)
        return REQUESTS if is_request else _CONVERSATIONS
    if fields.keys() & set(PROMPT_FIELDS):
        return REQUESTS if "prompt" in fields and fields.keys() & {"model", *_RESPONSES} else _PROMPTS
    return None
