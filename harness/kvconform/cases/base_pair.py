"""Reading a base pair: a CSV file of requests for the Frontier simulator, and a JSONL file of prompts."""

import itertools
import math
from pathlib import Path

from kvconform.cases.rows import BLOCK_SIZE, CSV_COLUMNS, CaseRow, prompt_problem
from kvconform.errors import InputError, warn
from kvconform.support.wording import count_text
from kvconform.traces.readers import values
from kvconform.traces.readers.rows import Row, read_rows
from kvconform.traces.readers.values import BadRow, Fields
from kvconform.traces.trace import Request, Trace, build_trace


def read_base_pair(public_path: Path, private_path: Path) -> list[CaseRow]:
    public, private = _read_intact_rows(public_path), _read_intact_rows(private_path)
    if len(public) != len(private):
        raise InputError(
            f"{public_path} has {count_text(len(public), 'row')}, but {private_path} has {len(private)}. "
            "Both files must list the same requests."
        )
    rows = [_pair_rows(*pair) for pair in zip(public, private, strict=True)]
    for private_row, (before, row) in zip(private[1:], itertools.pairwise(rows), strict=True):
        if row.arrived_at < before.arrived_at:
            raise InputError(
                f"{private_row.where}: it arrives at {row.arrived_at} s, "
                f"after a row at {before.arrived_at} s. Sort both files by time."
            )
    if problem := _frontier_problem(rows):
        warn(f"{public_path}: {problem}")
    return rows


def base_trace(rows: list[CaseRow]) -> Trace:
    requests = [
        Request(row.arrived_at, row.input_length, row.output_length, row.runtime_block_ids, row.session_id)
        for row in rows
    ]
    return build_trace(requests, BLOCK_SIZE)


def _read_intact_rows(path: Path) -> list[Row]:
    rows = list(read_rows(path, lambda names: len(set(CSV_COLUMNS).intersection(names)) > 2))
    if not rows:
        raise InputError(f"{path}: no rows. A base pair needs at least one request.")
    if damage := next((row.damage for row in rows if row.damage), None):
        raise InputError(damage)
    return rows


def _whole_number_field(fields: Fields, name: str) -> int:
    return values.whole_number(values.field(fields, name), name)


def _pair_rows(public: Row, private: Row) -> CaseRow:
    """Combine a CSV row and its JSONL row into one request, after checking that they agree."""
    try:
        arrived_at = values.numeric_time(public.fields, "arrived_at")
        length = values.count(public.fields, "num_prefill_tokens")
        stated = {
            "arrived_at": arrived_at,
            "input_length": length,
            "session_id": _whole_number_field(public.fields, "session_id"),
        }
        output_length = max(values.count(public.fields, "num_decode_tokens", 0), 1)
        ids = [
            values.whole_number(block_id, "block_hash_ids: the id")
            for block_id in values.ids(public.fields, "block_hash_ids")
        ]
        if len(ids) != length // BLOCK_SIZE:
            raise BadRow(
                f"{length} tokens have {length // BLOCK_SIZE} complete blocks, but the row has {len(ids)} ids"
            )
    except BadRow as error:
        raise InputError(f"{public.where}: {error}") from None
    try:
        fields = private.fields
        body = values.field(fields, "body")
        if not isinstance(body, dict):
            raise BadRow("body is not a JSON object")
        if problem := prompt_problem(body):
            raise BadRow(problem)
        row = CaseRow(
            source_index=_whole_number_field(fields, "source_index"),
            # Without abs(), -0.0 would be written with its sign.
            arrived_at=abs(values.numeric_time(fields, "arrived_at")),
            input_length=values.count(fields, "input_length"),
            output_length=output_length,
            session_id=_whole_number_field(fields, "session_id"),
            runtime_block_ids=ids,
            body=body,
        )
        for name, value in stated.items():
            # The CSV file stores times with only 12 decimals.
            is_equal = (
                math.isclose(row.arrived_at, value, rel_tol=1e-15, abs_tol=1e-12)
                if name == "arrived_at"
                else getattr(row, name) == value
            )
            if not is_equal:
                raise BadRow(f"{name} is {getattr(row, name)}, but {value} at {public.where}")
    except BadRow as error:
        raise InputError(f"{private.where}: {error}") from None
    return row


def _frontier_problem(rows: list[CaseRow]) -> str | None:
    """Return a warning if the Frontier simulator would fail on these rows or report false hits."""
    counts = {len(row.runtime_block_ids) for row in rows}
    if 0 in counts or counts == {1}:
        return (
            "with caching on, the Frontier simulator fails on an empty id cell, and on a file in which every "
            "cell has one id. To run it, add a trailing | to those cells. kvconform does not add it, "
            "so that the files keep the exact bytes of the v1 format."
        )
    parents: dict[int, int | None] = {}
    for row in rows:
        for parent, block in zip([None, *row.runtime_block_ids], row.runtime_block_ids, strict=False):
            if parents.setdefault(block, parent) != parent:
                return f"id {block} follows two different blocks, so Frontier will report false hits"
    return None
