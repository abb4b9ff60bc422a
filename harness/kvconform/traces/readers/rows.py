"""Reading of a JSON, JSONL, CSV or Parquet file, or a vLLM log, as numbered rows of named fields."""

import csv
import functools
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from kvconform.errors import InputError
from kvconform.support import limits
from kvconform.support.documents import parse_json
from kvconform.support.files import reading, text_lines
from kvconform.traces.readers.logs import vllm
from kvconform.traces.readers.values import Fields

PROMPT_FIELDS = ("prompt", "text_input", "input_text", "text")
_TIME_FIELDS = {"arrived_at", "timestamp", "delay", "relative_timestamp"}
_PARQUET_ROWS_AT_ONCE = 256
_HEADER_WITHIN_LINES = 30
_LONGEST_HEADING = 1000
_SHOWN_CHARACTERS = 100
_JSON_DOCUMENT = re.compile(r"\s*(\{\s*$|\[\s*+(\{|$))")
_JSON_OBJECT = re.compile(r"\s*\{")
_NOT_BLANK = re.compile(r"\S")
_DECIMAL_COMMA = re.compile(r"\d+,\d+")
csv.field_size_limit(limits.LINE_CHARACTERS)


@dataclass(frozen=True, slots=True)
class Row:
    """One record of a trace file, with its fields by normalized name."""

    where: str
    """The file and the line or item number, as shown in messages."""
    fields: Fields
    damage: str | None = None
    """The complete error message, if the row could not be split into fields."""
    unfinished: bool = False
    """True if the row is damaged in a way that suggests it was still being written."""
    paths: Mapping[str, str] = field(default_factory=dict)
    """The user's --trace-field paths, by field name."""
    original: Fields | None = None
    """The row's fields before the --trace-field paths were applied."""

    @property
    def as_logged(self) -> Fields:
        return self.original or self.fields


def field_name(heading: str) -> str:
    """Normalize a heading or a JSON key to lower case with underscores.

    A huge heading is truncated first, because no field that kvconform reads has a long name.
    """
    return _normalize(heading[:_LONGEST_HEADING])


@functools.lru_cache
def _normalize(heading: str) -> str:
    return "_".join(heading.lower().replace("-", " ").split())


def read_rows(path: Path, is_header: Callable[[Collection[str]], bool]) -> Iterator[Row]:
    """Return a file's rows, detecting the file type from its suffix or its first lines.

    `is_header` says whether a line's column names are the header of a table that the caller can read.
    """
    if path.suffix.lower() == ".parquet":
        return _parquet_rows(path)
    lines = text_lines(path)
    # Only the start of each skipped line is kept, because a title is never read and a line can be huge.
    skipped_lines: list[str] = []
    for line in itertools.islice(lines, _HEADER_WITHIN_LINES):
        from_here = itertools.chain(skipped_lines, [line], lines)
        if _JSON_DOCUMENT.match(line) and not "".join(skipped_lines).strip():
            return _json_document(path, from_here)
        if _JSON_OBJECT.match(line):
            return _json_lines(path, from_here)
        if vllm.LINE.search(line, 0, vllm.PREFIX_CHARACTERS):
            return _vllm_log_rows(path, from_here)
        for delimiter in ",;\t":
            names = _headings(line, delimiter, f"{path}, line {len(skipped_lines) + 1}")
            if is_header(names):
                return _csv_rows(path, lines, len(skipped_lines) + 1, names, delimiter)
        skipped_lines.append(line.strip()[:_SHOWN_CHARACTERS] + "\n")
    if not any(map(str.strip, skipped_lines)):
        return _json_lines(path, itertools.chain(skipped_lines, lines))
    raise InputError(
        f"{path}: the file is not JSON, and no known CSV header (separated by commas, semicolons or tabs) "
        f"is in its first {_HEADER_WITHIN_LINES} lines. If each line is one prompt, give --trace-format "
        "lines. For a custom log, name the request's column with --trace-field request=NAME."
    )


def plain_lines(path: Path) -> Iterator[Row]:
    """Yield a row for each non-blank line of a file, with the line as its prompt."""
    for number, line in enumerate(text_lines(path), 1):
        if line.strip():
            yield Row(f"{path}, line {number}", {"prompt": line.removesuffix("\n")})


def _vllm_log_rows(path: Path, lines: Iterable[str]) -> Iterator[Row]:
    for where, call in vllm.calls_in(path, lines):
        if isinstance(call, str):
            yield Row(where, {}, f"{where}: {call}", unfinished=call == vllm.DAMAGED)
        else:
            yield Row(where, call)


