"""The row parsers of the trace formats that hold prompts.

Errors here never quote a value, since any value could be part of a prompt.
"""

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
from kvconform.traces.readers.logs.calls import MALFORMED_CALL, requests_in, transfer_params_in
from kvconform.traces.readers.logs.envelopes import NAMED_FIELDS, TOKEN_FIELDS, is_a_log
from kvconform.traces.readers.logs.messages import MEDIA, tool_call, with_api_roles
from kvconform.traces.readers.logs.shapes import NO_FIELD, SHAPE_ERRORS, objects_in
from kvconform.traces.readers.rows import PROMPT_FIELDS, Row
from kvconform.traces.readers.time_bases import epoch_ticks_per_second
from kvconform.traces.readers.values import (
    BadRow,
    Fields,
    count,
    first_present_name,
    numeric_time,
    parse_nested_json,
)

TEXT_BLOCK_SIZE = 16
_RESPONSE_FIELDS = ("response", "response_body")
_MESSAGE_FIELDS = ("messages", "conversations", "conversation")
_MAX_TOKENS_FIELDS = ("max_completion_tokens", "max_tokens")
_ONLY_IN_REQUESTS = {
    *_MAX_TOKENS_FIELDS,
    "stream",
    "temperature",
    "continue_final_message",
    *_RESPONSE_FIELDS,
}
_TIME_FIELDS = ("timestamp", "time", "created_at", "created", "start_time")
_CONVERSATIONS_FLAG = "--trace-format conversations "
_PROMPTS_FLAG = "--trace-format prompts "


def _turns(fields: Fields) -> list[Document]:
    """Return a conversation's messages with the chat API's roles, converting any ShareGPT turns."""
    name = first_present_name(fields, _MESSAGE_FIELDS) or "messages"
    turns = objects_in(values.field(fields, name), name)
    return with_api_roles([_convert_sharegpt_turn(turn) if "from" in turn else turn for turn in turns])


def _convert_sharegpt_turn(turn: Document) -> Document:
    if turn["from"] != "function_call":
        names = {"from": "role", "value": "content"}
        return {names.get(name, name): value for name, value in turn.items()}
    logged_calls = parse_nested_json(turn.get("value"))
    calls = objects_in(
        logged_calls if isinstance(logged_calls, list) else [logged_calls], "the value of a function_call"
    )
    tool_calls = [tool_call(None, call.get("name"), call.get("arguments")) for call in calls]
    return {"role": "assistant", "content": None, "tool_calls": tool_calls}


def _parse_conversation(row: Row) -> Iterator[Entry]:
    """Yield one request for each assistant turn of a conversation, prompted by the earlier messages."""
    if name := next((name for name in MEDIA if parse_nested_json(row.fields.get(name))), None):
        raise BadRow(
            f"the row has {name} beside its messages, so their tokens would be missing from the prompt. Put "
            "each image into its message as an image_url part, or give --skip-bad-rows to leave such rows "
            "out."
        )
    named = {name: row.fields.get(NAMED_FIELDS[name]) for name in ("system", "tools")}
    fields = {**row.fields, **{name: value for name, value in named.items() if value}}
    try:
        conversation = bodies.build_request_text(bodies.settings_in(fields), _turns(row.fields))
    except SHAPE_ERRORS:
        raise BadRow(MALFORMED_CALL) from None
    messages = conversation.body["messages"]
    overlooked.refuse_unread_prompt(row, conversation, _CONVERSATIONS_FLAG)
    time, ticks = bodies.time_in([] if row.paths.get("time") == NO_FIELD else [row.fields], _TIME_FIELDS)
    if time is None or ticks:
        overlooked.refuse_unread_time(row, time is not None, _CONVERSATIONS_FLAG)
    absent = ("time", "output") if time is None else ("output",)
    for position, message in enumerate(messages):
        if position and message.get("role") == "assistant":
            yield Entry(
                time or 0.0,
                0,
                DEFAULT_OUTPUT_LENGTH,
                session=row.where,
                model=values.label(row.fields.get("model")),
                absent=absent,
                text=RequestText(
                    conversation.api, conversation.body | {"messages": messages[:position]}, message
                ),
                ticks_per_second=ticks,
                salt=values.label(row.fields.get("cache_salt")),
                transfer_params=transfer_params_in(row.fields),
            )


def _parse_dataset_row(row: Row) -> Iterator[Entry]:
    """Yield the request of a dataset row that holds one plain prompt."""
    fields = row.fields
    input_field = first_present_name(fields, INPUT_NAMES)
    output_field = first_present_name(fields, (*OUTPUT_NAMES, *_MAX_TOKENS_FIELDS))
    ticks_by_field = {"relative_timestamp": 1, "timestamp": 1000}
    time_field = first_present_name(fields, ticks_by_field)
    if not time_field:
        overlooked.refuse_unread_time(row, False, _PROMPTS_FLAG)
        time = 0.0
    elif ":" in str(fields[time_field]):
        time = values.date_time(fields, time_field)
    else:
        time = numeric_time(fields, time_field)
    session_field = first_present_name(fields, ("session_id", "conversation_id"))
    yield Entry(
        time,
        count(fields, input_field, 0) if input_field else 0,
        count(fields, output_field, 0) if output_field else DEFAULT_OUTPUT_LENGTH,
        session=values.label(fields[session_field]) if session_field else None,
        absent=() if time_field else ("time",),
        text=RequestText("completions", {"prompt": bodies.prompt_in(fields)}),
        ticks_per_second=epoch_ticks_per_second(time) or ticks_by_field.get(time_field or ""),
        salt=values.label(fields.get("cache_salt")),
        transfer_params=transfer_params_in(fields),
    )


REQUESTS, _, _CONVERSATIONS, _PROMPTS, _LINES = FORMATS = [
    TraceFormat(
        name,
        frozenset(),
        parse,
        TEXT_BLOCK_SIZE,
        may_be_growing=is_of_calls,
        holds_text=True,
        is_call_log=is_of_calls,
    )
    for name, parse, is_of_calls in (
        ("requests", requests_in, True),
        ("responses", partial(requests_in, input_is_a_prompt=True), True),
        ("conversations", _parse_conversation, False),
        ("prompts", _parse_dataset_row, False),
        ("lines", _parse_dataset_row, False),
    )
]


def detect_text_format(fields: Fields) -> TraceFormat | None:
    """Return the text format that a row matches, or None.

    `fields` is a file's first row, or a table's header with None for each value.
    """
    if is_a_log(fields) or (
        fields.keys() & set(TOKEN_FIELDS) and not fields.keys() & {*_MESSAGE_FIELDS, *PROMPT_FIELDS}
    ):
        return REQUESTS
    if fields.keys() & set(_MESSAGE_FIELDS):
        turns = parse_nested_json(fields.get("messages"))
        roles = (
            [turn.get("role") for turn in turns if isinstance(turn, dict)] if isinstance(turns, list) else []
        )
        is_conversation = "assistant" in roles and (roles[-1] == "assistant" or "model" not in fields)
        is_request = "messages" in fields and (fields.keys() & _ONLY_IN_REQUESTS or not is_conversation)
        return REQUESTS if is_request else _CONVERSATIONS
    if fields.keys() & set(PROMPT_FIELDS):
        return REQUESTS if "prompt" in fields and fields.keys() & {"model", *_RESPONSE_FIELDS} else _PROMPTS
    return None
