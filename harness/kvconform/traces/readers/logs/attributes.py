"""Conversion of a span's attributes to one flat form, whichever exporter wrote them."""

from typing import Any

from kvconform.support.documents import Document
from kvconform.traces.readers.logs.shapes import decode_json, is_pairs, pairs_to_object
from kvconform.traces.readers.values import BadRow, Fields

CONTAINERS = ("attributes", "span_attributes", "spanattributes", "tags")
"""The fields in which exporters keep a span's attributes."""
COLUMN_PREFIX = "attributes."
# Some stores turn a dotted name into nested objects. Any other object is a value, such as a tool's schema.
_NAMESPACES = {
    *("llm", "gen_ai", "openinference", "span", "operation", "session", "conversation", "error"),
    *("input", "output", "request", "response", "choice", "usage", "cache_read", "token_count"),
    *("prompt_details", "tool", "tool_call", "function", "message", "message_content", "image"),
}
ATTRIBUTES_LOST = (
    "some of the span's prompt attributes are missing, which happens when a span is over OpenTelemetry's "
    "limit of 128 attributes. Raise OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT in the application, or give "
    "--skip-bad-rows to leave such rows out."
)


def attributes_of(span: Fields) -> Document:
    """Return a span's attributes by their dotted names. In a table, each may be a separate column."""
    for name in CONTAINERS:
        if name not in span:
            continue
        container = decode_json(span[name])
        if is_pairs(container):
            return pairs_to_object(container)
        if container and isinstance(container, dict):
            return _flatten(container)
    return _flatten({name.removeprefix(COLUMN_PREFIX): value for name, value in span.items()})


def with_attributes_by_name(span: Fields) -> Fields:
    """Return a span with its attribute list converted to an object, which saves later steps that work."""
    container: Any = span.get("attributes")
    return {**span, "attributes": pairs_to_object(container)} if is_pairs(container) else span


def _flatten(nested: Fields) -> Document:
    flat: Document = {}
    for name, value in nested.items():
        if isinstance(value, dict) and name.rpartition(".")[2] in _NAMESPACES:
            flat |= {f"{name}.{inner}": item for inner, item in _flatten(value).items()}
        elif value is not None:
            flat[name] = value
    return flat


def numbered_items(attributes: Fields, name: str) -> list[Document]:
    """Return the items of a list that is spread over attributes such as `name.0.role` and `name.1.role`.

    A list that a store has already reassembled is accepted too. A gap in the numbers raises BadRow.
    """
    reassembled: Any = decode_json(attributes.get(name))
    if isinstance(reassembled, list) and all(isinstance(item, dict) for item in reassembled):
        return [_flatten(item) for item in reassembled]
    items: dict[int, Document] = {}
    prefix = f"{name}."
    for key, value in attributes.items():
        if key.startswith(prefix):
            number, _, rest = key[len(prefix) :].partition(".")
            if number.isdecimal() and len(number) < 10:
                items.setdefault(int(number), {})[rest] = value
    if items and max(items) >= len(items):
        raise BadRow(ATTRIBUTES_LOST)
    return [items[number] for number in range(len(items))]


def first_value(attributes: Fields, *names: str) -> Any:
    """Return the first non-empty value among the named attributes, or None."""
    for name in names:
        if (value := attributes.get(name)) is not None and value != "":
            return value
    return None