def _parquet_rows(path: Path) -> Iterator[Row]:
    from pyarrow import ArrowException, parquet  # The import is slow, so it is deferred.

    with reading(path), path.open("rb") as file:
        try:
            batches = parquet.ParquetFile(file).iter_batches(_PARQUET_ROWS_AT_ONCE)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield json_row(f"{path}, row {number}", _without_nulls(row))
        except (ArrowException, OSError) as error:
            raise InputError(
                f"{path}: truncated or damaged Parquet: {error}. Export the file again."
            ) from None


def _without_nulls(value: object) -> object:
    """Remove null fields recursively, since Parquet gives each object all the keys of its column."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return list(map(_without_nulls, value))
    return value


def _headings(line: str, delimiter: str, where: str) -> list[str]:
    if delimiter not in line and field_name(line) not in PROMPT_FIELDS:
        return []
    if line.count(delimiter) >= limits.CSV_COLUMNS:
        raise InputError(
            f"{where}: over the limit of {limits.CSV_COLUMNS:,} columns. Export only the needed columns."
        )
    return list(map(field_name, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))))


def json_row(where: str, value: object) -> Row:
    if not isinstance(value, dict):
        return Row(where, {}, f"{where}: not a JSON object. Each row must be an object with named fields.")
    return Row(where, {field_name(key): item for key, item in value.items()})


def _json_lines(path: Path, lines: Iterable[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            where = f"{path}, line {number}"
            try:
                yield json_row(where, parse_json(line.rstrip(), where))
            except InputError as error:
                yield Row(where, {}, str(error), unfinished=not line.endswith("\n"))


def _json_document(path: Path, lines: Iterable[str]) -> Iterator[Row]:
    parts = []
    size = 0
    for line in lines:
        parts.append(line)
        size += len(line)
        if size > limits.LINE_CHARACTERS:
            raise InputError(
                f"{path}: over the limit of {limits.LINE_CHARACTERS:,} characters for one JSON document. "
                "Split the file, or convert it to JSONL."
            )
    items = list(itertools.chain.from_iterable(_top_level_lists("".join(parts), path)))
    if len(items) == 1 and "".join(parts[:_HEADER_WITHIN_LINES]).lstrip().startswith("{"):
        yield json_row(str(path), items[0])
    else:
        yield from (json_row(f"{path}, item {number}", item) for number, item in enumerate(items, 1))


def _top_level_lists(text: str, path: Path) -> Iterator[list[object]]:
    """Yield each top-level JSON value of a text as a list, since tracers print one value after another."""
    decoder = json.JSONDecoder()
    end = 0
    while start := _NOT_BLANK.search(text, end):
        try:
            value, end = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError):
            # parse_json words the error. Blank lines replace the parsed text to keep line numbers right.
            value = parse_json("\n" * text.count("\n", 0, end) + text[end:], str(path))
            end = len(text)
        yield value if isinstance(value, list) else [value]


def _csv_rows(
    path: Path, lines: Iterable[str], header_line: int, names: list[str], delimiter: str
) -> Iterator[Row]:
    """Yield the rows of a CSV file whose header, at line `header_line`, has already been read."""
    if duplicates := [name for name, times in Counter(names).items() if name and times > 1]:
        raise InputError(
            f"{path}, line {header_line}: the column {duplicates[0]} appears twice. Remove or rename one."
        )
    width = max(position for position, name in enumerate(names, 1) if name)
    headings = names[:width]
    # Prompt cells are not stripped, because their spaces are tokens.
    prompt_columns = {column for column, name in enumerate(names) if name in PROMPT_FIELDS}
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=not prompt_columns, strict=True)
    try:
        for raw in reader:
            where = f"{path}, line {header_line + reader.line_num}"
            cells = [cell if column in prompt_columns else cell.strip() for column, cell in enumerate(raw)]
            if not any(cells) or [field_name(cell) for cell in cells[:width]] == headings:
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
            if delimiter == ";":
                for name in fields.keys() & _TIME_FIELDS:
                    if _DECIMAL_COMMA.fullmatch(fields[name]):
                        fields[name] = fields[name].replace(",", ".")
            yield Row(where, fields)
    except csv.Error as error:
        raise InputError(
            f"{path}, line {header_line + reader.line_num}: damaged CSV: {error}. Check the quoting there."
        ) from None
