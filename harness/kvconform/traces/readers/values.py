"""Fields of a row, as people and spreadsheets write them."""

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

_WHOLE = re.compile(r"[+-]?\d{1,100}([.,]0+)?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,]\d{3})+")
# As a program or a spreadsheet writes one: whole, or rounded to a fraction or an exponent.
_SPELLS_A_NUMBER = re.compile(r"(0|-?[1-9][0-9]{0,99})([.,][0-9]+([eE][+-]?[0-9]+)?|[eE][+-][0-9]+)?")
_WHOLE_LABEL = re.compile(r"(\d+)[.,]0{1,2}")
_EXACT_FLOATS = 2**53


class BadRow(ValueError):
    """What is wrong with one row. Whoever catches it knows the file and the line."""

    model: str | None = None
    """The model that the row is for, if that much could be read."""


class IgnoredRow(Exception):
    """A row that no cache saw. The message completes "N rows that ..."."""

    @classmethod
    def as_no_generation(cls) -> "IgnoredRow":
        return cls("are no generation")

    @classmethod
    def as_a_repeat(cls) -> "IgnoredRow":
        return cls("are in the log twice")


def unsupported(what: str, kind: object) -> BadRow:
    """It names the kind only where that is a plain word, and so no part of a prompt."""
    name = kind if re.fullmatch(r"[a-z_]{1,40}", str(kind)) else "unknown"
    return BadRow(
        f"it has {what} of the type {name}, whose tokens are not modelled. "
        "--skip-bad-rows leaves such rows out."
    )


def shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 40 else f"{text[:37]}..."


def has(fields: Fields, name: str) -> bool:
    return fields.get(name) not in (None, "")


def first_of(fields: Fields, names: Iterable[str]) -> str | None:
    """The name that this row uses for a field."""
    for name in names:
        if name in fields and has(fields, name):
            return name
    return None


def nested(value: Any) -> Any:
    """A table's cell holds a list or an object as JSON."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        for parse in (msgspec.json.decode, json.loads):  # the first is faster, and the second takes NaN too
            try:
                return parse(value)
            except (ValueError, msgspec.DecodeError, RecursionError):
                continue
    return value


def field(fields: Fields, name: str) -> Any:
    value = fields.get(name)
    if value is None or value == "":
        raise BadRow(f"{name} is missing")
    return value


def whole_number(value: object, name: str) -> int:
    if type(value) is int:
        return value
    if isinstance(value, float) and value.is_integer():
        if abs(value) > _EXACT_FLOATS:
            raise BadRow(f"{name} {value!r} has lost digits. Write it as a whole number.")
        return int(value)
    if isinstance(value, str):
        if _GROUPED.fullmatch(value.strip()):
            raise BadRow(f"{name} {value!r} may be a fraction or thousands. Write it with digits alone.")
        if _WHOLE.fullmatch(value.strip()):
            return int(Decimal(value.replace(",", ".")))
    raise BadRow(f"{name} {shown(value)} is not a whole number")


def count(fields: Fields, name: str, least: int = 1, most: int = limits.PROMPT_TOKENS) -> int:
    value = whole_number(field(fields, name), name)
    if value < least:
        raise BadRow(f"{name} is {value}, and must be at least {least}")
    if value > most:
        raise BadRow(f"{name} is {value:,}, over the limit of {most:,}")
    return value


def moment(fields: Fields, name: str) -> float:
    value = field(fields, name)
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        raise BadRow(f"{name} {shown(value)} is not a number") from None
    if not math.isfinite(number) or number < 0:
        raise BadRow(f"{name} {shown(value)} is not a finite time from 0 up")
    return number


def date_time(fields: Fields, name: str) -> float:
    value = field(fields, name)
    try:
        parsed = datetime.fromisoformat(str(value))
    except ValueError:
        raise BadRow(f"{name} {shown(value)} is not a date and time such as 2024-05-10 13:00:00.25") from None
    return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()


def items(fields: Fields, name: str) -> list[Any]:
    value = nested(field(fields, name))
    if not isinstance(value, list):
        raise BadRow(f"{name} is {shown(value)}, not a list")
    return value


def _one_id(value: object, name: str) -> Hashable:
    """7, "7" and 7.0 are one. Other text, such as "007", is an id as it stands, unless it has lost digits."""
    if isinstance(value, str) and value and not _SPELLS_A_NUMBER.fullmatch(value.strip()):
        return value
    return whole_number(value, f"{name}: the id")


def ids(fields: Fields, name: str) -> list[Any]:
    """A list or, in a cell, ids joined by bars, commas or spaces, perhaps in brackets."""
    found = nested(fields.get(name))
    if not isinstance(found, list):
        text = "" if found is None else str(found).strip().strip("[]")
        found = [part.strip("'\"") for part in re.split(r"[|,\s]+", text) if part]
    return found if set(map(type, found)) <= {int} else [_one_id(value, name) for value in found]


def label(value: object) -> str | None:
    """A session or model name, with 7, "7" and 7.0 as one."""
    if value is None:
        return None
    text = str(value).strip()
    return found[1] if (found := _WHOLE_LABEL.fullmatch(text)) else text or None


def is_token_ids(value: object) -> bool:
    return isinstance(value, list) and all(type(token) is int and 0 <= token < 2**31 for token in value)
