"""Readers that turn trace files into a `Trace`, so that no later code depends on the file format."""

import heapq
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from operator import attrgetter

from kvconform.errors import InputError
from kvconform.support import limits
from kvconform.traces.readers import dialects
from kvconform.traces.readers.entries import Entry
from kvconform.traces.readers.reader import TraceReader
from kvconform.traces.readers.time_bases import EPOCH_TICKS, TIME_UNITS, epoch_ticks_per_second
from kvconform.traces.trace import Request, Trace, build_trace, refuse_oversized


def build_hash_trace(
    reader: TraceReader,
    all_entries: Iterable[Entry],
    max_requests: int | None,
    sessions_from_whole_source: bool = False,
) -> Trace:
    """Build a trace from entries that have block ids instead of text, sorted by time.

    Only the earliest `max_requests` entries are held in memory. With `sessions_from_whole_source`, sessions
    are not inferred from prefixes if any row of the source names a session, even a row that was not kept.
    """
    # Both sorts are stable, so requests with equal times keep the file's order.
    entries = (
        heapq.nsmallest(max_requests, all_entries, key=attrgetter("time"))
        if max_requests
        else sorted(_within_limit(all_entries, reader), key=attrgetter("time"))
    )
    reader.report(entries)
    size = reader.block_size
    options = reader.options
    assert reader.format
    assert size
    if reader.format.name == "mooncake":
        ambiguities = dialects.find_ambiguities(
            entries, bool(options.time_unit), options.new_turns is not None
        )
        if ambiguity := next(ambiguities, None):
            raise InputError(f"{reader.source}: {ambiguity}")
    requests = list(requests_from_entries(entries, reader))
    if options.new_turns:
        if not reader.states_sessions:
            raise InputError(
                f"{reader.source}: --trace-new-turns needs sessions, but no row names a session. "
                "Add a session_id to the rows, or remove that flag (new_turns in a case)."
            )
        return dialects.build_trace_with_history(requests, size)
    kv_sizes = {entry.kv_bytes_per_token for entry in entries}
    return replace(
        build_trace(
            requests, size, infer_sessions=not (sessions_from_whole_source and reader.states_sessions)
        ),
        kv_bytes_per_token=kv_sizes.pop() if len(kv_sizes) == 1 else None,
        has_cache_scopes=len({entry.scope for entry in entries}) > 1,
        chunk_size=size if reader.format.name == "lmcache" else None,
    )


def _within_limit(entries: Iterable[Entry], reader: TraceReader) -> Iterator[Entry]:
    """Yield the entries, raising InputError as soon as their blocks exceed the limit for one trace."""
    blocks = 0
    for entry in entries:
        assert reader.block_size
        blocks += -(-entry.input_length // reader.block_size)
        if blocks > limits.TRACE_BLOCKS:
            refuse_oversized(blocks, f"{reader.source}: the part of the trace read so far")
        yield entry


def requests_from_entries(entries: Sequence[Entry], reader: TraceReader) -> Iterator[Request]:
    """Convert entries that are sorted by time into requests, with arrivals in seconds.

    Epoch times become relative to the first request. Turns that link to a parent turn get one session.
    """
    # Rows without a time can come before the first that has one.
    first = next((entry for entry in entries if "time" not in entry.absent), entries[0])
    origin = first.time if first.time >= EPOCH_TICKS else 0.0
    ticks_per_second = _ticks_per_second(reader, first)
    first_turn: dict[Hashable, Hashable] = {}
    for entry in entries:
        session = entry.session
        if entry.parent_session is not None:
            session = first_turn[entry.session] = first_turn.get(entry.parent_session, entry.parent_session)
        seconds = max(entry.time - origin, 0) / ticks_per_second
        # A float holds an epoch time to about a microsecond, so finer digits are rounding noise.
        arrival = round(seconds, 6) if origin else seconds
        output = max(entry.output_length, 1)
        yield Request(
            arrival,
            entry.input_length,
            output,
            entry.block_ids,
            session,
            entry.logged_length,
            entry.logged_hit,
            entry.transfer_params,
        )


def _ticks_per_second(reader: TraceReader, first: Entry) -> int:
    assert reader.format
    if reader.format.holds_text:  # The reader has already converted these times to seconds.
        return 1
    stated = TIME_UNITS.get(reader.options.time_unit or "")
    return (
        stated
        or first.ticks_per_second
        or epoch_ticks_per_second(first.time)
        or reader.format.ticks_per_second
    )
