"""Evaluation of --trace-field paths, such as `call.messages.0` or `calls.*.body`."""

from collections.abc import Iterator
from typing import Any

from kvconform.support.documents import Document
from kvconform.traces.readers.logs.shapes import (
    decode_json,
    is_pairs,
    normalize_fields,
    normalize_name,
    pairs_to_object,
)
from kvconform.traces.readers.rows import Row, json_row
from kvconform.traces.readers.values import Fields

EACH = "*"


def list_path(path: str) -> str:
    """Return a path up to and including its last `*`, or an empty string if it has no `*`."""
    parts = _parts(path)
    return ".".join(parts[: len(parts) - parts[::-1].index(EACH)]) if EACH in parts else ""


def _parts(path: str) -> list[str]:
    return list(map(normalize_name, path.split(".")))


def _step(value: Any, parts: list[str]) -> tuple[Document, str, list[str]] | None:
    """Follow the start of a path into a value, or return None if no key matches.

    The result is the value as an object, the matching key, and the rest of the path. A key may contain dots.
    """
    container = decode_json(value)
    if isinstance(container, list):
        by_index = {str(index): item for index, item in enumerate(container)}
        container = by_index | pairs_to_object(container) if is_pairs(container) else by_index
    known = {normalize_name(name): name for name in container} if isinstance(container, dict) else {}
    for count in range(len(parts), 0, -1):
        name = known.get(".".join(parts[:count]))
        if name is not None and normalize_fields({name: container[name]}):
            return container, name, parts[count:]
    return None


def at_path(fields: Fields, path: str) -> Any:
    """Return the value at a path, or None. A list of name-value pairs can be indexed by name too."""
    value: Any = fields
    parts = _parts(path)
    while parts:
        if not (step := _step(value, parts)):
            return None
        holder, name, parts = step
        value = holder[name]
    return value


def each_item(row: Row, path: str) -> Iterator[Row]:
    """Yield a copy of the row for each item that the path's `*` matches, with that item under the key `*`."""
    copies = list(_expand_wildcards(row.fields, _parts(list_path(path))))
    for number, fields in enumerate(copies, 1):
        yield Row(f"{row.where}, item {number}", fields)
    if not copies:
        yield row


def _expand_wildcards(value: Any, parts: list[str]) -> Iterator[Any]:
    """Yield a copy of `value` for each match of the path, in which each `*` holds only the matched item."""
    if not parts:
        yield value
    elif parts[0] == EACH:
        container = decode_json(value)
        if not isinstance(container, dict | list):
            return
        items = container.values() if isinstance(container, dict) else container
        yield from ({EACH: copy} for item in items for copy in _expand_wildcards(item, parts[1:]))
    elif step := _step(value, parts):
        holder, name, rest = step
        yield from (holder | {name: copy} for copy in _expand_wildcards(holder[name], rest))


def with_item_fields(fields: Fields, path: str) -> Fields:
    """Return a row's fields, overlaid with the fields of the item that the path's last `*` matched."""
    item_path = list_path(path)
    item = decode_json(at_path(fields, item_path)) if item_path else None
    return {**fields, **json_row("", item).fields} if isinstance(item, dict) else fields
