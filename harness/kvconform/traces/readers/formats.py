"""The row parsers of the trace formats that have no text, and recognition of a row's format."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from kvconform.support import limits
from kvconform.traces.readers import text_formats, values
from kvconform.traces.readers.entries import (
    DEFAULT_OUTPUT_LENGTH,
    INPUT_NAMES,
    OUTPUT_NAMES,
    Entry,
    TraceFormat,
)
from kvconform.traces.readers.rows import Row
from kvconform.traces.readers.time_bases import TIME_UNITS
from kvconform.traces.readers.values import BadRow, Fields, count, numeric_time

_FRONTIER_BLOCK_SIZE = 16
_DTYPE_BYTES = {"float32": 4, "float16": 2, "half": 2, "bfloat16": 2, "float8": 1, "uint8": 1, "int8": 1}


def _stated_block_size(fields: Fields, name: str) -> int | None:
    return count(fields, name, maximum=limits.BLOCK_TOKENS) if values.has(fields, name) else None


def _required_ids(fields: Fields, name: str) -> list[Any]:
    values.field(fields, name)
    return values.ids(fields, name)


def _parse_mooncake(row: Row) -> Iterator[Entry]:
    fields = row.fields
    ids = values.ids(fields, "hash_ids")
    with suppress(TypeError):  # Ids that are strings cannot be compared with 0.
        if min(ids, default=0) < 0:
            raise BadRow(f"hash_ids: the id {min(ids)} is negative. Numeric ids must be 0 or more.")
    output_field = values.first_present_name(fields, OUTPUT_NAMES)
    has_time = values.has(fields, "timestamp")
    delay = numeric_time(fields, "delay") if values.has(fields, "delay") and not has_time else None
    stated = {
        "time": has_time or delay is not None,
        "ids": values.has(fields, "hash_ids"),
        "output": output_field,
    }
    yield Entry(
        numeric_time(fields, "timestamp") if has_time else 0.0,
        count(fields, values.first_present_name(fields, INPUT_NAMES) or "input_length"),
        count(fields, output_field, 0) if output_field else DEFAULT_OUTPUT_LENGTH,
        ids,
        _stated_block_size(fields, "block_size"),
        values.label(fields.get("session_id", fields.get("session_number"))),
        delay=delay,
        absent=tuple(name for name, is_stated in stated.items() if not is_stated),
        ticks_per_second=TIME_UNITS.get(str(fields.get("time_unit"))),
        is_whole_prompt="session_number" in fields,
    )


def _parse_bailian(row: Row) -> Iterator[Entry]:
    fields = row.fields
    parent = values.label(values.field(fields, "parent_chat_id"))
    yield Entry(
        numeric_time(fields, "timestamp"),
        count(fields, "input_length"),
        count(fields, "output_length", 0),
        _required_ids(fields, "hash_ids"),
        session=values.label(values.field(fields, "chat_id")),
        parent_session=None if parent in ("-1", "-1.0") else parent,
    )


def _parse_lmcache(row: Row) -> Iterator[Entry]:
    fields = row.fields
    is_list = isinstance(values.parse_nested_json(values.field(fields, "chunk_hashes")), list)
    hashes = values.items(fields, "chunk_hashes") if is_list else values.ids(fields, "chunk_hashes")
    if not set(map(type, hashes)) <= {str, int} or "" in hashes:
        raise BadRow("chunk_hashes holds something that is not a hash. Each must be a string or an integer.")
    chunk_size = count(fields, "chunk_size", maximum=limits.BLOCK_TOKENS)
    yield Entry(
        numeric_time(fields, "timestamp"),
        count(fields, "seq_len"),
        DEFAULT_OUTPUT_LENGTH,
        hashes,
        chunk_size,
        model=values.label(fields.get("model_name")),
        kv_bytes_per_token=_chunk_bytes(fields) // chunk_size or None,
        salt=values.label(fields.get("cache_salt")),
    )


def _chunk_bytes(fields: Fields) -> int:
    """Return the size of one LMCache chunk's KV in bytes, or 0 if the log does not give it.

    Only a capacity in GiB needs this size, and the user is asked for it then.
    """
    try:
        return sum(
            _DTYPE_BYTES[dtype.removeprefix("torch.").split("_")[0]] * math.prod(map(int, shape))
            for dtype, shape in zip(
                values.parse_nested_json(fields["dtypes"]),
                values.parse_nested_json(fields["shapes"]),
                strict=True,
            )
        )
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        return 0


def _parse_weka(row: Row) -> Iterator[Entry]:
    """Yield the requests of one WEKA conversation, including those of its sub-agents."""
    block_size = _stated_block_size(row.fields, "block_size")
    scope = row.fields.get("hash_id_scope", "local")
    if scope not in ("local", "global"):
        raise BadRow(f"hash_id_scope is {values.short_repr(scope)}, not local or global")

    def walk(agent: Fields, start: float, lineage: tuple[int, ...]) -> Iterator[Entry]:
        if len(lineage) > limits.NESTING:
            raise BadRow(
                f"sub-agents are nested past the limit of {limits.NESTING} levels. "
                "Give --skip-bad-rows to leave such rows out."
            )
        requests = values.items(agent, "requests")
        # Older captures time a sub-agent's requests from its start, and newer ones on the parent's clock.
        times = (item.get("t") for item in requests if isinstance(item, dict))
        is_relative = any(isinstance(time, int | float) and time < start for time in times)
        for position, item in enumerate(requests):
            try:
                if not isinstance(item, dict):
                    raise BadRow("not a JSON object")
                time = (start if is_relative else 0.0) + numeric_time(item, "t")
                if item.get("type") == "subagent":
                    yield from walk(item, time, (*lineage, position))
                    continue
                ids: list[Any] = _required_ids(item, "hash_ids")
                if ids and scope == "local":
                    # Ids are chained, so marking the first id makes the whole path local to this row.
                    ids = [(row.where, ids[0]), *ids[1:]]
                session = (row.where, lineage)
                model = values.label(item.get("model"))
                yield Entry(
                    time, count(item, "in"), count(item, "out", 0), ids, block_size, session, model=model
                )
            except BadRow as error:
                raise BadRow(f"requests[{position}]: {error}") from None

    yield from walk(row.fields, 0.0, ())


def _required_object(fields: Fields, name: str) -> Fields:
    value = values.parse_nested_json(values.field(fields, name))
    if not isinstance(value, dict):
        raise BadRow(f"{name} is {values.short_repr(value)}, not a JSON object")
    return value


def _parse_dynamo(row: Row) -> Iterator[Entry]:
    event = row.fields if "event_type" in row.fields else _required_object(row.fields, "event")
    if values.field(event, "event_type") != "request_end":
        return
    request = _required_object(event, "request")
    replay = _required_object(request, "replay")
    context = _required_object(event, "agent_context") if event.get("agent_context") else {}
    yield Entry(
        numeric_time(request, "request_received_ms")
        if "request_received_ms" in request
        else numeric_time(event, "event_time_unix_ms"),
        count(replay, "input_length"),
        count(request, "output_tokens", 0) if "output_tokens" in request else DEFAULT_OUTPUT_LENGTH,
        _required_ids(replay, "input_sequence_hashes"),
        count(replay, "trace_block_size", maximum=limits.BLOCK_TOKENS),
        values.label(context.get("session_id")),
        model=values.label(request.get("model")),
        logged_hit=count(request, "cached_tokens", 0) if values.has(request, "cached_tokens") else None,
    )


def _parse_frontier(row: Row) -> Iterator[Entry]:
    fields = row.fields
    size = _stated_block_size(row.fields, "block_size")
    prompt, output = count(fields, "num_prefill_tokens"), count(fields, "num_decode_tokens", 0)
    ids = values.ids(fields, "block_hash_ids")
    block = size or _FRONTIER_BLOCK_SIZE
    if output and len(ids) == (prompt + output) // block:  # Vidur's ids also cover the output.
        ids = ids[: prompt // block]
    session = values.label(fields.get("session_id"))
    absent = () if "block_hash_ids" in fields else ("ids",)
    yield Entry(numeric_time(fields, "arrived_at"), prompt, output, ids, size, session, absent=absent)


def _parse_burstgpt(row: Row) -> Iterator[Entry]:
    fields = row.fields
    yield Entry(
        numeric_time(fields, "timestamp"),
        count(fields, "request_tokens", 0),
        count(fields, "response_tokens", 0),
        session=values.label(fields.get("session_id")),
        model=values.label(fields.get("model")),
    )


def _parse_azure(row: Row) -> Iterator[Entry]:
    fields = row.fields
    yield Entry(
        values.date_time(fields, "timestamp"),
        count(fields, "contexttokens", 0),
        count(fields, "generatedtokens", 0),
    )


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_MOONCAKE_FIELDS = _names("timestamp input_length output_length hash_ids")
_FRONTIER_FIELDS = _names("arrived_at num_prefill_tokens num_decode_tokens block_hash_ids")

FORMATS = {
    known.name: known
    for known in (
        TraceFormat("mooncake", _MOONCAKE_FIELDS, _parse_mooncake, 512, 1000, "all"),
        TraceFormat(
            "bailian", _MOONCAKE_FIELDS | _names("chat_id parent_chat_id"), _parse_bailian, 16, 1, "all"
        ),
        TraceFormat(
            "lmcache",
            _names("timestamp chunk_size seq_len chunk_hashes"),
            _parse_lmcache,
            256,
            1,
            "complete",
            True,
        ),
        TraceFormat("weka", _names("requests block_size"), _parse_weka, 64, 1, "complete"),
        TraceFormat("dynamo", _names("event"), _parse_dynamo, 16, 1000, "all", True),
        TraceFormat("frontier", _FRONTIER_FIELDS, _parse_frontier, _FRONTIER_BLOCK_SIZE, 1, "complete"),
        TraceFormat("burstgpt", _names("timestamp request_tokens response_tokens"), _parse_burstgpt),
        TraceFormat("azure", _names("timestamp contexttokens generatedtokens"), _parse_azure),
        *text_formats.FORMATS,
    )
}


def nearest_format(fields: Fields) -> TraceFormat | None:
    """Return the trace format that best matches a row's fields, or None if none matches.

    A format without text generally matches if the row has more than half of its required fields.
    """
    names = {*fields, *(known[0] for known in (INPUT_NAMES, OUTPUT_NAMES) if fields.keys() & set(known))}
    if isinstance(
        values.parse_nested_json(fields.get("event")), str
    ):  # Dynamo's `event` is an object, not a string.
        names.remove("event")
    present = {known: len(known.required & names) for known in FORMATS.values() if not known.holds_text}
    best = max(present, key=lambda known: (present[known], -len(known.required)))
    # A trace of hashes may also carry its prompts.
    is_hash_trace = best.required <= names or "hash_ids" in names
    if not is_hash_trace and (text_format := text_formats.detect_text_format(fields)):
        return text_format
    if 2 * present[best] > len(best.required):
        return best
    if "input_length" in names and names & {"hash_ids", "output_length"}:
        return FORMATS["mooncake"]
    return FORMATS["dynamo"] if "event_type" in names else None
