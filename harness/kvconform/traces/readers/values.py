"""Parsing of a row's field values, in the varied forms that people and spreadsheets write."""

import json
import math
import re
from collections.abc import Hashable, Iterable, Mapping
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import msgspec

from kvconform.support import limits

Fields = Mapping[str, Any]

_WHOLE_NUMBER = re.compile(r"[+-]?\d{1,100}([.,]0+)?")
_GROUPED_DIGITS = re.compile(r"[+-]?[1-9]\d{0,2}([.,]\d{3})+")
# This matches a number as programs and spreadsheets write it: an integer, or with a fraction or an exponent.
_SPELLS_A_NUMBER = re.compile(r"(0|-?[1-9][0-9]{0,99})([.,][0-9]+([eE][+-]?[0-9]+)?|[eE][+-][0-9]+)?")
_WHOLE_LABEL = re.compile(r"(\d+)[.,]0{1,2}")
_LARGEST_EXACT_FLOAT = 2**53


class BadRow(ValueError):
    """An error in one row. The code that catches it adds the file and the line to the message."""

    model: str | None = None
    """The model that the row is for, if that field could be read."""


class IgnoredRow(Exception):
    """Raised for a row that is left out of the trace without being an error, such as a rejected call.

    The message completes the phrase "N rows that ...".
    """

    @classmethod
    def not_a_generation(cls) -> "IgnoredRow":
        return cls("are not for text generation")

    @classmethod
    def duplicate(cls) -> "IgnoredRow":
        return cls("are in the log twice")


def unsupported_type_error(what: str, kind: object) -> BadRow:
    """Return the error for an unsupported type of tool, item or message part.

    The message names the type only if it is a plain word, so that it cannot quote part of a prompt.
    """
    name = kind if re.fullmatch(r"[a-z_]{1,40}", str(kind)) else "unknown"
    return BadRow(
        f"the request has {what} of the type {name}, which kvconform cannot convert to tokens. "
        "Give --skip-bad-rows to leave such rows out."
    )


def short_repr(value: object) -> str:
    """Return a value's repr, shortened to 40 characters for an error message."""
    text = repr(value)
    return text if len(text) <= 40 else f"{text[:37]}..."


def has(fields: Fields, name: str) -> bool:
    """Return whether a row has the field with a value other than null or the empty string."""
    return fields.get(name) not in (None, "")


def first_present_name(fields: Fields, names: Iterable[str]) -> str | None:
    """Return the first of `names` for which the row has a value, or None."""
    for name in names:
        if name in fields and has(fields, name):
            return name
    return None


def parse_nested_json(value: Any) -> Any:
    """Parse a string that holds a JSON list or object, as table cells do. Return other values unchanged."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        for parse in (msgspec.json.decode, json.loads):  # msgspec is faster, but only json accepts NaN.
            try:
                return parse(value)
            except (ValueError, msgspec.DecodeError, RecursionError):
                continue
    return value


def field(fields: Fields, name: str) -> Any:
    """Return a field's value, or raise BadRow if it is missing or empty."""
    value = fields.get(name)
    if value is None or value == "":
        raise BadRow(f"{name} is missing. Every row needs a value in this field.")
    return value


def whole_number(value: object, name: str) -> int:
    """Convert a value to an int, or raise BadRow if it is fractional, ambiguous or has lost digits."""
    if type(value) is int:
        return value
    if isinstance(value, float) and value.is_integer():
        if abs(value) > _LARGEST_EXACT_FLOAT:
            raise BadRow(f"{name} {value!r} has lost digits. Write it as a whole number.")
        return int(value)
    if isinstance(value, str):
        if _GROUPED_DIGITS.fullmatch(value.strip()):
            raise BadRow(f"{name} {value!r} may be a fraction or thousands. Write it with digits alone.")
        if _WHOLE_NUMBER.fullmatch(value.strip()):
            return int(Decimal(value.replace(",", ".")))
    raise BadRow(f"{name} {short_repr(value)} is not a whole number")


def count(fields: Fields, name: str, minimum: int = 1, maximum: int = limits.PROMPT_TOKENS) -> int:
    """Return a field as an int from `minimum` to `maximum`, or raise BadRow."""
    value = whole_number(field(fields, name), name)
    if value < minimum:
        raise BadRow(f"{name} is {value}, and must be at least {minimum}")
    if value > maximum:
        raise BadRow(f"{name} is {value:,}, over the limit of {maximum:,}")
    return value


def numeric_time(fields: Fields, name: str) -> float:
    """Return a field as a finite, non-negative time in the row's unit, or raise BadRow."""
    value = field(fields, name)
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        raise BadRow(f"{name} {short_repr(value)} is not a number") from None
    if not math.isfinite(number) or number < 0:
        raise BadRow(f"{name} {short_repr(value)} is not a finite time of 0 or more")
    return number


def date_time(fields: Fields, name: str) -> float:
    """Return an ISO 8601 field as seconds since the epoch. A time without a zone is read as UTC."""
    value = field(fields, name)
    try:
        parsed = datetime.fromisoformat(str(value))
    except ValueError:
        raise BadRow(
            f"{name} {short_repr(value)} is not a date and time such as 2024-05-10 13:00:00.25"
        ) from None
    return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()


def items(fields: Fields, name: str) -> list[Any]:
    """Return a field as a list, or raise BadRow."""
    value = parse_nested_json(field(fields, name))
    if not isinstance(value, list):
        raise BadRow(f"{name} is {short_repr(value)}, not a list")
    return value


def _normalize_id(value: object, name: str) -> Hashable:
    """Normalize a block id, so that 7, "7" and 7.0 are the same id.

    Other text, such as "007", is kept as it is. A number that has lost digits raises BadRow.
    """
    if isinstance(value, str) and value and not _SPELLS_A_NUMBER.fullmatch(value.strip()):
        return value
    return whole_number(value, f"{name}: the id")


def ids(fields: Fields, name: str) -> list[Any]:
    """Return a field's block ids, or an empty list if the field is missing.

    The field is a list, or a table cell with ids separated by bars, commas or spaces, optionally in brackets.
    """
    raw_ids = parse_nested_json(fields.get(name))
    if not isinstance(raw_ids, list):
        text = "" if raw_ids is None else str(raw_ids).strip().strip("[]")
        raw_ids = [part.strip("'\"") for part in re.split(r"[|,\s]+", text) if part]
    return raw_ids if set(map(type, raw_ids)) <= {int} else [_normalize_id(value, name) for value in raw_ids]


def label(value: object) -> str | None:
    """Normalize a session or model name, so that 7, "7" and 7.0 are the same. An empty name gives None."""
    if value is None:
        return None
    text = str(value).strip()
    if match := _WHOLE_LABEL.fullmatch(text):
        return match[1]
    return text or None


def is_token_ids(value: object) -> bool:
    return isinstance(value, list) and all(type(token) is int and 0 <= token < 2**31 for token in value)
