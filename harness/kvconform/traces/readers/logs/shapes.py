"""Helpers for nested log objects, any of which may be stored as JSON in a string."""

import functools
import re
from typing import Any

from kvconform.support.documents import Document
from kvconform.traces.readers.values import BadRow, Fields, parse_nested_json

NO_FIELD = "none"
"""The --trace-field path that means the log has no such field, even if a field looks like one."""
PATH_SEPARATOR = "+"
"""The separator between the --trace-field paths of several fields that each hold some of the tools."""
SHAPE_ERRORS = (KeyError, IndexError, TypeError, AttributeError, RecursionError)
"""The exceptions that reading a value of an unexpected shape can raise."""
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:')


def decode_json(value: Any) -> Any:
    """Parse a string that holds a JSON list or object, even if an export encoded it twice.

    Any other value is returned unchanged.
    """
    if not isinstance(value, str):
        return value
    if value.startswith(('"{', '"[')):
        decoded = parse_nested_json(f"[{value}]")
        value = decoded[0] if isinstance(decoded, list) and len(decoded) == 1 else value
    return parse_nested_json(value)


def is_damaged_json(value: Any) -> bool:
    """Return whether a value that was already passed to `decode_json` still looks like the start of JSON.

    Such a string failed to parse, usually because a proxy truncated a long body.
    """
    return isinstance(value, str) and bool(_JSON_START.match(value))


def object_in(value: Any) -> Document:
    """Return a value as an object, parsing JSON in a string. Anything else gives an empty dict."""
    if value is None:
        return {}
    parsed = decode_json(value)
    return parsed if isinstance(parsed, dict) else {}


def objects_in(value: Any, name: str) -> list[Document]:
    """Return a value as a list of objects, or raise BadRow with the field's `name`."""
    parsed = decode_json(value)
    if not (isinstance(parsed, list) and all(isinstance(item, dict) for item in parsed)):
        raise BadRow(f"{name} is not a list of JSON objects. Give --skip-bad-rows to leave such rows out.")
    return parsed


def normalize_fields(fields: Fields) -> Document:
    """Return the non-empty fields under normalized names, so that startTime and start_time are the same."""
    return {
        normalize_name(name): value for name, value in fields.items() if value is not None and value != ""
    }


@functools.lru_cache(1024)
def normalize_name(name: str) -> str:
    return name[:100].lower().replace("_", "").replace("-", "").replace(" ", "")


def is_pairs(value: Any) -> bool:
    """Return whether a value is a list of name-value pairs, as attributes and headers are."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("key" in first or ("name" in first and "value" in first))


def pairs_to_object(pairs: list[Any]) -> Document:
    """Convert a list of name-value pairs to an object."""
    return {
        str(pair.get("key") or pair.get("name")): _unwrap_otlp_value(pair.get("value"))
        for pair in pairs
        if isinstance(pair, dict)
    }


def _unwrap_otlp_value(value: Any) -> Any:
    """Unwrap an OTLP value, which is an object keyed by the value's type, such as `stringValue`."""
    if not isinstance(value, dict) or len(value) > 1:
        return value
    for kind, inner in value.items():
        if not kind.endswith(("Value", "_value")):
            return value
        if not isinstance(inner, dict):
            return inner
        items = inner["values"] if isinstance(inner.get("values"), list) else []
        return pairs_to_object(items) if kind.startswith("kvlist") else list(map(_unwrap_otlp_value, items))
    return None
