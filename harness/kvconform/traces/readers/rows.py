"""A JSON, JSONL or CSV file as numbered rows of named fields."""

import csv
import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from kvconform.errors import InputError
from kvconform.support import limits
from kvconform.support.documents import parse_json
from kvconform.support.files import text_lines
from kvconform.traces.readers.values import Fields

_HEADER_WITHIN_LINES = 30
_DECIMAL_COMMA = re.compile(r"\d+,\d+")
csv.field_size_limit(limits.LINE_CHARACTERS)


@dataclass(frozen=True, slots=True)
class Row:
    where: str
    fields: Fields
    damage: str | None = None
    """The whole message, where the row could not be split into fields."""
    unfinished: bool = False


@functools.lru_cache
def field_name(heading: str) -> str:
    return "_".join(heading.lower().replace("-", " ").split())


def read_rows(path: Path, is_header: Callable[[Collection[str]], bool]) -> Iterator[Row]:
    lines = text_lines(path)
    head = list(itertools.islice(lines, _HEADER_WITHIN_LINES))
    filled = [line.strip() for line in head if line.strip()]
    if not filled:
        return _json_lines(path, itertools.chain(head, lines))
    if filled[0] == "{" or re.match(r"\[\s*(\{|$)", filled[0]):
        return _json_document(path, itertools.chain(head, lines))
    if any(line.startswith("{") for line in filled):
        return _json_lines(path, itertools.chain(head, lines))
    for (skipped, line), delimiter in itertools.product(enumerate(head), ",;\t"):
        names = [
            field_name(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        ]
        if is_header(names):
            return _table(path, itertools.chain(head[skipped + 1 :], lines), skipped + 1, names, delimiter)
    raise InputError(
        f"{path}: not JSON, and no known CSV header (separated by commas, semicolons or tabs) is in its "
        f"first {_HEADER_WITHIN_LINES} lines. It begins {filled[0][:100]!r}"
    )


def _json_row(where: str, value: object) -> Row:
    if not isinstance(value, dict):
        return Row(where, {}, f"{where}: not a JSON object")
    return Row(where, {field_name(key): item for key, item in value.items()})


def _json_lines(path: Path, lines: Iterable[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            where = f"{path}, line {number}"
            try:
                yield _json_row(where, parse_json(line.rstrip(), where))
            except InputError as error:
                yield Row(where, {}, str(error), unfinished=not line.endswith("\n"))


def _json_document(path: Path, lines: Iterable[str]) -> Iterator[Row]:
    parts, size = [], 0
    for line in lines:
        parts.append(line)
        size += len(line)
        if size > limits.LINE_CHARACTERS:
            raise InputError(f"{path}: over the limit of {limits.LINE_CHARACTERS:,} characters a JSON value")
    document = parse_json("".join(parts), str(path))
    if isinstance(document, list):
        yield from (_json_row(f"{path}, item {number}", item) for number, item in enumerate(document, 1))
    else:
        yield _json_row(str(path), document)


def _table(path: Path, lines: Iterable[str], skipped: int, names: list[str], delimiter: str) -> Iterator[Row]:
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path}, line {skipped}: the column {twice[0]} appears twice")
    width = max(position for position, name in enumerate(names, 1) if name)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for raw in reader:
            where = f"{path}, line {skipped + reader.line_num}"
            cells = [cell.strip() for cell in raw]
            if not any(cells) or [field_name(cell) for cell in cells[:width]] == names[:width]:
                continue
            if any(cells[len(names) :]):
                yield Row(
                    where,
                    {},
                    f"{where}: {len(cells)} cells under {width} headings. "
                    f"Quote cells that hold {delimiter!r}.",
                )
                continue
            fields = dict(zip(names, cells, strict=False))
            # Spreadsheets that separate by semicolons write decimal commas.
            for name in fields.keys() & {"arrived_at", "timestamp"} if delimiter == ";" else ():
                if _DECIMAL_COMMA.fullmatch(fields[name]):
                    fields[name] = fields[name].replace(",", ".")
            yield Row(where, fields)
    except csv.Error as error:
        raise InputError(f"{path}, line {skipped + reader.line_num}: damaged CSV: {error}") from None
