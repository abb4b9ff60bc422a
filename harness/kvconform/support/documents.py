"""Reads and writes JSON, and validates documents against the schemas in schemas/."""

import difflib
import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
from msgspec import Struct

from kvconform.errors import InputError
from kvconform.support import limits
from kvconform.support.directories import SCHEMAS
from kvconform.support.files import read_whole_text
from kvconform.support.wording import count_text
from kvconform.weightless.protocol import Amount as Amount
from kvconform.weightless.protocol import Count as Count

if TYPE_CHECKING:
    from jsonschema import ValidationError

T = TypeVar("T")
Document = dict[str, Any]
Scalar = str | int | float | bool | None
_COMPACT = json.JSONEncoder(separators=(",", ":"))
_TYPE_NAMES = {
    "integer": "a whole number",
    "number": "a number",
    "string": "text",
    "boolean": "a boolean (true or false)",
    "array": "a list",
    "object": "a mapping",
    "null": "null",
}
_NUMBER_BOUNDS = {
    "minimum": "is less than the minimum of",
    "maximum": "is greater than the maximum of",
    "exclusiveMinimum": "is too small. It must be greater than",
    "exclusiveMaximum": "is too large. It must be less than",
}
_SIZE_BOUNDS = {
    "minLength": ("at least", "character"),
    "maxLength": ("at most", "character"),
    "minItems": ("at least", "item"),
    "maxItems": ("at most", "item"),
    "minProperties": ("at least", "key"),
    "maxProperties": ("at most", "key"),
}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]{1,30})?([eE][-+]?[0-9]{1,2})?")
_FORMAT_VERSION_KEYS = (["version"], ["schema"])


class StoredStruct(Struct, frozen=True, forbid_unknown_fields=True):
    """The base class of every struct that kvconform writes to a file and later reads back."""


def parse_json(text: str, where: str) -> Any:
    """Parse JSON text, or raise an InputError that starts with `where`."""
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
        raise InputError(f"{where}: the JSON has a number with too many digits") from None


def read_json(path: Path) -> Any:
    return parse_json(read_whole_text(path, limits.LINE_CHARACTERS), str(path))


def json_text(document: object) -> str:
    """Return a document as indented JSON with sorted keys and a final newline."""
    return json.dumps(document, sort_keys=True, indent=2) + "\n"


def compact_json(value: object) -> str:
    return _COMPACT.encode(value)


@functools.cache
def schema(name: str) -> Document:
    """Return the JSON schema in schemas/NAME.schema.json."""
    loaded: Document = read_json(SCHEMAS / f"{name}.schema.json")
    return loaded


def schema_problem(document: object, name: str) -> str | None:
    """Return the most useful way in which `document` violates the named schema, as 'key: cause', or None.

    The message quotes no text value but a format's name, because text could be a secret or a prompt.
    """
    from jsonschema import Draft202012Validator  # It is slow to import, and most commands never validate.

    errors = list(Draft202012Validator(schema(name)).iter_errors(document))
    if not errors:
        return None
    # Another format version explains all else, and a misspelt key explains the key that it leaves missing.
    error = min(
        errors,
        key=lambda e: (list(e.path) not in _FORMAT_VERSION_KEYS, e.validator != "additionalProperties"),
    )
    error = next(filter(_is_fixed_by_unquoting, _innermost_errors(error)), error)
    key = ".".join(str(part) for part in error.absolute_path)
    return f"{key}: {_explain(error)}" if key else _explain(error)


def _innermost_errors(error: "ValidationError") -> Iterator["ValidationError"]:
    """Yield the errors of each alternative of a failed oneOf or anyOf, or else the error itself."""
    if not error.context:
        yield error
    for inner in error.context or ():
        yield from _innermost_errors(inner)


def _is_fixed_by_unquoting(error: "ValidationError") -> bool:
    """Return whether the value is a quoted number or boolean that would meet the failed rule if unquoted."""
    from jsonschema import Draft202012Validator

    value = error.instance
    if error.validator not in ("const", "enum", "type") or not isinstance(value, str):
        return False
    if "propertyNames" in error.absolute_schema_path:
        return False
    if not (value.lower() in ("true", "false") or _NUMBER.fullmatch(value)):
        return False
    rule: Document = {str(error.validator): error.validator_value}
    return Draft202012Validator(rule).is_valid(json.loads(value.lower()))


