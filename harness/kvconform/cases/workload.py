"""From a case to its requests: source, synthesis, window, output override, length policy."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from kvconform.cases import keys
from kvconform.cases.base_pair import base_trace, read_base_pair
from kvconform.cases.case import Case
from kvconform.cases.downloads import TraceAccess, check_sha256, pinned_file
from kvconform.cases.fixed import FixedShape
from kvconform.cases.rows import CaseRow
from kvconform.errors import InputError
from kvconform.support.files import file_sha256
from kvconform.traces.generators import GENERATORS
from kvconform.traces.readers import load_trace_start
from kvconform.traces.synthesis import synthesize
from kvconform.traces.trace import Ints, Request, Trace, build_trace


@dataclass(frozen=True)
class Workload:
    trace: Trace = field(repr=False)
    source_indices: list[int] = field(repr=False)
    dropped: int = 0
    base_rows: list[CaseRow] | None = field(default=None, repr=False)
    """Where the prompts come with the source: all of its rows, to be picked by `source_indices`."""


def fixed_shape(case: Case, fixed: keys.FixedKeys) -> FixedShape:
    return FixedShape(
        fixed.input_tokens,
        fixed.output_tokens,
        fixed.requests,
        fixed.per_gpu_rate,
        case.tp,
        case.max_model_len,
    )


def load_workload(case: Case, access: TraceAccess) -> Workload:
    try:
        return _load(case, access)
    except InputError as error:
        raise type(error)(f"{case.path}: {error}") from None


def _load(case: Case, access: TraceAccess) -> Workload:
    steps, base_rows = case.requests, None
    if isinstance(steps, keys.FixedKeys):
        trace = fixed_shape(case, steps).trace()
        return Workload(trace, list(range(len(trace))))
    match case.source:
        case keys.GeneratedSource(generator=name, parameters=parameters):
            trace = GENERATORS[name](**parameters)
        case keys.InlineSource() as inline:
            trace = _inline_trace(inline)
        case keys.FileSource() as source:
            trace = _read_trace(source, case.source_files, access, _requests_needed(steps))
        case _:
            base_rows = read_base_pair(*case.source_files)
            trace = base_trace(base_rows)
    if steps.synthesize:
        trace = synthesize(trace, **steps.synthesize)
    if steps.output_tokens:
        trace = trace.with_output_length(steps.output_tokens)
    window = _window(trace, steps.window)
    fits = (trace.input_lengths + trace.output_lengths)[window] <= case.max_model_len
    dropped = int((~fits).sum())
    if dropped and (steps.over_length != "drop" or not fits.any()):
        advice = " `over_length: drop` leaves them out." if fits.any() else ""
        raise InputError(
            f"{dropped} of {len(window)} requests are over the model's length of {case.max_model_len} "
            f"tokens, the first being request {window[~fits][0]}.{advice}"
        )
    return Workload(trace.select(window[fits]), window[fits].tolist(), dropped, base_rows)


def _read_trace(source: keys.FileSource, paths: list[Path], access: TraceAccess, needed: int | None) -> Trace:
    if source.url and source.sha256:
        paths = [pinned_file(source.url, source.sha256, access)]
    elif source.sha256:
        if len(paths) > 1:
            raise InputError("source.sha256: pins one file, but several are given")
        check_sha256(paths[0], file_sha256(paths[0]), source.sha256)
    return load_trace_start(
        paths,
        needed,
        format=source.format,
        block_size=source.block_size,
        model=source.model,
        skip_bad_rows=source.skip_bad_rows,
    )


def _requests_needed(steps: keys.TraceKeys) -> int | None:
    """None where the case needs its whole source."""
    window = steps.window
    if steps.synthesize or not window.requests or window.start_s or window.end_s:
        return None
    return window.skip + window.requests


def _inline_trace(source: keys.InlineSource) -> Trace:
    requests = []
    for index, row in enumerate(source.requests):
        length, ids = row.input_length, row.hash_ids
        if len(ids) > (blocks := -(-length // source.block_size)):
            raise InputError(f"source.requests.{index}: {length} tokens have {blocks} blocks, not {len(ids)}")
        requests.append(Request(row.timestamp / 1000, length, row.output_length, ids))
    return build_trace(sorted(requests, key=lambda request: request.arrival), source.block_size)


def _window(trace: Trace, window: keys.Window) -> Ints:
    elapsed = np.round(trace.arrivals - trace.arrivals.min(), 9)
    inside = np.flatnonzero((elapsed >= (window.start_s or 0)) & (elapsed < (window.end_s or np.inf)))
    kept = inside[window.skip :][: window.requests]
    if len(kept) < (wanted := window.requests or 1):
        raise InputError(
            f"window: it holds {len(kept)} requests, fewer than {wanted}. "
            f"The source has {len(trace)} over {elapsed.max():g} s."
        )
    return kept
