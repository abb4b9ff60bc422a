"""Trace files in, one Trace out. Nothing after this knows the source format."""

import heapq
import os
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from kvconform.errors import InputError, warn
from kvconform.support import limits
from kvconform.support.documents import suggestion
from kvconform.support.files import reading, user_path
from kvconform.support.progress import progress
from kvconform.traces.readers.clocks import EPOCH_TICKS, Clocks
from kvconform.traces.readers.formats import FORMATS, Entry, Format, nearest_format
from kvconform.traces.readers.rows import Row, read_rows
from kvconform.traces.readers.values import BadRow
from kvconform.traces.trace import Request, Trace, build_trace, refuse_oversized

PathLike = str | os.PathLike[str]

_SUFFIXES = tuple(kind + packing for kind in (".jsonl", ".json", ".csv") for packing in ("", ".gz"))


def load_trace(
    paths: PathLike | Iterable[PathLike],
    *,
    format: str | None = None,
    block_size: int | None = None,
    model: str | None = None,
    max_requests: int | None = None,
    skip_bad_rows: bool = False,
) -> Trace:
    """Read files or folders as one trace: filter by `model`, sort by time, keep the first `max_requests`."""
    if max_requests is not None and max_requests < 1:
        raise InputError(f"the number of requests must be at least 1, not {max_requests}")
    reader = _reader(format, block_size, model, skip_bad_rows)
    return reader.load([paths] if isinstance(paths, str | os.PathLike) else paths, max_requests)


def load_trace_start(paths: Iterable[PathLike], requests: int | None, **options: Any) -> Trace:
    """The first requests just as the whole trace has them, without holding the rest in memory."""
    return _reader(**options).load(paths, requests, as_in_the_whole=True)


def _reader(
    format: str | None = None,
    block_size: int | None = None,
    model: str | None = None,
    skip_bad_rows: bool = False,
) -> "_Reader":
    if format is not None and format not in FORMATS:
        raise InputError(f"unknown trace format {format!r}. {suggestion(format, list(FORMATS))}")
    if block_size is not None and not 1 <= block_size <= limits.BLOCK_TOKENS:
        raise InputError(
            f"the trace's block size must be from 1 to {limits.BLOCK_TOKENS:,}, not {block_size}"
        )
    return _Reader(FORMATS[format] if format else None, format is not None, block_size, model, skip_bad_rows)


def trace_files(paths: Iterable[PathLike]) -> list[Path]:
    files: dict[str, Path] = {}
    for path in map(user_path, paths):
        found = [path]
        if path.is_dir():
            with reading(path):
                visible = (p for p in path.iterdir() if not p.name.startswith("."))
                found = sorted(p for p in visible if p.name.lower().endswith(_SUFFIXES) and not p.is_dir())
            found = [p for p in found if p.name.startswith("lookup_hashes_")] or found
            if not found:
                raise InputError(f"{path}: no .jsonl, .json or .csv file is in this folder")
        files.update((os.path.realpath(file), file) for file in found)
    if not files:
        raise InputError("no trace file was given")
    return list(files.values())


