"""Reading of trace files into entries, with checks across rows and files, and warnings on skipped rows."""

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
from kvconform.support.wording import agreeing, count_text, join_first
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

_TRANSFER_PARAMS_NOTE = (
    "have kv_transfer_params. A case sends them to its KV connector, but no estimate or dataset has them"
)
_MISSING_VALUE_WARNINGS = {
    "ids": "have no hash ids, so no prefix is shared and nothing can hit",
    "output": f"state no output length, so each gets {DEFAULT_OUTPUT_LENGTH} output tokens",
    "time": "state no time, so the file's order is kept",
}
_ENTRIES_THAT_TELL_FILES_APART = 3
_SESSIONS_REMEMBERED = 2**19  # The cap bounds the memory needed to read the start of a huge trace.


@dataclass
class TraceReader:
    """Streams the entries of a source's files, and counts the skipped rows for a later report."""

    paths: list[PathLike]
    options: ReadOptions
    on_text: Callable[[Entry], Entry] | None = None
    """Called for each entry with text, and raises BadRow if it is unusable. If None, text is refused."""
    aliases: Collection[str] = ()
    """Names under which one model is served."""
    model_option: str = "--model"
    """The flag or case key with which the user selects a model, for use in messages."""
    ignores_scopes: bool = False
    """If true, requests share their prefixes whatever their salt, model or adapter."""
    block_size: int | None = None
    states_sessions: bool = False
    """True once any row has named a session or a parent turn."""
    _models: set[str] = field(default_factory=set)
    _bad_rows: int = 0
    _first_bad_row: str = ""
    _empty_prompts: int = 0
    _left_out: Counter[str] = field(default_factory=Counter)
    _notes: Counter[str] = field(default_factory=Counter)
    _nested_calls: NestedCalls = field(default_factory=NestedCalls)
    _seen_calls: set[int] = field(default_factory=set)
    """The hashes of the logged calls read so far, for detecting duplicates."""
    _absent: Counter[str] = field(default_factory=Counter)
    _time_bases: TimeBaseCheck = field(default_factory=TimeBaseCheck)
    _latest_times: OrderedDict[Hashable, float] = field(default_factory=OrderedDict)
    """The time of each session's latest row."""
    _last_time: float = 0.0

    def __post_init__(self) -> None:
        self._parser = TraceParser(self.options, bool(self.on_text))
        self._scopes = ScopeNumbering(self.aliases)
        self._histories = ResponseHistories(lambda: self._parser.valid_entries(self.files))
        self.block_size = self.options.block_size
        self.files = trace_files(self.paths)
        self.source = join_first(self.files, 1)

    @property
    def format(self) -> TraceFormat | None:
        return self._parser.format

    def entries(self) -> Iterator[Entry]:
        """Yield the entries of all files in file order, not sorted by time."""
        for path in self._without_copies():
            if self.format and not self.format.holds_text:
                self._last_time = 0.0
            try:
                yield from self._read(path)
            except TruncatedFile:
                if not self._may_be_growing(path):
                    raise
                warn(
                    f"{path}: the file ends early, perhaps because it is still being written. "
                    "Only the rows before that point were read."
                )

    def _without_copies(self) -> Iterator[Path]:
        """Yield the files to read, skipping a folder's files that repeat an earlier file's requests.

        A folder often holds a trace beside a compressed or converted copy of it.
        """
        named = {user_path(path) for path in self.paths}
        by_start: dict[bytes, list[Path]] = {}
        full_digest = functools.cache(self._digest)
        for path in self.files:
            may_be_copy = len(self.files) > 1 and path not in named
            same_start = (
                by_start.setdefault(self._digest(path, _ENTRIES_THAT_TELL_FILES_APART), [])
                if may_be_copy
                else []
            )
            if original := next(
                (earlier for earlier in same_start if full_digest(earlier) == full_digest(path)), None
            ):
                warn(f"{path}: left out, because it has the same requests as {original.name}")
            else:
                same_start.append(path)
                yield path

    def _digest(self, path: Path, entries: int | None = None) -> bytes:
        """Return a hash of a file's requests, or of only the first `entries` requests.

        A file that is unreadable or empty gives its path instead, so that it matches no other file.
        """
        digest = hashlib.sha256()
        reader = TraceReader([path], self.options, lambda entry: entry)
        reader._histories = self._histories
        with warnings.catch_warnings(action="ignore"):
            try:
                for entry in itertools.islice(reader.entries(), entries):
                    # Sessions and file-local ids contain the file's name, so they are not hashed.
                    ids = [block_id for block_id in entry.block_ids if not isinstance(block_id, tuple)]
                    text = (entry.text.body, entry.salt, entry.model) if entry.text else None
                    digest.update(
                        ascii((entry.time, entry.input_length, entry.output_length, ids, text)).encode()
                    )
            except InputError:  # The error is reported when the file is read for the trace.
                return bytes(path)
        if not reader.block_size:  # The file has no requests.
            return bytes(path)
        if reader.format is FORMATS["weka"]:
            # Each WEKA file is a separate conversation, even if two have identical requests.
            return digest.digest() + os.fsencode(path.name.partition(".")[0])
        return digest.digest()

    def _may_be_growing(self, path: Path) -> bool:
        """Return whether a server may still be appending to the file."""
        return self.format.may_be_growing if self.format else path.name.startswith("lookup_hashes_")

    def _linked_rows(self, path: Path) -> Iterator[tuple[Row, SpanLink | None]]:
        """Return a file's rows, each with its span link if the row is a tracer's record of a model call."""
        rows = self._parser.rows(path)
        if self.format and self.format.is_call_log and "request" not in (self.options.fields or {}):
            return self._nested_calls.link_rows(rows)
        return ((row, None) for row in rows)

    def _is_wanted(self, *names: str | None) -> bool:
        return not self.options.model or any(name in self.options.models for name in names)

    def model_counts(self) -> Counter[str | None]:
        """Return the number of requests for each model, without rendering any."""
        entries = self._parser.valid_entries(self.files)
        first = next(entries, None)
        # A trace of hashes names a model either in every row or in none, so its first entry decides.
        if not first or not (first.model or first.text):
            return Counter()
        return Counter(entry.model for entry in itertools.chain([first], entries))

    def _read(self, path: Path) -> Iterator[Entry]:
        """Yield one file's entries. A bad row raises InputError, unless the options say to skip it."""
        for row, link in progress(self._linked_rows(path), "reading"):
            problem = row.damage
            if problem is None:
                try:
                    if link:
                        self._nested_calls.check(row, link, "tools" in (self.options.fields or {}))
                    for entry in list(
                        self._entries(row)
                    ):  # The list keeps a bad row from yielding any entry.
                        yield self._assign_time(entry, row)
                    if link:
                        self._nested_calls.keep(link)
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
        """Yield a row's entries for the selected model, validated and with their cache scopes."""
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
                raise BadRow(
                    f"its block size is {size}, but the trace's is {self.block_size}. "
                    "All rows, and --trace-block-size if it is given, must have the same block size."
                )
            if "ids" not in entry.absent:
                _check_id_count(entry, size, self.format)
            self.block_size = size
            if entry.text:
                entry = self._process_text(entry)
            is_scoped = (entry.model or entry.salt or entry.adapter) and not self.ignores_scopes
            yield self._scopes.assign_scope(entry) if is_scoped else entry

    def _process_text(self, entry: Entry) -> Entry:
        """Pass a text entry to `on_text`, with its history resolved and its time in seconds.

        Raises IgnoredRow if the same call was already read.
        """
        assert entry.text
        assert self.on_text
        if entry.call_id and "time" not in entry.absent:
            # Exporters may repeat a call. The id is not enough, because some tools give all calls one id.
            last_message = str((entry.text.body.get("messages") or [entry.text.body])[-1])
            call_hash = hash((entry.call_id, entry.time, entry.salt, entry.model, last_message))
            if call_hash in self._seen_calls:
                raise IgnoredRow.duplicate()
            self._seen_calls.add(call_hash)
        if entry.text.body.get("previous_response_id"):
            entry = structs.replace(entry, text=self._histories.attach_history(entry.text))
        if ticks := entry.ticks_per_second:
            entry = structs.replace(
                entry, time=entry.time / TIME_UNITS.get(self.options.time_unit or "", ticks)
            )
        return self.on_text(entry)

    def _assign_time(self, entry: Entry, row: Row) -> Entry:
        """Return the entry with its time filled in if the row had none, and update the reader's counts."""
        if entry.notes:
            self._notes.update(entry.notes)
        if entry.transfer_params:
            self._notes[_TRANSFER_PARAMS_NOTE] += 1
        if entry.absent or entry.delay is not None:
            self._absent.update(entry.absent)
            if entry.delay is not None:
                entry = structs.replace(
                    entry, time=self._latest_times.get(entry.session, self._last_time) + entry.delay
                )
            elif "time" in entry.absent:
                entry = structs.replace(
                    entry, time=max(self._latest_times.get(entry.session, 0), self._last_time)
                )
        if "time" not in entry.absent:
            self._time_bases.record(entry.time, row.where)
        self._last_time = entry.time
        self.states_sessions |= entry.session is not None or entry.parent_session is not None
        if entry.session is not None and self.format is FORMATS["mooncake"]:
            self._latest_times[entry.session] = entry.time
            self._latest_times.move_to_end(entry.session)
            if len(self._latest_times) > _SESSIONS_REMEMBERED:
                self._latest_times.popitem(last=False)
        return entry

    def report(self, entries: Iterable[Entry]) -> None:
        """Warn about rows that were skipped or incomplete, and raise InputError if the trace is unusable.

        Call this after reading, with the entries that were kept.
        """
        source = self.source
        outputs = [entry.output_length for entry in entries]
        for path, name in self._parser.unseen_fields.items():
            raise InputError(
                f"{source}: no row has the field {path!r}, which was given as the path of the {name}. "
                f"Correct --trace-field {name}=PATH (`fields` in a case's source)."
            )
        if self._bad_rows:
            warn(f"skipped {count_text(self._bad_rows, 'bad row')}. The first was at {self._first_bad_row}")
        if self._empty_prompts:
            warn(f"{source}: dropped {count_text(self._empty_prompts, 'request')} with an empty prompt")
        left_out = " and ".join(
            f"{count_text(count, 'row')} that {agreeing(count, reason)}"
            for reason, count in self._left_out.items()
        )
        if not outputs and self.options.model:
            model = " or ".join(map(repr, self.options.models))
            models = ", ".join(sorted(self._models)) or "none"
            raise InputError(
                f"{source}: no request is for the model {model}. Models there: {models}. "
                f"Correct or remove {self.model_option}."
            )
        if not outputs and left_out:
            raise InputError(
                f"{source}: no requests were found, only {left_out}. docs/guides/your-logs.md says how to "
                "export a log that has the requests. If these rows do hold requests, name their field with "
                "--trace-field request=PATH."
            )
        if not outputs:
            raise InputError(f"{source}: no requests were found. Check that this is the right file.")
        if left_out:
            warn(f"{source}: left out {left_out}")
        assert self.format
        if self._scopes.model_count > 1:
            warn(
                f"{source}: its {self._scopes.model_count} models or adapters share no KV. "
                f"To keep only one, give {self.model_option}."
            )
        for note, count in self._notes.items():
            warn(f"{source}: {count_text(count, 'request')} {agreeing(count, note)}.")
        for missing, count in self._absent.items():
            if not self.format.holds_text:  # Text sources often lack these values, so no warning is given.
                predicate = agreeing(count, _MISSING_VALUE_WARNINGS[missing])
                warn(f"{source}: {count_text(count, 'request')} {predicate}")
        self._time_bases.raise_if_mixed()
        if count := outputs.count(0):
            warn(
                f"{source}: {count_text(count, 'request')} {agreeing(count, 'have no output')}. "
                "Each will ask for 1 output token, the fewest that a server accepts."
            )


