"""From files to entries: what must agree from row to row and file to file, and what was left out."""

import functools
import hashlib
import itertools
import os
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import structs

from kvconform.errors import InputError, warn
from kvconform.support.files import TruncatedFile, user_path
from kvconform.support.progress import progress
from kvconform.traces.readers.entries import DEFAULT_OUTPUT_LENGTH, Entry, TraceFormat
from kvconform.traces.readers.folders import PathLike, trace_files
from kvconform.traces.readers.formats import FORMATS
from kvconform.traces.readers.logs.joining import ResponseHistories
from kvconform.traces.readers.logs.parents import NestedCalls, SpanLink
from kvconform.traces.readers.options import ReadOptions
from kvconform.traces.readers.parser import TraceParser
from kvconform.traces.readers.rows import Row
from kvconform.traces.readers.scopes import ScopeNumbering
from kvconform.traces.readers.text_formats import REQUESTS
from kvconform.traces.readers.time_bases import TIME_UNITS, TimeBaseCheck
from kvconform.traces.readers.values import BadRow, IgnoredRow

_ASSUMED = {
    "ids": "state no sharing, as they have no hash ids, so nothing of them hits",
    "output": f"state no output length, and get {DEFAULT_OUTPUT_LENGTH} tokens",
    "time": "state no time, and keep their place in the file",
}
_ENTRIES_THAT_TELL_FILES_APART = 3
_SESSIONS_REMEMBERED = 2**19  # so that reading the start of a huge trace takes little memory


