"""Search of a row for data that its reader missed: tools, a system prompt, a time or the request itself.

Missing any of these would silently change the result, so the row is refused, and the error names the flag
that reads the field.
"""

import functools
import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from kvconform.traces.readers import bodies
from kvconform.traces.readers.entries import RequestText
from kvconform.traces.readers.logs import tools
from kvconform.traces.readers.logs.shapes import (
    NO_FIELD,
    PATH_SEPARATOR,
    decode_json,
    is_pairs,
    object_in,
    pairs_to_object,
)
from kvconform.traces.readers.rows import PROMPT_FIELDS, Row
from kvconform.traces.readers.time_bases import epoch_ticks_per_second
from kvconform.traces.readers.values import BadRow, Fields

_MAX_DEPTH = 6
_CONVERSATION_FIELDS = {"messages", "conversations", "conversation", "choices", "content", *PROMPT_FIELDS}
_TOOLS = re.compile(
    r"(tools|functions|(tool|function)_?(definitions?|defs|schemas?|specs?|declarations|list))(\.\d+.*)?$"
)
_SYSTEM = re.compile(r"(^|\.)system_?(prompt|instructions?|message)$")
_HINTS = ("ool", "unction", "ystem")  # A string without any of these need not be parsed.
_HAS_FIELDS = re.compile(r'\s*("?\{|\[\s*\{\s*"(key|name)")')
_DATE = re.compile(r"(?=.*\d{4}|\d+/\d+/\d+)[\w ,./-]{6,20}[ T:]\d{1,2}:\d\d[\w :.,+()-]{0,30}")
_EPOCH = re.compile(r"\d{10,19}(\.\d+)?")
_NUMBER = re.compile(r"\d+([.,]\d+)?")
_YEARS_OF_A_LOG = (1.5e9, 2.2e9)  # These are 2017 and 2039, in seconds since the epoch.
_NEVER_A_TIME = re.compile(r"(id|seed|hash|tokens|bytes|size|limit|user|key|salt|phone|number|code)s?$")
_ALWAYS_A_TIME = re.compile(r"t|ts|.*timestamp.*|arriv.*|.*_at|(request|send|sent|start)_?time.*")


def _walk_fields(
    holder: Fields, hints: tuple[str, ...] = (), parent_path: str = "", depth: int = _MAX_DEPTH
) -> Iterator[tuple[str, str, Any]]:
    """Yield the name, the parent path and the value of each nested field outside the conversation.

    A string that holds JSON is searched too, if it contains one of `hints` or if `hints` is empty.
    """
    for name, value in holder.items():
        if not value or name in _CONVERSATION_FIELDS:
            continue
        yield name, parent_path, value
        if isinstance(value, str):
            if not _HAS_FIELDS.match(value) or (hints and not any(hint in value for hint in hints)):
                continue
            value = decode_json(value)
        if depth and isinstance(value, dict):
            yield from _walk_fields(value, hints, f"{parent_path}{name}.", depth - 1)
        elif depth and is_pairs(value):
            yield from _walk_fields(pairs_to_object(value), hints, f"{parent_path}{name}.", depth - 1)


@functools.lru_cache(4096)
def _kind_of(name: str) -> str | None:
    """Return "tools" or "system" if a field's name suggests that content, and otherwise None."""
    name = name[-100:].lower()
    if _TOOLS.search(name):
        return "tools"
    return "system" if _SYSTEM.search(name) else None


def _tool_names(value: Any) -> set[str]:
    """Return the names of the tools in a value, which may be one definition, a list, or an object by name."""
    parsed = decode_json(value)
    if isinstance(parsed, dict) and not tools.is_a_definition(parsed):
        return {
            name
            for name, definition in parsed.items()
            if tools.is_a_definition({"name": name} | object_in(definition))
        }
    definitions = [
        definition
        for definition in map(decode_json, parsed if isinstance(parsed, list) else [parsed])
        if tools.is_a_definition(definition)
    ]
    return tools.names_of(tools.tools_in(definitions))


def prompt_fields(fields: Fields) -> Iterator[tuple[str, str, set[str]]]:
    """Yield each field that holds tools or a system prompt.

    Each item is the kind ("tools" or "system"), the field's path and the names of its tools.
    """
    for name, parent_path, value in _walk_fields(fields, _HINTS):
        kind = _kind_of(name)
        if kind == "system":
            yield kind, parent_path + name, set()
        elif kind == "tools" and (names := _tool_names(value)):
            yield kind, parent_path + name, names


