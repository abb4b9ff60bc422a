"""Objects inside objects, any of which may be JSON in a string."""

import functools
import re
from typing import Any

from kvconform.support.documents import Document
from kvconform.traces.readers.values import BadRow, Fields, nested

_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:')


def opened(value: Any) -> Any:
    """Some exports put JSON in a string twice."""
    if isinstance(value, str) and value.startswith(('"{', '"[')):
        twice = nested(f"[{value}]")
        value = twice[0] if isinstance(twice, list) and len(twice) == 1 else value
    return nested(value)


def is_damaged(value: Any) -> bool:
    """Of a value that was `opened`, and is still JSON's start. Proxies cut long bodies off."""
    return isinstance(value, str) and bool(_JSON_START.match(value))


def object_in(value: Any) -> Document:
    return found if isinstance(found := opened(value), dict) else {}


def objects_in(value: Any, name: str) -> list[Document]:
    found = opened(value)
    if not (isinstance(found, list) and all(isinstance(item, dict) for item in found)):
        raise BadRow(f"{name} is not a list of JSON objects")
    return found


def squeezed(fields: Fields) -> Document:
    """Those that have a value, with startTime and start_time as one name."""
    return {_squeezed(name): value for name, value in fields.items() if value is not None and value != ""}


@functools.lru_cache(1024)
def _squeezed(name: str) -> str:
    return name[:100].lower().replace("_", "").replace("-", "").replace(" ", "")


def at_path(fields: Fields, path: str) -> Any:
    """As in `call.messages.0`. A key may have dots of its own."""
    value: Any = fields
    parts = list(map(_squeezed, path.split(".")))
    while parts:
        value = opened(value)
        if isinstance(value, list):
            value = {str(place): item for place, item in enumerate(value)}
        known = squeezed(value) if isinstance(value, dict) else {}
        taken = next((count for count in range(len(parts), 0, -1) if ".".join(parts[:count]) in known), 0)
        if not taken:
            return None
        value, parts = known[".".join(parts[:taken])], parts[taken:]
    return value
