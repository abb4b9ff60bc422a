"""Search for the logged calls in a JSON document, however its exporter has nested them."""

from collections.abc import Iterator
from typing import Any

from kvconform.support import limits
from kvconform.traces.readers.logs import attributes, overlooked
from kvconform.traces.readers.logs.calls import has_a_time
from kvconform.traces.readers.logs.envelopes import is_a_log, is_a_record
from kvconform.traces.readers.logs.shapes import decode_json
from kvconform.traces.readers.rows import Row, json_row
from kvconform.traces.readers.values import Fields

# These fields describe a record's call, so they are not searched. A span in one is part of a prompt or reply.
_RECORD_CONTENT_FIELDS = {
    *attributes.CONTAINERS,
    "input",
    "output",
    "metadata",
    "request",
    "response",
    "body",
}
_ID_FIELDS = ("span_id", "spanid", "id")


def split_into_calls(row: Row, keeps_lists: bool) -> Iterator[Row]:
    """Yield each span, observation, HAR entry or gateway row nested in a row, or else the row itself.

    With `keeps_lists`, attribute lists stay as they were logged, since a --trace-field path may index them.
    """
    if is_a_record(row.fields):
        yield row
        nested_calls = _search_record(row.fields, limits.NESTING)
    elif "messages" in row.fields or is_a_log(row.fields):
        nested_calls = iter(())
        yield row
    else:
        inside = list(_search_object({name: decode_json(value) for name, value in row.fields.items()}))
        nested_calls = iter(inside)
        if not inside:
            yield row
    for number, fields in enumerate(nested_calls, 1):
        yield Row(
            f"{row.where}, item {number}",
            fields if keeps_lists else attributes.with_attributes_by_name(fields),
        )


def _search_object(
    wrapper: Fields, depth: int = limits.NESTING, ancestors: tuple[Fields, ...] = ()
) -> Iterator[Fields]:
    """Yield the calls at any depth of an object. `ancestors` holds the objects that enclose it."""
    if depth <= 0:
        return
    ancestors = (*ancestors, wrapper)
    for value in wrapper.values():
        if isinstance(value, list):
            yield from _search_list(value, depth, ancestors)
        elif isinstance(value, dict):
            fields = json_row("", value).fields
            if is_a_record(fields):
                yield fields
                yield from _search_record(fields, depth - 1)
            else:
                yield from _search_object(value, depth - 1, ancestors)


def _search_list(items: list[Any], depth: int, ancestors: tuple[Fields, ...]) -> Iterator[Fields]:
    """Yield the calls at any depth of a list.

    If some of the list's objects are calls, all are yielded, so that a malformed call is refused or counted.
    """
    if depth <= 0 or not items or not isinstance(items[0], dict | list | None):
        return
    rows = [json_row("", item).fields for item in items if isinstance(item, dict)]
    if any(map(is_a_record, rows)):
        for fields in rows:
            yield fields
            yield from _search_record(fields, depth - 1)
    elif (calls := list(filter(is_a_log, rows))) and _are_self_contained(calls, ancestors):
        yield from rows
    else:
        for item in items:
            if isinstance(item, dict):
                yield from _search_object(item, depth - 1, ancestors)
            elif isinstance(item, list):
                yield from _search_list(item, depth - 1, ancestors)


def _search_record(record: Fields, depth: int) -> Iterator[Fields]:
    """Yield the records nested in a record, as in a tree of spans, each with its enclosing span's id."""
    rest = {
        name: value
        for name, value in record.items()
        if isinstance(value, dict | list)
        and name not in _RECORD_CONTENT_FIELDS
        and not name.startswith("attributes.")
    }
    if not rest:
        return
    for child in _search_object(rest, depth):
        if is_a_record(child):
            trace = {name: record[name] for name in ("trace_id", "traceid") if name in record}
            yield {"enclosing_span": attributes.first_value(record, *_ID_FIELDS), **trace, **child}


def _are_self_contained(calls: list[Fields], wrappers: tuple[Fields, ...]) -> bool:
    """Return whether a gateway's rows need no tools, system prompt or time from their enclosing objects."""
    are_timed = all(map(has_a_time, calls))
    return not any(
        next(overlooked.prompt_fields(wrapper), None) or (not are_timed and overlooked.time_field(wrapper))
        for wrapper in wrappers
    )
