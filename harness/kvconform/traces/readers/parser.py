"""Recognizing a source's format, and parsing its rows by that."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from kvconform.errors import InputError
from kvconform.support.files import TruncatedFile
from kvconform.traces.readers.entries import Entry, TraceFormat
from kvconform.traces.readers.formats import FORMATS, nearest_format
from kvconform.traces.readers.logs import overlooked
from kvconform.traces.readers.logs.calls import MISSHAPEN
from kvconform.traces.readers.logs.envelopes import with_named_fields
from kvconform.traces.readers.logs.joining import with_their_answers
from kvconform.traces.readers.logs.nesting import single_calls
from kvconform.traces.readers.logs.paths import at_path, each_item, list_path, with_its_item
from kvconform.traces.readers.logs.shapes import AND, NO_FIELD, SHAPE_ERRORS
from kvconform.traces.readers.logs.tools import tools_in
from kvconform.traces.readers.options import ReadOptions
from kvconform.traces.readers.rows import Row, field_name, plain_lines, read_rows
from kvconform.traces.readers.text_formats import REQUESTS
from kvconform.traces.readers.values import BadRow, IgnoredRow

_ROWS_BEFORE_A_CALL = 200


class TraceParser:
    def __init__(self, options: ReadOptions, takes_text: bool) -> None:
        self._options, self._takes_text, self._paths = options, takes_text, options.fields or {}
        self._named_format = FORMATS.get(options.format or "", REQUESTS if options.fields else None)
        self.format = self._named_format
        self.unseen_fields = {
            path: name
            for name, paths in self._paths.items()
            for path in (paths.split(AND) if name == "tools" else [paths])
            if path != NO_FIELD
        }
        """The paths that the user named and that no row so far has had, each with what it is to hold."""

    def rows(self, path: Path) -> Iterator[Row]:
        """The format is known once this returns, unless the file has no sound row."""
        rows = plain_lines(path) if self._options.format == "lines" else read_rows(path, self._is_a_header)
        rows, start = (call for row in rows for call in self._calls_in(row)), []
        for row in rows:
            start.append(row)
            if not row.damage and (self._format_of(row) or len(start) >= _ROWS_BEFORE_A_CALL):
                break
            if row.damage and not self._options.skip_bad_rows:
                break
        self._recognize([row for row in start if not row.damage])
        rows = itertools.chain(start, rows)
        return with_their_answers(rows) if self.format and self.format.is_of_calls else rows

    def _calls_in(self, row: Row) -> Iterable[Row]:
        """Return the rows that a row stands for. A tracer's export has many, and so has a page of an API."""
        path = self._paths.get("request")
        if path and list_path(path):
            return each_item(row, path)
        found = self.format or nearest_format(row.fields)
        if row.damage or (found and not found.is_of_calls) or (path and at_path(row.fields, path)):
            return [row]
        return single_calls(row, keeps_lists=bool(self._paths))

    def entries(self, row: Row) -> Iterator[Entry]:
        assert self.format
        if not self._paths:
            return self.format.parse(row)
        found = {name: at_path(row.fields, path) for name, path in self._paths.items()}
        parts = {path: at_path(row.fields, path) for path in self._paths.get("tools", "").split(AND) if path}
        if self.unseen_fields:
            seen = {self._paths[name]: value for name, value in found.items()} | parts
            self.unseen_fields = {
                path: name for path, name in self.unseen_fields.items() if seen[path] is None
            }
        if parts:
            found["tools"] = [tool for part in parts.values() if part for tool in tools_in(part)]
        try:
            fields = with_named_fields(with_its_item(row.fields, self._paths.get("request", "")), found)
        except SHAPE_ERRORS:
            raise BadRow(MISSHAPEN) from None
        return self.format.parse(replace(row, fields=fields, paths=self._paths, original=row.fields))

    def sound_entries(self, files: list[Path]) -> Iterator[Entry]:
        """What is wrong with the others is told when they are read in their turn."""
        for path in files:
            with suppress(TruncatedFile):
                for row in self.rows(path):
                    with suppress(BadRow, IgnoredRow):
                        yield from self.entries(row)

    def _is_a_header(self, names: Collection[str]) -> bool:
        paths = map(field_name, self._paths.values())
        is_named = any(f"{path}.".startswith(f"{name}.") for path in paths for name in names)
        return is_named or bool(nearest_format(dict.fromkeys(names)))

    def _format_of(self, row: Row) -> TraceFormat | None:
        return self._named_format or nearest_format(row.fields)

    def _recognize(self, start: list[Row]) -> None:
        """By the last of these. Only a log may begin with rows of no format."""
        if not start:
            return
        found, row = self._format_of(start[-1]), start[0]
        if not found and self.format and self.format.is_of_calls:
            return
        unknown = start if found is None else start[:-1]
        if event := next((one for one in unknown if overlooked.is_an_event(one.fields)), None):
            raise InputError(
                f"{event.where}: this file holds the events of a session, one message to a row, and not the "
                "requests that were sent. Those also had a system prompt and tools, and their history may "
                "have been shortened. Log the requests at a gateway, a proxy or the server, "
                "as docs/guides/your-logs.md "
                "describes."
            )
        if found is None or (start[1:] and not found.is_of_calls):
            raise InputError(
                f"{row.where}: no known trace format has the fields {', '.join(list(row.fields)[:12])}. "
                f"Known: {', '.join(FORMATS)}. {overlooked.request_advice(row.fields)}"
            )
        if self.format not in (None, found):
            raise InputError(f"{row.where}: this is a {found.name} trace, unlike the files before it")
        if found.holds_text and not self._takes_text:
            raise InputError(f"{row.where}: it holds text. Name the model's tokenizer with --tokenizer.")
        self.format = found
