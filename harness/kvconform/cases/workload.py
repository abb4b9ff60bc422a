"""From a case to its requests: source, synthesis, window, output override, length policy."""

from dataclasses import dataclass, field

import numpy as np

from kvconform.cases.base_pair import base_trace, read_base_pair
from kvconform.cases.case import Case
from kvconform.cases.downloads import TraceAccess, check_sha256, pinned_file
from kvconform.cases.fixed import FixedShape
from kvconform.cases.rows import CaseRow
from kvconform.errors import InputError
from kvconform.support.documents import Document
from kvconform.support.files import file_sha256
from kvconform.traces.generators import GENERATORS
from kvconform.traces.readers import load_trace_start
from kvconform.traces.synthesis import synthesize
from kvconform.traces.trace import Ints, Request, Trace, build_trace

_READER_KEYS = ("format", "block_size", "model", "skip_bad_rows")
_TEXT_KEYS = ("synthesize", "seed", "server_adds_bos", "dataset")


@dataclass(frozen=True)
class Workload:
    trace: Trace = field(repr=False)
    source_indices: list[int] = field(repr=False)
    dropped: int = 0
    base_rows: list[CaseRow] | None = field(default=None, repr=False)
    """Where the prompts come with the source: all of its rows, to be picked by `source_indices`."""


def fixed_shape(case: Case) -> FixedShape:
    spec = case.spec
    rate = float(spec["per_gpu_rate"])
    return FixedShape(
        spec["input_tokens"], spec["output_tokens"], spec["requests"], rate, case.tp, case.max_model_len
    )


def load_workload(case: Case, access: TraceAccess) -> Workload:
    try:
        return _load(case, access)
    except InputError as error:
        raise type(error)(f"{case.path}: {error}") from None


def _load(case: Case, access: TraceAccess) -> Workload:
    spec, base_rows = case.spec, None
    if case.is_fixed:
        trace = fixed_shape(case).trace()
        return Workload(trace, list(range(len(trace))))
    if case.has_generated_text:
        trace = _source_trace(case, access)
    else:
        if unusable := [key for key in _TEXT_KEYS if key in spec]:
            raise InputError(f"{unusable[0]}: applies to generated prompts, and a base pair brings its own")
        base_rows = read_base_pair(*case.source_files)
        trace = base_trace(base_rows)
    if "synthesize" in spec:
        trace = synthesize(trace, **spec["synthesize"])
    if "output_tokens" in spec:
        trace = trace.with_output_length(spec["output_tokens"])
    window = _window(trace, spec.get("window", {}))
    fits = (trace.input_lengths + trace.output_lengths)[window] <= case.max_model_len
    dropped = int((~fits).sum())
    if dropped and (spec.get("over_length") != "drop" or not fits.any()):
        advice = " `over_length: drop` leaves them out." if fits.any() else ""
        raise InputError(
            f"{dropped} of {len(window)} requests are over the model's length of {case.max_model_len} "
            f"tokens, the first being request {window[~fits][0]}.{advice}"
        )
    return Workload(trace.select(window[fits]), window[fits].tolist(), dropped, base_rows)


def _source_trace(case: Case, access: TraceAccess) -> Trace:
    source = dict(case.spec["source"])
    if "generator" in source:
        return GENERATORS[source.pop("generator")](**source)
    if "requests" in source:
        return _inline_trace(source["requests"], source["block_size"])
    if "url" in source:
        paths = [pinned_file(source["url"], source["sha256"], access)]
    else:
        paths = case.source_files
        if "sha256" in source:
            if len(paths) > 1:
                raise InputError("source.sha256: pins one file, but several are given")
            check_sha256(paths[0], file_sha256(paths[0]), source["sha256"])
    options = {key: source[key] for key in _READER_KEYS if key in source}
    return load_trace_start(paths, _requests_needed(case), **options)


def _requests_needed(case: Case) -> int | None:
    """None where the case needs its whole source."""
    window = case.spec.get("window", {})
    if "synthesize" in case.spec or "requests" not in window or window.keys() & {"start_s", "end_s"}:
        return None
    return int(window.get("skip", 0) + window["requests"])


def _inline_trace(rows: list[Document], block_size: int) -> Trace:
    requests = []
    for index, row in enumerate(rows):
        length, ids = row["input_length"], row["hash_ids"]
        if len(ids) > (blocks := -(-length // block_size)):
            raise InputError(f"source.requests.{index}: {length} tokens have {blocks} blocks, not {len(ids)}")
        requests.append(Request(row.get("timestamp", 0) / 1000, length, row["output_length"], ids))
    return build_trace(sorted(requests, key=lambda request: request.arrival), block_size)


def _window(trace: Trace, window: Document) -> Ints:
    elapsed = np.round(trace.arrivals - trace.arrivals.min(), 9)
    inside = np.flatnonzero((elapsed >= window.get("start_s", 0)) & (elapsed < window.get("end_s", np.inf)))
    kept = inside[window.get("skip", 0) :][: window.get("requests")]
    if len(kept) < window.get("requests", 1):
        raise InputError(
            f"window: it holds {len(kept)} requests, fewer than {window.get('requests', 1)}. "
            f"The source has {len(trace)} over {elapsed.max():g} s."
        )
    return kept