def holds_text(paths: Sequence[PathLike], options: ReadOptions) -> bool:
    """Return whether a source holds prompts rather than block ids.

    An unreadable source gives False. Reading it later reports the cause.
    """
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
    """Raise BadRow if an entry's number of block ids does not fit its length at this block size."""
    tokens, ids = entry.input_length, len(entry.block_ids)

    def needed(block: int) -> int:
        return -(-tokens // block) if format.ids == "all" else tokens // block

    if format.ids == "none" or needed(size) == ids:
        return
    if not ids:
        raise BadRow(
            f"{tokens} tokens need {needed(size)} block ids, but the ids are missing or empty. "
            "Add the ids, or give --skip-bad-rows to leave such rows out."
        )
    problem = f"{tokens} tokens need {needed(size)} ids at block size {size}, but the row has {ids}."
    nearby_sizes = [tokens // ids, -(-tokens // ids)]
    fitting_sizes = [
        block for block in [2**power for power in range(17)] + nearby_sizes if block and needed(block) == ids
    ]
    if fitting_sizes and entry.block_size is None:
        problem += (
            f" Block size {fitting_sizes[0]} would fit this row: if that is the trace's block size, "
            f"give --trace-block-size {fitting_sizes[0]}."
        )
    elif fitting_sizes:
        problem += f" Block size {fitting_sizes[0]} would fit this row."
    raise BadRow(problem)
