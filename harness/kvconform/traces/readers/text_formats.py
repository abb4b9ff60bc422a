"""Rows that hold prompts. No message here quotes a value, since any could be part of one."""

from collections.abc import Iterator
from functools import partial

from kvconform.support.documents import Document
from kvconform.traces.readers import bodies, values
from kvconform.traces.readers.entries import (
    DEFAULT_OUTPUT_LENGTH,
    INPUT_NAMES,
    OUTPUT_NAMES,
    Entry,
    RequestText,
    TraceFormat,
)
from kvconform.traces.readers.logs import overlooked
from kvconform.traces.readers.logs.calls import MISSHAPEN, requests_in
from kvconform.traces.readers.logs.envelopes import NAMED_FIELDS, TOKEN_FIELDS, is_a_log
from kvconform.traces.readers.logs.messages import MEDIA, tool_call, with_api_roles
from kvconform.traces.readers.logs.shapes import NO_FIELD, SHAPE_ERRORS, objects_in
from kvconform.traces.readers.rows import PROMPT_FIELDS, Row
from kvconform.traces.readers.time_bases import ticks_of_an_epoch
from kvconform.traces.readers.values import BadRow, Fields, count, first_of, moment, nested

TEXT_BLOCK_SIZE = 16
_RESPONSES = ("response", "response_body")
_TURNS = ("messages", "conversations", "conversation")
_LIMITS = ("max_completion_tokens", "max_tokens")
_ONLY_IN_REQUESTS = {*_LIMITS, "stream", "temperature", "continue_final_message", *_RESPONSES}
_TIMES = ("timestamp", "time", "created_at", "created", "start_time")
_AS_CONVERSATIONS, _AS_PROMPTS = "--trace-format conversations ", "--trace-format prompts "


def _turns(fields: Fields) -> list[Document]:
    name = first_of(fields, _TURNS) or "messages"
    turns = objects_in(values.field(fields, name), name)
    return with_api_roles([_of_sharegpt(turn) if "from" in turn else turn for turn in turns])


def _of_sharegpt(turn: Document) -> Document:
    if turn["from"] != "function_call":
        names = {"from": "role", "value": "content"}
        return {names.get(name, name): value for name, value in turn.items()}
    stated = nested(turn.get("value"))
    calls = objects_in(stated if isinstance(stated, list) else [stated], "the value of a function_call")
    made = [tool_call(None, call.get("name"), call.get("arguments")) for call in calls]
    return {"role": "assistant", "content": None, "tool_calls": made}


def _conversation(row: Row) -> Iterator[Entry]:
    if name := next((name for name in MEDIA if nested(row.fields.get(name))), None):
        raise BadRow(
            f"it has {name} beside its messages, whose tokens would be missing. Put each image into its "
            "message as an image_url part, or give --skip-bad-rows to leave such rows out."
        )
    named = {name: row.fields.get(NAMED_FIELDS[name]) for name in ("system", "tools")}
    stated = {**row.fields, **{name: value for name, value in named.items() if value}}
    try:
        whole = bodies.text_of(bodies.settings_in(stated), _turns(row.fields))
    except SHAPE_ERRORS:
        raise BadRow(MISSHAPEN) from None
    messages = whole.body["messages"]
    overlooked.refuse_unread_prompt(row, whole, _AS_CONVERSATIONS)
    time, ticks = bodies.time_in([] if row.paths.get("time") == NO_FIELD else [row.fields], _TIMES)
    if time is None or ticks:
        overlooked.refuse_unread_time(row, time is not None, _AS_CONVERSATIONS)
    for place, message in enumerate(messages):
        if place and message.get("role") == "assistant":
            yield Entry(
                time or 0.0,
                0,
                DEFAULT_OUTPUT_LENGTH,
                session=row.where,
                model=values.label(row.fields.get("model")),
                absent=("time",) * (time is None) + ("output",),
                text=RequestText(whole.api, whole.body | {"messages": messages[:place]}, message),
                ticks_per_second=ticks,
                salt=values.label(row.fields.get("cache_salt")),
            )


def _dataset_row(row: Row) -> Iterator[Entry]:
    fields = row.fields
    claim, output = first_of(fields, INPUT_NAMES), first_of(fields, (*OUTPUT_NAMES, *_LIMITS))
    ticks = {"relative_timestamp": 1, "timestamp": 1000}
    name = first_of(fields, ticks)
    if not name:
        overlooked.refuse_unread_time(row, False, _AS_PROMPTS)
    is_a_date = name and ":" in str(fields[name])
    time = (values.date_time if is_a_date else moment)(fields, name) if name else 0.0
    session = first_of(fields, ("session_id", "conversation_id"))
    yield Entry(
        time,
        count(fields, claim, 0) if claim else 0,
        count(fields, output, 0) if output else DEFAULT_OUTPUT_LENGTH,
        session=values.label(fields[session]) if session else None,
        absent=("time",) * (not name),
        text=RequestText("completions", {"prompt": bodies.prompt_in(fields)}),
        ticks_per_second=ticks_of_an_epoch(time) or ticks.get(name or ""),
        salt=values.label(fields.get("cache_salt")),
    )


REQUESTS, _, _CONVERSATIONS, _PROMPTS, _LINES = FORMATS = [
    TraceFormat(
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


def format_of(fields: Fields) -> TraceFormat | None:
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
