"""Recognition of a source's trace format, and parsing of its rows in that format."""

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
from kvconform.traces.readers.logs.calls import MALFORMED_CALL
from kvconform.traces.readers.logs.envelopes import with_named_fields
from kvconform.traces.readers.logs.joining import join_responses
from kvconform.traces.readers.logs.nesting import split_into_calls
from kvconform.traces.readers.logs.paths import at_path, each_item, list_path, with_item_fields
from kvconform.traces.readers.logs.shapes import NO_FIELD, PATH_SEPARATOR, SHAPE_ERRORS
from kvconform.traces.readers.logs.tools import tools_in
from kvconform.traces.readers.options import ReadOptions
from kvconform.traces.readers.rows import Row, field_name, plain_lines, read_rows
from kvconform.traces.readers.text_formats import REQUESTS
from kvconform.traces.readers.values import BadRow, IgnoredRow

_ROWS_BEFORE_A_CALL = 200


class TraceParser:
    """Recognizes the format of a source's files and parses their rows, applying any --trace-field paths."""

    def __init__(self, options: ReadOptions, takes_text: bool) -> None:
        self._options = options
        self._takes_text = takes_text
        self._paths = options.fields or {}
        self._named_format = FORMATS.get(options.format or "", REQUESTS if options.fields else None)
        self.format = self._named_format
        self.unseen_fields = {
            path: name
            for name, paths in self._paths.items()
            for path in (paths.split(PATH_SEPARATOR) if name == "tools" else [paths])
            if path != NO_FIELD
        }
        """The --trace-field paths that no row has had so far, each mapped to its field's name."""

    def rows(self, path: Path) -> Iterator[Row]:
        """Return a file's rows. `format` is set once this returns, unless the file has no valid row."""
        rows = plain_lines(path) if self._options.format == "lines" else read_rows(path, self._is_a_header)
        rows = (call for row in rows for call in self._calls_in(row))
        leading_rows = []
        for row in rows:
            leading_rows.append(row)
            if not row.damage and (self._format_of(row) or len(leading_rows) >= _ROWS_BEFORE_A_CALL):
                break
            if row.damage and not self._options.skip_bad_rows:
                break
        self._recognize([row for row in leading_rows if not row.damage])
        rows = itertools.chain(leading_rows, rows)
        return join_responses(rows) if self.format and self.format.is_call_log else rows

    def _calls_in(self, row: Row) -> Iterable[Row]:
        """Split a row into one row per call. A tracer's export or a page of API results holds many calls."""
        path = self._paths.get("request")
        if path and list_path(path):
            return each_item(row, path)
        detected = self.format or nearest_format(row.fields)
        if row.damage or (detected and not detected.is_call_log) or (path and at_path(row.fields, path)):
            return [row]
        return split_into_calls(row, keeps_lists=bool(self._paths))

    def entries(self, row: Row) -> Iterator[Entry]:
        """Parse one row into entries, reading any fields that the user named with --trace-field."""
        assert self.format
        if not self._paths:
            return self.format.parse(row)
        named_values = {name: at_path(row.fields, path) for name, path in self._paths.items()}
        tool_lists = {
            path: at_path(row.fields, path)
            for path in self._paths.get("tools", "").split(PATH_SEPARATOR)
            if path
        }
        if self.unseen_fields:
            seen = {self._paths[name]: value for name, value in named_values.items()} | tool_lists
            self.unseen_fields = {
                path: name for path, name in self.unseen_fields.items() if seen[path] is None
            }
        if tool_lists:
            named_values["tools"] = [
                tool for tool_list in tool_lists.values() if tool_list for tool in tools_in(tool_list)
            ]
        try:
            fields = with_named_fields(
                with_item_fields(row.fields, self._paths.get("request", "")), named_values
            )
        except SHAPE_ERRORS:
            raise BadRow(MALFORMED_CALL) from None
        return self.format.parse(replace(row, fields=fields, paths=self._paths, original=row.fields))

    def valid_entries(self, files: list[Path]) -> Iterator[Entry]:
        """Yield the entries of all valid rows, skipping bad rows, which the main pass reports."""
        for path in files:
            with suppress(TruncatedFile):
                for row in self.rows(path):
                    with suppress(BadRow, IgnoredRow):
                        yield from self.entries(row)

    def _is_a_header(self, names: Collection[str]) -> bool:
        """Return whether these column names match a known format or a --trace-field path."""
        paths = map(field_name, self._paths.values())
        is_named = any(f"{path}.".startswith(f"{name}.") for path in paths for name in names)
        return is_named or bool(nearest_format(dict.fromkeys(names)))

    def _format_of(self, row: Row) -> TraceFormat | None:
        return self._named_format or nearest_format(row.fields)

    def _recognize(self, leading_rows: list[Row]) -> None:
        """Set `format` from the last of a file's leading rows, or raise InputError if it cannot be used.

        Only a log of API calls may begin with rows that match no format.
        """
        if not leading_rows:
            return
        detected = self._format_of(leading_rows[-1])
        row = leading_rows[0]
        if not detected and self.format and self.format.is_call_log:
            return
        unknown = leading_rows if detected is None else leading_rows[:-1]
        if event := next(
            (candidate for candidate in unknown if overlooked.is_a_session_event(candidate.fields)), None
        ):
            raise InputError(
                f"{event.where}: this file holds the events of a session, one message to a row, and not the "
                "requests that were sent. The requests also had a system prompt and tools, and their history "
                "may have been shortened. Log the requests at a gateway, a proxy or the server, as "
                "docs/guides/your-logs.md describes."
            )
        if detected is None or (leading_rows[1:] and not detected.is_call_log):
            raise InputError(
                f"{row.where}: no known trace format has the fields {', '.join(list(row.fields)[:12])}. "
                f"The known formats are {', '.join(FORMATS)}. {overlooked.request_advice(row.fields)}"
            )
        if self.format not in (None, detected):
            raise InputError(
                f"{row.where}: this is a {detected.name} trace, unlike the files before it. "
                "Give files of only one format."
            )
        if detected.holds_text and not self._takes_text:
            raise InputError(
                f"{row.where}: this file holds text. Name the model's tokenizer with --tokenizer."
            )
        self.format = detected