def _explain(error: "ValidationError") -> str:
    """Return what a value is and what it must be. jsonschema's own message would quote the value."""
    keyword = str(error.validator)
    rules: Any = error.schema
    expected: Any = error.validator_value
    found: Any = error.instance
    if keyword == "additionalProperties":
        known = list(rules.get("properties", {}))
        unknown = next(key for key in found if key not in known)
        return f"unknown key {unknown!r}. {suggestion(unknown, known)}"
    if keyword == "enum" and "propertyNames" in error.absolute_schema_path:
        return f"unknown key {found!r}. {suggestion(found, expected)}"
    if keyword == "const" and type(found) is type(expected) and list(error.path) in _FORMAT_VERSION_KEYS:
        shown = repr(found) if re.fullmatch(r"[\w.-]{1,40}", str(found)) else "this format"
        return f"this kvconform reads {expected!r}, not {shown}. A newer one may read it."
    if keyword in ("const", "enum", "type"):
        return _explain_wrong_value(error)
    if keyword in ("not", "oneOf", "anyOf", "pattern") and "description" in rules:
        return str(rules["description"])
    if keyword == "required":
        missing = next(key for key in expected if key not in found)
        return f"{missing!r} is a required key, and it is missing. Add it."
    if keyword == "dependentRequired":
        key, missing = next(
            (key, other) for key in expected if key in found for other in expected[key] if other not in found
        )
        return f"the key {key!r} needs the key {missing!r} too. Add {missing!r}, or remove {key!r}."
    if keyword in _NUMBER_BOUNDS:
        shown = f"{found:,}" if abs(found) < 10**30 else "the number"
        return f"{shown} {_NUMBER_BOUNDS[keyword]} {expected:,}."
    if keyword in _SIZE_BOUNDS:
        bound, unit = _SIZE_BOUNDS[keyword]
        return f"it has {count_text(len(found), unit)}, but must have {bound} {count_text(expected, unit)}."
    if keyword == "uniqueItems":
        return "the list has the same item more than once. Remove the repeats."
    if keyword == "pattern":
        return f"its text must match the regular expression {expected}"
    return f"it is {_describe_type(found)} in a form that is not allowed here (the schema's {keyword} rule)."


def _explain_wrong_value(error: "ValidationError") -> str:
    """Return the message for a failed const, enum or type rule."""
    expected: Any = error.validator_value
    found: Any = error.instance
    allowed = expected if error.validator != "const" and isinstance(expected, list) else [expected]
    if error.validator == "type":
        wanted = " or ".join(_TYPE_NAMES[name] for name in allowed)
    else:
        wanted = ", ".join(value if isinstance(value, str) else json.dumps(value) for value in allowed)
        if len(allowed) > 1:
            wanted = f"one of {wanted}"
    if _is_fixed_by_unquoting(error):
        kind = "a number" if _NUMBER.fullmatch(found) else "a boolean"
        return f"it is {kind} in quotes, which makes it text, but must be {wanted}. Remove the quotes."
    if error.validator != "type" and type(found) in map(type, allowed):
        words = [value for value in allowed if isinstance(value, str)]
        close = difflib.get_close_matches(str(found)[:100].lower(), words, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        return f"its value is not allowed. It must be {wanted}.{hint}"
    needs_quotes = error.validator == "type" and "string" in allowed and isinstance(found, int | float)
    hint = " Put it in quotes." if needs_quotes else ""
    return f"it is {_describe_type(found)}, but must be {wanted}.{hint}"


def _describe_type(value: object) -> str:
    """Return the type of a JSON or YAML value in a user's words."""
    names: dict[type, str] = {
        type(None): "empty",
        bool: "a boolean",
        int: "a whole number",
        float: "a decimal number",
        str: "text",
        list: "a list",
        dict: "a mapping",
    }
    return names.get(type(value), f"a {type(value).__name__} value")


def suggestion(word: str, known: list[str]) -> str:
    """Return a sentence that names the known word closest to `word`, or else lists all known words."""
    close = difflib.get_close_matches(word.lower(), known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Known: {', '.join(known)}."


def validate_document(document: Any, name: str, where: object) -> Document:
    """Return `document` if it matches the named schema, or raise an InputError that starts with `where`."""
    if problem := schema_problem(document, name):
        raise InputError(f"{where}: {problem}")
    checked: Document = document
    return checked


def convert_document(document: Document, target_type: type[T], where: object) -> T:
    """Convert a document to `target_type`, or raise an InputError that starts with `where`."""
    try:
        return msgspec.convert(document, target_type)
    except msgspec.ValidationError as error:
        raise InputError(f"{where}: {error}") from None
