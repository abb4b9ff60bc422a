"""Trace files in, one Trace out. Nothing after this knows the source format."""

import heapq
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from operator import attrgetter

from kvconform.errors import InputError
from kvconform.support import limits
from kvconform.traces.readers import dialects
from kvconform.traces.readers.entries import Entry
from kvconform.traces.readers.reader import TraceReader
from kvconform.traces.readers.time_bases import EPOCH_TICKS, TIME_UNITS, ticks_of_an_epoch
from kvconform.traces.trace import Request, Trace, build_trace, refuse_oversized


def hash_trace(
    reader: TraceReader, read: Iterable[Entry], max_requests: int | None, as_in_the_whole: bool = False
) -> Trace:
    """Sorted by time, and cut to `max_requests` without holding the rest in memory."""
    # Both keep ties in the file's order.
    entries = (
        heapq.nsmallest(max_requests, read, key=attrgetter("time"))
        if max_requests
        else sorted(_within_limit(read, reader), key=attrgetter("time"))
    )
    reader.report(entries)
    format, size, options = reader.format, reader.block_size, reader.options
    assert format
    assert size
    is_told = bool(options.time_unit), options.new_turns is not None
    if format.name == "mooncake" and (doubt := next(dialects.doubts(entries, *is_told), None)):
        raise InputError(f"{reader.source}: {doubt}")
    requests = list(requests_of(entries, reader))
    if options.new_turns:
        if not reader.states_sessions:
            raise InputError(f"{reader.source}: new turns need sessions, and its rows name none")
        return dialects.with_history(requests, size)
    kv_sizes = {entry.kv_bytes_per_token for entry in entries}
    return replace(
        build_trace(requests, size, infer_sessions=not (as_in_the_whole and reader.states_sessions)),
        kv_bytes_per_token=kv_sizes.pop() if len(kv_sizes) == 1 else None,
        chunk_size=size if format.name == "lmcache" else None,
    )


def _within_limit(entries: Iterable[Entry], reader: TraceReader) -> Iterator[Entry]:
    blocks = 0
    for entry in entries:
        assert reader.block_size
        blocks += -(-entry.input_length // reader.block_size)
        if blocks > limits.TRACE_BLOCKS:
            refuse_oversized(blocks, f"{reader.source}: its start already")
        yield entry


def requests_of(entries: Sequence[Entry], reader: TraceReader) -> Iterator[Request]:
    # Rows without a time can come before the first that has one.
    first = next((entry for entry in entries if "time" not in entry.absent), entries[0])
    origin = first.time if first.time >= EPOCH_TICKS else 0.0
    ticks_per_second = _ticks_per_second(reader, first)
    first_turn: dict[Hashable, Hashable] = {}
    for entry in entries:
        session = entry.session
        if entry.follows is not None:
            session = first_turn[entry.session] = first_turn.get(entry.follows, entry.follows)
        seconds = max(entry.time - origin, 0) / ticks_per_second
        # An epoch time in a float is good to a microsecond; what is finer is noise from the subtraction.
        arrival = round(seconds, 6) if origin else seconds
        output = max(entry.output_length, 1)
        yield Request(
            arrival, entry.input_length, output, entry.block_ids, session, entry.logged_length, entry.cached
        )


def _ticks_per_second(reader: TraceReader, first: Entry) -> int:
    assert reader.format
    if reader.format.holds_text:  # the reader has made seconds of them
        return 1
    stated = TIME_UNITS.get(reader.options.time_unit or "")
    return stated or first.ticks_per_second or ticks_of_an_epoch(first.time) or reader.format.ticks_per_second
