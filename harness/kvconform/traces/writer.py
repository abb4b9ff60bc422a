"""A Trace as Mooncake rows."""

from collections.abc import Iterator
from pathlib import Path

from kvconform.support.documents import Document, compact_json
from kvconform.support.outputs import atomic_file
from kvconform.support.progress import progress
from kvconform.traces.readers.dialects import look_like_seconds
from kvconform.traces.trace import Trace

_MOONCAKE_BLOCK_SIZE = 512


def milliseconds(seconds: float) -> int | float:
    rounded = round(seconds * 1000, 3)
    return int(rounded) if rounded.is_integer() else rounded


def mooncake_rows(trace: Trace) -> Iterator[Document]:
    for index in range(len(trace)):
        yield {
            "timestamp": milliseconds(float(trace.arrivals[index])),
            "input_length": int(trace.input_lengths[index]),
            "output_length": int(trace.output_lengths[index]),
            "hash_ids": trace.path(index).tolist(),
        }


def write_mooncake(path: Path, trace: Trace, with_sessions: bool = False) -> None:
    # The format has no place for another block size, and a reader must not have to guess it.
    stated: Document = {} if trace.block_size == _MOONCAKE_BLOCK_SIZE else {"block_size": trace.block_size}
    if len(trace) and look_like_seconds(list(map(milliseconds, trace.arrivals.tolist()))):
        stated["time_unit"] = "ms"
    with atomic_file(path) as file:
        for index, row in enumerate(progress(mooncake_rows(trace), "writing", len(trace))):
            # Not as session_id, by which aiperf would take each row for a new turn only.
            session = {"session_number": int(trace.sessions[index])} if with_sessions else {}
            file.write(compact_json(row | stated | session).encode() + b"\n")