def time_field(fields: Fields, only_dates: bool = False) -> str | None:
    """Return the path of the shallowest field that holds a date, or that is named like a request's time."""
    paths = [
        parent_path + name
        for name, parent_path, value in _walk_fields(fields)
        if name != "tools" and _is_a_time(name.lower(), value, only_dates)
    ]
    return min(paths, key=lambda path: (path.count("."), "end" in path.lower()), default=None)


def _is_a_time(name: str, value: Any, only_dates: bool) -> bool:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return isinstance(value, datetime)
    text = str(value)[:100]
    if not _NUMBER.fullmatch(text):
        return ":" in text and bool(_DATE.fullmatch(text))
    if _EPOCH.fullmatch(text) and (ticks := epoch_ticks_per_second(float(text))):
        earliest, latest = _YEARS_OF_A_LOG
        return earliest < float(text) / ticks < latest and not _NEVER_A_TIME.search(name)
    return not only_dates and bool(_ALWAYS_A_TIME.fullmatch(name))


def refuse_unread_prompt(row: Row, text: RequestText, flags: str = "") -> None:
    """Raise BadRow if a row has tools or a system prompt that the request parsed from it lacks.

    Tools in the request itself are assumed to be complete. Tools that the user named with --trace-field may
    be only some of them. `flags` is any flags that the suggested fix also needs.
    """
    named = row.paths["tools"].split(PATH_SEPARATOR) if "tools" in row.paths else []
    seeks_tools = NO_FIELD not in named and (named or not text.body.get("tools"))
    seeks_system = "system" not in row.paths and not bodies.has_a_system_prompt(text)
    if not (seeks_tools or seeks_system):
        return
    known = tools.names_of(text.body.get("tools", ()))
    unread = []
    for kind, path, names in prompt_fields(row.as_logged):
        if kind == "system" and seeks_system:
            raise _unread_field_error(
                "a system prompt", path, f"{flags}--trace-field system=", [path], [NO_FIELD]
            )
        if seeks_tools and names - known:
            known |= names
            unread.append(path)
    if unread:
        raise _unread_field_error(
            "tools", unread[0], f"{flags}--trace-field tools=", named + unread, [*named, NO_FIELD]
        )


def _unread_field_error(what: str, path: str, flag: str, reading: list[str], ignoring: list[str]) -> BadRow:
    """Return the error for an unread field, with the flag values that read it and that ignore it."""
    return BadRow(
        f"the row has {what} in {path}, a field that kvconform does not read, so its prompt would be too "
        f"short. Give {flag}{PATH_SEPARATOR.join(reading)} to read that field, "
        f"or {flag}{PATH_SEPARATOR.join(ignoring)} if the model did not get it."
    )


def refuse_unread_time(row: Row, has_a_number: bool, flags: str = "") -> None:
    """Raise BadRow if a row has a time in a field that was not read.

    `has_a_number` means that a known time field held a plain number. That number may be a duration, so the
    row is still refused if another field holds a date.
    """
    if "time" not in row.paths and (path := time_field(row.as_logged, only_dates=has_a_number)):
        raise BadRow(
            f"its field {path} looks like the request's time, and kvconform does not know that name. Give "
            f"{flags}--trace-field time={path}, or {flags}--trace-field time={NO_FIELD} to replay the "
            "requests in the file's order."
        )


def request_advice(fields: Fields) -> str:
    """Return a sentence that suggests a --trace-field for a row's request, with its path if one is found."""
    if path := _path_to_messages(dict(fields), _MAX_DEPTH * 2):
        return f"If its requests are in {'.'.join(path)}, give --trace-field 'request={'.'.join(path)}'."
    return "For a custom log, name the request's field, as in --trace-field request=call.body."


def _path_to_messages(value: Any, depth: int) -> list[str] | None:
    parsed = decode_json(value)
    if is_pairs(parsed):
        parsed = pairs_to_object(parsed)
    if not depth or not isinstance(parsed, dict | list):
        return None
    if isinstance(parsed, list) and any(_is_user_message(item) for item in parsed):
        return []
    children = parsed.items() if isinstance(parsed, dict) else (("*", item) for item in parsed)
    for name, item in children:
        if (below := _path_to_messages(item, depth - 1)) is not None:
            return [] if name == "messages" and not below else [name, *below]
    return None


def _is_user_message(message: Any) -> bool:
    return isinstance(message, dict) and message.get("role") == "user"


def is_a_session_event(fields: Fields) -> bool:
    """Return whether a row holds a single user message, as the rows of an agent's session file do."""
    return _is_user_message(fields) or any(
        _is_user_message(decode_json(fields.get(name))) for name in ("message", "payload")
    )