@dataclass
class TraceReader:
    paths: list[PathLike]
    options: ReadOptions
    on_text: Callable[[Entry], Entry] | None = None
    """Raises BadRow for text that cannot be used. Without it, text is refused."""
    aliases: Collection[str] = ()
    """Names under which one model is served."""
    model_option: str = "--model"
    """How the user selects a model where this source was named."""
    block_size: int | None = None
    states_sessions: bool = False
    _models: set[str] = field(default_factory=set)
    _bad_rows: int = 0
    _first_bad_row: str = ""
    _empty_prompts: int = 0
    _left_out: Counter[str] = field(default_factory=Counter)
    _notes: Counter[str] = field(default_factory=Counter)
    _parents: NestedCalls = field(default_factory=NestedCalls)
    _calls: set[int] = field(default_factory=set)
    _absent: Counter[str] = field(default_factory=Counter)
    _clocks: TimeBaseCheck = field(default_factory=TimeBaseCheck)
    _latest: OrderedDict[Hashable, float] = field(default_factory=OrderedDict)
    """The time of each session's latest row."""
    _last_time: float = 0.0

    def __post_init__(self) -> None:
        self._parser, self._scopes = (
            TraceParser(self.options, bool(self.on_text)),
            ScopeNumbering(self.aliases),
        )
        self._histories = ResponseHistories(lambda: self._parser.sound_entries(self.files))
        self.block_size, self.files = self.options.block_size, trace_files(self.paths)
        more = f" and {len(self.files) - 1} more" if len(self.files) > 1 else ""
        self.source = f"{self.files[0]}{more}"

    @property
    def format(self) -> TraceFormat | None:
        return self._parser.format

    def entries(self) -> Iterator[Entry]:
        """In the order of the files."""
        for path in self._without_copies():
            self._last_time = 0.0 if self.format and not self.format.holds_text else self._last_time
            try:
                yield from self._read(path)
            except TruncatedFile:
                if not self._may_be_growing(path):
                    raise
                warn(f"{path}: it ends early, as if it is still being written. Its start was read.")

    def _without_copies(self) -> Iterator[Path]:
        """A folder often holds a trace beside its packed or converted copy."""
        named = {user_path(path) for path in self.paths}
        by_start: dict[bytes, list[Path]] = {}
        whole = functools.cache(self._digest)
        for path in self.files:
            is_suspect = len(self.files) > 1 and path not in named
            alike = (
                by_start.setdefault(self._digest(path, _ENTRIES_THAT_TELL_FILES_APART), [])
                if is_suspect
                else []
            )
            if original := next((one for one in alike if whole(one) == whole(path)), None):
                warn(f"{path}: left out, as it has the same requests as {original.name}")
            else:
                alike.append(path)
                yield path

    def _digest(self, path: Path, entries: int | None = None) -> bytes:
        digest, reader = hashlib.sha256(), TraceReader([path], self.options, lambda entry: entry)
        reader._histories = self._histories
        with warnings.catch_warnings(action="ignore"):
            try:
                for entry in itertools.islice(reader.entries(), entries):
                    # Sessions, and ids that are local to a file, hold that file's name.
                    ids = [one for one in entry.block_ids if not isinstance(one, tuple)]
                    text = entry.text and (entry.text.body, entry.salt, entry.model)
                    digest.update(
                        ascii((entry.time, entry.input_length, entry.output_length, ids, text)).encode()
                    )
            except InputError:  # told when it is read
                return bytes(path)
        if not reader.block_size:  # it has no requests
            return bytes(path)
        # Each WEKA file is a conversation of its own, even where two went alike.
        return digest.digest() + os.fsencode(path.name.partition(".")[0]) * (reader.format is FORMATS["weka"])

    def _may_be_growing(self, path: Path) -> bool:
        return self.format.live if self.format else path.name.startswith("lookup_hashes_")

    def _linked_rows(self, path: Path) -> Iterator[tuple[Row, SpanLink | None]]:
        rows = self._parser.rows(path)
        if self.format and self.format.is_of_calls and "request" not in (self.options.fields or {}):
            return self._parents.linked(rows)
        return ((row, None) for row in rows)

    def _is_wanted(self, *names: str | None) -> bool:
        return not self.options.model or any(name in self.options.models for name in names)

    def model_counts(self) -> Counter[str | None]:
        """Return the number of requests for each model, without rendering any."""
        entries = self._parser.sound_entries(self.files)
        first = next(entries, None)
        if not first or not (
            first.model or first.text
        ):  # a trace of hashes names a model in each row or none
            return Counter()
        return Counter(entry.model for entry in itertools.chain([first], entries))

    def _read(self, path: Path) -> Iterator[Entry]:
        for row, link in progress(self._linked_rows(path), "reading"):
            problem = row.damage
            if problem is None:
                try:
                    if link:
                        self._parents.check(row, link, "tools" in (self.options.fields or {}))
                    for entry in list(self._entries(row)):  # a bad row gives none of its entries
                        yield self._timed(entry, row)
                    if link:
                        self._parents.keep(link)
                except IgnoredRow as reason:
                    self._left_out[str(reason)] += 1
                except BadRow as error:
                    if not error.model or self._is_wanted(error.model):
                        problem = f"{row.where}: {error}"
            if problem is None:
                continue
            if row.unfinished and self._may_be_growing(path):
                warn(f"{row.where}: dropped this half-written last line")
            elif self.options.skip_bad_rows:
                self._bad_rows += 1
                self._first_bad_row = self._first_bad_row or problem
            else:
                raise InputError(problem)

    def _entries(self, row: Row) -> Iterator[Entry]:
        assert self.format
        for entry in self._parser.entries(row):
            self._models.update(filter(None, (entry.model, entry.adapter)))
            if not self._is_wanted(entry.model, entry.adapter):
                continue
            if entry.input_length == 0 and not entry.text:
                self._empty_prompts += 1
                continue
            size = entry.block_size or self.block_size or self.format.block_size
            if self.block_size not in (None, size):
                raise BadRow(f"its block size is {size}, but the trace's is {self.block_size}")
            if "ids" not in entry.absent:
                _check_id_count(entry, size, self.format)
            self.block_size = size
            entry = self._with_its_text(entry) if entry.text else entry
            yield self._scopes.scoped(entry) if entry.model or entry.salt or entry.adapter else entry

    def _with_its_text(self, entry: Entry) -> Entry:
        assert entry.text
        assert self.on_text
        if entry.call and "time" not in entry.absent:
            # Exporters deliver at least once. Some tools give all calls one id.
            last = str((entry.text.body.get("messages") or [entry.text.body])[-1])
            if (call := hash((entry.call, entry.time, entry.salt, entry.model, last))) in self._calls:
                raise IgnoredRow.as_a_repeat()
            self._calls.add(call)
        if entry.text.body.get("previous_response_id"):
            entry = structs.replace(entry, text=self._histories.resolved(entry.text))
        if ticks := entry.ticks_per_second:
            entry = structs.replace(
                entry, time=entry.time / TIME_UNITS.get(self.options.time_unit or "", ticks)
            )
        return self.on_text(entry)

    def _timed(self, entry: Entry, row: Row) -> Entry:
        if entry.notes:
            self._notes.update(entry.notes)
        if entry.absent or entry.delay is not None:
            self._absent.update(entry.absent)
            if entry.delay is not None:
                entry = structs.replace(
                    entry, time=self._latest.get(entry.session, self._last_time) + entry.delay
                )
            elif "time" in entry.absent:
                entry = structs.replace(entry, time=max(self._latest.get(entry.session, 0), self._last_time))
        if "time" not in entry.absent:
            self._clocks.note(entry.time, row.where)
        self._last_time = entry.time
        self.states_sessions |= entry.session is not None or entry.follows is not None
        if entry.session is not None and self.format is FORMATS["mooncake"]:
            self._latest[entry.session] = entry.time
            self._latest.move_to_end(entry.session)
            if len(self._latest) > _SESSIONS_REMEMBERED:
                self._latest.popitem(last=False)
        return entry

    def report(self, entries: Iterable[Entry]) -> None:
        """After reading, with the entries that were kept."""
        source, outputs = self.source, [entry.output_length for entry in entries]
        for path, name in self._parser.unseen_fields.items():
            raise InputError(f"{source}: no row has the field {path!r}, which is to hold the {name}")
        if self._bad_rows:
            warn(f"skipped {self._bad_rows} bad rows. The first: {self._first_bad_row}")
        if self._empty_prompts:
            warn(f"{source}: dropped {self._empty_prompts} requests with an empty prompt")
        left_out = " and ".join(f"{count:,} rows that {reason}" for reason, count in self._left_out.items())
        if not outputs and self.options.model:
            model = " or ".join(map(repr, self.options.models))
            models = ", ".join(sorted(self._models)) or "none"
            raise InputError(f"{source}: no request is for the model {model}. Models there: {models}.")
        if not outputs and left_out:
            raise InputError(
                f"{source}: no requests, but only {left_out}. "
                "docs/guides/your-logs.md says how to export a log with "
                "them. If these rows do hold requests, name their field with --trace-field request=PATH."
            )
        if not outputs:
            raise InputError(f"{source}: no requests")
        if left_out:
            warn(f"{source}: left out {left_out}")
        assert self.format
        if self._scopes.models > 1:
            warn(
                f"{source}: its {self._scopes.models} models or adapters share no KV. "
                f"To keep only one, give {self.model_option}."
            )
        for note, count in self._notes.items():
            warn(f"{source}: {count:,} requests {note}.")
        for what, count in self._absent.items():
            if not self.format.holds_text:  # few logs have times
                warn(f"{source}: {count:,} requests {_ASSUMED[what]}")
        self._clocks.refuse_mixed()
        if silent := outputs.count(0):
            warn(
                f"{source}: {silent} requests have no output. They ask for 1 token, the least a server takes."
            )


def holds_text(paths: Sequence[PathLike], options: ReadOptions) -> bool:
    """False also where that cannot be told. Reading then gives the cause."""
    if options.format or options.fields:
        return FORMATS[options.format or REQUESTS.name].holds_text
    with warnings.catch_warnings(action="ignore"), suppress(InputError):
        reader = TraceReader(list(paths), options, lambda entry: entry)
        reader.files = reader.files[:1]
        with suppress(InputError):
            next(reader.entries(), None)
        return bool(reader.format and reader.format.holds_text)
    return False


def _check_id_count(entry: Entry, size: int, format: TraceFormat) -> None:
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
