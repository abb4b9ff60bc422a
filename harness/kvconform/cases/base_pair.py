"""A base CSV and its JSONL, paired row by row."""

import itertools
import math
from pathlib import Path

from kvconform.cases.rows import BLOCK_SIZE, CSV_COLUMNS, CaseRow, prompt_problem
from kvconform.errors import InputError, warn
from kvconform.traces.readers import values
from kvconform.traces.readers.rows import Row, read_rows
from kvconform.traces.readers.values import BadRow, Fields
from kvconform.traces.trace import Request, Trace, build_trace


def read_base_pair(public_path: Path, private_path: Path) -> list[CaseRow]:
    public, private = _whole_rows(public_path), _whole_rows(private_path)
    if len(public) != len(private):
        raise InputError(f"{public_path} has {len(public)} rows, but {private_path} has {len(private)}")
    rows = [_paired(*pair) for pair in zip(public, private, strict=True)]
    for place, (before, row) in zip(private[1:], itertools.pairwise(rows), strict=True):
        if row.arrived_at < before.arrived_at:
            raise InputError(
                f"{place.where}: it arrives at {row.arrived_at} s, after a row at {before.arrived_at} s. "
                "Sort both files by time."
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


def _whole_rows(path: Path) -> list[Row]:
    rows = list(read_rows(path, lambda names: len(set(CSV_COLUMNS).intersection(names)) > 2))
    if not rows:
        raise InputError(f"{path}: no rows")
    if damage := next((row.damage for row in rows if row.damage), None):
        raise InputError(damage)
    return rows


def _number(fields: Fields, name: str) -> int:
    return values.whole_number(values.field(fields, name), name)


def _paired(public: Row, private: Row) -> CaseRow:
    try:
        stated = {
            "arrived_at": values.moment(public.fields, "arrived_at"),
            "input_length": (length := values.count(public.fields, "num_prefill_tokens")),
            "session_id": _number(public.fields, "session_id"),
        }
        output_length = max(values.count(public.fields, "num_decode_tokens", 0), 1)
        ids = [
            values.whole_number(one, "block_hash_ids: the id")
            for one in values.ids(public.fields, "block_hash_ids")
        ]
        if len(ids) != length // BLOCK_SIZE:
            raise BadRow(
                f"{length} tokens have {length // BLOCK_SIZE} complete blocks, but it has {len(ids)} ids"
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
            source_index=_number(fields, "source_index"),
            arrived_at=abs(values.moment(fields, "arrived_at")),  # -0.0 would be written with its sign
            input_length=values.count(fields, "input_length"),
            output_length=output_length,
            session_id=_number(fields, "session_id"),
            runtime_block_ids=ids,
            body=body,
        )
        for name, value in stated.items():
            # The CSV holds a time to 12 decimals only.
            same = (
                math.isclose(row.arrived_at, value, rel_tol=1e-15, abs_tol=1e-12)
                if name == "arrived_at"
                else getattr(row, name) == value
            )
            if not same:
                raise BadRow(f"{name} is {getattr(row, name)}, but {value} at {public.where}")
    except BadRow as error:
        raise InputError(f"{private.where}: {error}") from None
    return row


def _frontier_problem(rows: list[CaseRow]) -> str | None:
    counts = {len(row.runtime_block_ids) for row in rows}
    if 0 in counts or counts == {1}:
        return (
            "with caching on, Frontier fails on an empty id cell, and on a file whose every cell is one id. "
            "A trailing | in those cells cures both; the v1 bytes are written without it."
        )
    parents: dict[int, int | None] = {}
    for row in rows:
        for parent, block in zip([None, *row.runtime_block_ids], row.runtime_block_ids, strict=False):
            if parents.setdefault(block, parent) != parent:
                return f"id {block} follows two different blocks, so Frontier will report false hits"
    return None
