"""JSON in and out, and documents checked against the schemas in schemas/."""

import difflib
import functools
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
from msgspec import Struct

from kvconform.errors import InputError
from kvconform.support import limits
from kvconform.support.directories import SCHEMAS
from kvconform.support.files import whole_text
from kvconform.weightless.protocol import Amount as Amount
from kvconform.weightless.protocol import Count as Count

if TYPE_CHECKING:
    from jsonschema import ValidationError

T = TypeVar("T")
Document = dict[str, Any]
Scalar = str | int | float | bool | None
_COMPACT = json.JSONEncoder(separators=(",", ":"))


class StoredStruct(Struct, frozen=True, forbid_unknown_fields=True):
    """A part of a file that we write, and later read back."""


def parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = (
            f"line {error.lineno}, column {error.colno}" if "\n" in text.strip() else f"column {error.colno}"
        )
        raise InputError(f"{where}: truncated or damaged JSON: {error.msg} ({place})") from None
    except RecursionError:
        raise InputError(f"{where}: nested past the limit of {limits.NESTING} levels") from None
    except ValueError:
        raise InputError(f"{where}: holds a number with too many digits") from None


def read_json(path: Path) -> Any:
    return parse_json(whole_text(path, limits.LINE_CHARACTERS), str(path))


def json_text(document: object) -> str:
    return json.dumps(document, sort_keys=True, indent=2) + "\n"


def compact_json(value: object) -> str:
    return _COMPACT.encode(value)


@functools.cache
def schema(name: str) -> Document:
    loaded: Document = read_json(SCHEMAS / f"{name}.schema.json")
    return loaded


def schema_problem(document: object, name: str) -> str | None:
    """The most telling way in which `document` breaks the schema, as 'key: cause'."""
    from jsonschema import Draft202012Validator  # slow to import, and most commands never validate

    errors = list(Draft202012Validator(schema(name)).iter_errors(document))
    if not errors:
        return None
    # Another format version explains all else, and a misspelt key explains the key that it leaves missing.
    error = min(
        errors,
        key=lambda e: (list(e.path) not in (["version"], ["schema"]), e.validator != "additionalProperties"),
    )
    key = ".".join(str(part) for part in error.absolute_path)
    return f"{key}: {_cause(error)}" if key else _cause(error)


def _cause(error: "ValidationError") -> str:
    rules: Any = error.schema
    found: Any = error.instance
    if error.validator == "additionalProperties":
        known = list(rules.get("properties", {}))
        unknown = next(key for key in found if key not in known)
        return f"unknown key {unknown!r}. {suggestion(unknown, known)}"
    if (
        error.validator == "const"
        and type(found) is type(error.validator_value)
        and list(error.path) in (["version"], ["schema"])
    ):
        return f"this kvconform reads {error.validator_value!r}, not {found!r}. A newer one may read it."
    if error.validator in ("not", "oneOf", "anyOf", "pattern") and "description" in rules:
        return str(rules["description"])
    return error.message if len(error.message) < 200 else f"{error.message[:90]} ... {error.message[-90:]}"


def suggestion(word: str, known: list[str]) -> str:
    close = difflib.get_close_matches(word.lower(), known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Known: {', '.join(known)}."


def validated(document: Any, name: str, where: object) -> Document:
    if problem := schema_problem(document, name):
        raise InputError(f"{where}: {problem}")
    checked: Document = document
    return checked


def converted(document: Document, shape: type[T], where: object) -> T:
    try:
        return msgspec.convert(document, shape)
    except msgspec.ValidationError as error:
        raise InputError(f"{where}: {error}") from None