@dataclass
class _Reader:
    """What must agree from row to row and file to file, and the count of what was left out."""

    format: Format | None
    format_was_named: bool
    block_size: int | None
    model: str | None
    skip_bad_rows: bool
    models: set[str] = field(default_factory=set)
    bad_rows: int = 0
    first_bad_row: str = ""
    empty_prompts: int = 0
    states_sessions: bool = False
    clocks: Clocks = field(default_factory=Clocks)

    def load(
        self, paths: Iterable[PathLike], max_requests: int | None, as_in_the_whole: bool = False
    ) -> Trace:
        files = trace_files(paths)
        source = str(files[0]) if len(files) == 1 else f"{files[0]} and {len(files) - 1} more"
        read = (entry for path in files for entry in self.read(path))
        # Both keep ties in the file's order, and the first never holds more than it returns.
        entries = (
            heapq.nsmallest(max_requests, read, key=attrgetter("time"))
            if max_requests
            else sorted(self._within_limit(read, source), key=attrgetter("time"))
        )
        self.report(source, len(entries))
        self.clocks.refuse_mixed()
        if silent := sum(entry.output_length == 0 for entry in entries):
            warn(
                f"{source}: {silent} requests have no output. They ask for 1 token, the least a server takes."
            )
        assert self.format
        assert self.block_size
        trace = build_trace(
            list(_requests(entries, self.format)),
            self.block_size,
            infer_sessions=not (as_in_the_whole and self.states_sessions),
        )
        kv_sizes = {entry.kv_bytes_per_token for entry in entries}
        return replace(
            trace,
            kv_bytes_per_token=kv_sizes.pop() if len(kv_sizes) == 1 else None,
            chunk_size=self.block_size if self.format.name == "lmcache" else None,
        )

    def _within_limit(self, entries: Iterable[Entry], source: str) -> Iterator[Entry]:
        blocks = 0
        for entry in entries:
            assert self.block_size
            blocks += -(-entry.input_length // self.block_size)
            if blocks > limits.TRACE_BLOCKS:
                refuse_oversized(blocks, f"{source}: its start already")
            yield entry

    def read(self, path: Path) -> Iterator[Entry]:
        recognized = False
        rows = read_rows(path, lambda names: nearest_format(names) is not None)
        for row in progress(rows, "reading"):
            problem = row.damage
            if problem is None:
                if not recognized:
                    self._recognize(row)
                    recognized = True
                try:
                    for entry in list(self._entries(row)):  # a bad row gives none of its entries
                        self.clocks.note(entry.time, row.where)
                        self.states_sessions |= entry.session is not None or entry.follows is not None
                        yield entry
                except BadRow as error:
                    problem = f"{row.where}: {error}"
            if problem is None:
                continue
            if row.unfinished and (
                self.format.live if self.format else path.name.startswith("lookup_hashes_")
            ):
                warn(f"{row.where}: dropped this half-written last line")
            elif self.skip_bad_rows:
                self.bad_rows += 1
                self.first_bad_row = self.first_bad_row or problem
            else:
                raise InputError(problem)

    def _recognize(self, row: Row) -> None:
        if self.format_was_named:
            return
        found = nearest_format(row.fields)
        if found is None:
            raise InputError(
                f"{row.where}: no known trace format has the fields {', '.join(list(row.fields)[:12])}. "
                f"Known: {', '.join(FORMATS)}."
            )
        if self.format not in (None, found):
            raise InputError(f"{row.where}: this is a {found.name} trace, unlike the files before it")
        self.format = found

    def _entries(self, row: Row) -> Iterator[Entry]:
        assert self.format
        for entry in self.format.parse(row):
            if entry.model:
                self.models.add(entry.model)
            if self.model not in (None, entry.model):
                continue
            if entry.input_length == 0:
                self.empty_prompts += 1
                continue
            size = entry.block_size or self.block_size or self.format.block_size
            if self.block_size not in (None, size):
                raise BadRow(f"its block size is {size}, but the trace's is {self.block_size}")
            _check_id_count(entry, size, self.format)
            self.block_size = size
            yield entry

    def report(self, source: str, kept: int) -> None:
        if self.bad_rows:
            warn(f"skipped {self.bad_rows} bad rows. The first: {self.first_bad_row}")
        if self.empty_prompts:
            warn(f"{source}: dropped {self.empty_prompts} requests with an empty prompt")
        models = ", ".join(sorted(self.models)) or "none"
        if not kept and self.model:
            raise InputError(f"{source}: no request is for the model {self.model!r}. Models there: {models}.")
        if not kept:
            raise InputError(f"{source}: no requests")
        if len(self.models) > 1 and not self.model:
            warn(f"{source}: requests for several models ({models}) are read as one. --model picks one.")


def _check_id_count(entry: Entry, size: int, format: Format) -> None:
    tokens, ids = entry.input_length, len(entry.block_ids)

    def needed(block: int) -> int:
        return -(-tokens // block) if format.ids == "all" else tokens // block

    if format.ids == "none" or needed(size) == ids:
        return
    if not ids:
        raise BadRow(f"{tokens} tokens need {needed(size)} block ids, but the ids are missing or empty")
    problem = f"{tokens} tokens need {needed(size)} ids at block size {size}, but it has {ids}."
    near = [tokens // ids, -(-tokens // ids)]
    fits = [block for block in [2**power for power in range(17)] + near if block and needed(block) == ids]
    if fits and entry.block_size is None:
        problem += (
            f" Block size {fits[0]} would fit this row: if that is the trace's, "
            f"give --trace-block-size {fits[0]}."
        )
    elif fits:
        problem += f" Block size {fits[0]} would fit this row."
    raise BadRow(problem)


def _requests(entries: list[Entry], format: Format) -> Iterator[Request]:
    origin = entries[0].time if entries[0].time >= EPOCH_TICKS else 0.0
    first_turn: dict[Hashable, Hashable] = {}
    for entry in entries:
        session = entry.session
        if entry.follows is not None:
            session = first_turn[entry.session] = first_turn.get(entry.follows, entry.follows)
        seconds = (entry.time - origin) / format.ticks_per_second
        # An epoch time in a float is good to a microsecond; what is finer is noise from the subtraction.
        arrival = round(seconds, 6) if origin else seconds
        yield Request(arrival, entry.input_length, max(entry.output_length, 1), entry.block_ids, session)
