"""Writing a `Trace` in the Mooncake format."""

from collections.abc import Iterator
from pathlib import Path

from kvconform.support.documents import Document, compact_json
from kvconform.support.outputs import atomic_file
from kvconform.support.progress import progress
from kvconform.traces.readers.dialects import look_like_seconds
from kvconform.traces.trace import Trace

_MOONCAKE_BLOCK_SIZE = 512


def to_milliseconds(seconds: float) -> int | float:
    """Convert seconds to milliseconds, rounded to a microsecond. A whole number is returned as an int."""
    rounded = round(seconds * 1000, 3)
    return int(rounded) if rounded.is_integer() else rounded


def mooncake_rows(trace: Trace) -> Iterator[Document]:
    for index in range(len(trace)):
        yield {
            "timestamp": to_milliseconds(float(trace.arrivals[index])),
            "input_length": int(trace.input_lengths[index]),
            "output_length": int(trace.output_lengths[index]),
            "hash_ids": trace.path(index).tolist(),
        }


def write_mooncake(path: Path, trace: Trace, with_sessions: bool = False) -> None:
    """Write a trace as Mooncake JSONL, with any extra fields that are needed to read it back correctly."""
    # The Mooncake format assumes blocks of 512, so any other size is added to each row for the reader.
    extra_fields: Document = (
        {} if trace.block_size == _MOONCAKE_BLOCK_SIZE else {"block_size": trace.block_size}
    )
    if len(trace) and look_like_seconds(list(map(to_milliseconds, trace.arrivals.tolist()))):
        extra_fields["time_unit"] = "ms"
    with atomic_file(path) as file:
        for index, row in enumerate(progress(mooncake_rows(trace), "writing", len(trace))):
            # The key is not session_id, because aiperf would then treat each row as only a new turn.
            session = {"session_number": int(trace.sessions[index])} if with_sessions else {}
            file.write(compact_json(row | extra_fields | session).encode() + b"\n")
