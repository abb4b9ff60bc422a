"""Searching a row for what its reader did not find: tools, a system prompt, a time or the request itself.

Each would change the result in silence, so the row is refused with the flag that reads it.
"""

import functools
import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from kvconform.traces.readers import bodies
from kvconform.traces.readers.entries import RequestText
from kvconform.traces.readers.logs import tools
from kvconform.traces.readers.logs.shapes import AND, NO_FIELD, by_key, is_pairs, object_in, opened
from kvconform.traces.readers.rows import PROMPT_FIELDS, Row
from kvconform.traces.readers.time_bases import ticks_of_an_epoch
from kvconform.traces.readers.values import BadRow, Fields

_DEEPEST = 6
_CONVERSATION = {"messages", "conversations", "conversation", "choices", "content", *PROMPT_FIELDS}
_TOOLS = re.compile(
    r"(tools|functions|(tool|function)_?(definitions?|defs|schemas?|specs?|declarations|list))(\.\d+.*)?$"
)
_SYSTEM = re.compile(r"(^|\.)system_?(prompt|instructions?|message)$")
_HINTS = ("ool", "unction", "ystem")  # a string without any of these need not be parsed
_HAS_FIELDS = re.compile(r'\s*("?\{|\[\s*\{\s*"(key|name)")')
_DATE = re.compile(r"(?=.*\d{4}|\d+/\d+/\d+)[\w ,./-]{6,20}[ T:]\d{1,2}:\d\d[\w :.,+()-]{0,30}")
_EPOCH = re.compile(r"\d{10,19}(\.\d+)?")
_NUMBER = re.compile(r"\d+([.,]\d+)?")
_YEARS_OF_A_LOG = (1.5e9, 2.2e9)  # 2017 to 2039, in seconds
_NEVER_A_TIME = re.compile(r"(id|seed|hash|tokens|bytes|size|limit|user|key|salt|phone|number|code)s?$")
_ALWAYS_A_TIME = re.compile(r"t|ts|.*timestamp.*|arriv.*|.*_at|(request|send|sent|start)_?time.*")


def _fields(
    holder: Fields, hints: tuple[str, ...] = (), above: str = "", depth: int = _DEEPEST
) -> Iterator[tuple[str, str, Any]]:
    """Yield the name, the path above it and the value of each field outside the conversation.

    JSON in a string is searched if it has one of the hints, or if there are none.
    """
    for name, value in holder.items():
        if not value or name in _CONVERSATION:
            continue
        yield name, above, value
        if isinstance(value, str):
            if not _HAS_FIELDS.match(value) or (hints and not any(hint in value for hint in hints)):
                continue
            value = opened(value)
        if depth and isinstance(value, dict):
            yield from _fields(value, hints, f"{above}{name}.", depth - 1)
        elif depth and is_pairs(value):
            yield from _fields(by_key(value), hints, f"{above}{name}.", depth - 1)


@functools.lru_cache(4096)
def _kind_of(name: str) -> str | None:
    name = name[-100:].lower()
    return "tools" if _TOOLS.search(name) else "system" if _SYSTEM.search(name) else None


def _tool_names(value: Any) -> set[str]:
    """Return the names of the tools that a value defines, as one definition, a list or an object of them."""
    found = opened(value)
    if isinstance(found, dict) and not tools.is_a_definition(found):
        return {name for name, one in found.items() if tools.is_a_definition({"name": name} | object_in(one))}
    listed = [
        one
        for one in map(opened, found if isinstance(found, list) else [found])
        if tools.is_a_definition(one)
    ]
    return tools.names_of(tools.tools_in(listed))


def prompt_fields(fields: Fields) -> Iterator[tuple[str, str, set[str]]]:
    """Yield "tools" or "system" for each field that defines such, with its path and its tools' names."""
    for name, above, value in _fields(fields, _HINTS):
        kind = _kind_of(name)
        if kind == "system":
            yield kind, above + name, set()
        elif kind == "tools" and (names := _tool_names(value)):
            yield kind, above + name, names


def time_field(fields: Fields, only_dates: bool = False) -> str | None:
    """Return the path of the shallowest field that holds a date, or that is named like a request's time."""
    paths = [
        above + name
        for name, above, value in _fields(fields)
        if name != "tools" and _is_a_time(name.lower(), value, only_dates)
    ]
    return min(paths, key=lambda path: (path.count("."), "end" in path.lower()), default=None)


def _is_a_time(name: str, value: Any, only_dates: bool) -> bool:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return isinstance(value, datetime)
    text = str(value)[:100]
    if not _NUMBER.fullmatch(text):
        return ":" in text and bool(_DATE.fullmatch(text))
    if _EPOCH.fullmatch(text) and (ticks := ticks_of_an_epoch(float(text))):
        earliest, latest = _YEARS_OF_A_LOG
        return earliest < float(text) / ticks < latest and not _NEVER_A_TIME.search(name)
    return not only_dates and bool(_ALWAYS_A_TIME.fullmatch(name))


def refuse_unread_prompt(row: Row, text: RequestText, flags: str = "") -> None:
    """Raise BadRow if a row has tools or a system prompt that its request lacks.

    A request's own tools are taken as complete. Tools that the user has pointed at may be only a part.
    """
    named = row.paths["tools"].split(AND) if "tools" in row.paths else []
    seeks_tools = NO_FIELD not in named and (named or not text.body.get("tools"))
    seeks_system = "system" not in row.paths and not bodies.has_a_system_prompt(text)
    if not (seeks_tools or seeks_system):
        return
    known, unread = tools.names_of(text.body.get("tools", ())), []
    for kind, path, names in prompt_fields(row.as_logged):
        if kind == "system" and seeks_system:
            raise _unread("a system prompt", path, f"{flags}--trace-field system=", [path], [NO_FIELD])
        if seeks_tools and names - known:
            known |= names
            unread.append(path)
    if unread:
        raise _unread("tools", unread[0], f"{flags}--trace-field tools=", named + unread, [*named, NO_FIELD])


def _unread(what: str, path: str, flag: str, reading: list[str], ignoring: list[str]) -> BadRow:
    return BadRow(
        f"it has {what} in {path}, a field that kvconform does not read, so its prompt would be too short. "
        f"Give {flag}{AND.join(reading)} to read that field, or {flag}{AND.join(ignoring)} if the model did "
        "not get it."
    )


def refuse_unread_time(row: Row, has_a_number: bool, flags: str = "") -> None:
    """Raise BadRow if a row has a time that was not read.

    A plain number under a known name may be a duration, so a date beside it is refused too.
    """
    if "time" not in row.paths and (path := time_field(row.as_logged, only_dates=has_a_number)):
        raise BadRow(
            f"its field {path} looks like the request's time, and kvconform does not know that name. Give "
            f"{flags}--trace-field time={path}, or {flags}--trace-field time={NO_FIELD} to replay the "
            "requests in the file's order."
        )


def request_advice(fields: Fields) -> str:
    """Return a sentence with the flag that names a row's request, as exactly as the row allows."""
    if path := _path_to_messages(dict(fields), _DEEPEST * 2):
        return f"If its requests are in {'.'.join(path)}, give --trace-field 'request={'.'.join(path)}'."
    return "In a log of your own, name the request's field, as in --trace-field request=call.body."


def _path_to_messages(value: Any, depth: int) -> list[str] | None:
    found = opened(value)
    if is_pairs(found):
        found = by_key(found)
    if not depth or not isinstance(found, dict | list):
        return None
    if isinstance(found, list) and any(_is_asked(item) for item in found):
        return []
    for name, item in found.items() if isinstance(found, dict) else (("*", item) for item in found):
        if (below := _path_to_messages(item, depth - 1)) is not None:
            return [] if name == "messages" and not below else [name, *below]
    return None


def _is_asked(message: Any) -> bool:
    return isinstance(message, dict) and message.get("role") == "user"


def is_an_event(fields: Fields) -> bool:
    """Return whether a row holds one message of a user, as the session files of agents do."""
    return _is_asked(fields) or any(_is_asked(opened(fields.get(name))) for name in ("message", "payload"))
