"""Writing case folders in the qwen30-latency-case-v1 format.

Other tools hash these files, so their bytes must not change.
"""

import hashlib
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kvconform.cases import folder, keys
from kvconform.cases.base_pair import read_base_pair
from kvconform.cases.case import Case
from kvconform.cases.fixed import FixedShape
from kvconform.cases.rows import BLOCK_SIZE, CSV_COLUMNS, CaseRow, exact_output
from kvconform.cases.workload import Workload, fixed_shape
from kvconform.datasets.formats import DATASET_FORMATS
from kvconform.datasets.writing import write_dataset
from kvconform.errors import InputError
from kvconform.estimates.estimate import estimate
from kvconform.models.tokenizer import Tokenizer
from kvconform.prompt_generation.text import prompt_writer
from kvconform.support.documents import Document, json_text, read_json
from kvconform.support.files import file_sha256
from kvconform.support.outputs import atomic_files, refuse_clashes
from kvconform.support.progress import progress
from kvconform.traces.trace import Trace

_DESCRIPTIONS = {
    False: "fixed-shape: deterministic token IDs, uniform TP-normalized QPS, no prefix reuse",
    True: "trace-derived: exact input/arrival/session/prefix; output override only",
}
_SUMMARY_SCHEMA = "kvconform-summary-v1"


@dataclass(frozen=True)
class _OfferedRate:
    """The offered request rate that a manifest states, and whether it comes from a trace."""

    is_trace: bool
    per_gpu_rate: float
    tp: int

    def __post_init__(self) -> None:
        if not 0 < self.per_gpu_rate * self.tp < math.inf:
            raise InputError(
                "the rate window gives a rate that is not finite. Use a realistic number of seconds."
            )


def materialize_fixed(shape: FixedShape, tokenizer: Tokenizer, root: Path) -> Document:
    with atomic_files(root, _replaced_files(root)) as staging:
        return _write_v1(
            staging, root, shape.rows(tokenizer), _OfferedRate(False, shape.per_gpu_rate, shape.tp)
        )


def materialize_base_pair(
    public: Path, private: Path, output_tokens: int, tp: int, rate_window_s: float, root: Path
) -> Document:
    _protect_inputs(root, [public, private])
    rows = [row.with_output_length(output_tokens) for row in read_base_pair(public, private)]
    with atomic_files(root, _replaced_files(root)) as staging:
        return _write_v1(staging, root, rows, _OfferedRate(True, len(rows) / rate_window_s, tp))


def materialize_case(case: Case, workload: Workload, tokenizer: Tokenizer, root: Path) -> Document:
    """Write a case's folder at `root`, with its summary and any dataset, and return the manifest."""
    _protect_inputs(root, case.input_files)
    trace, dataset = workload.trace, case.dataset
    if isinstance(case.requests, keys.FixedKeys):
        window, rate = None, case.requests.per_gpu_rate
    else:
        window, rate = case.requests.rate_window_s, len(trace) / case.requests.rate_window_s
    rows = _case_rows(case, workload, tokenizer)
    offered = _OfferedRate(not case.is_fixed, rate, case.deployment.tp)
    with atomic_files(root, _replaced_files(root) + _extra_files(dataset)) as staging:
        manifest = _write_v1(
            staging, root, rows, offered, trailing_bar=case.has_generated_text or case.sends_source_text
        )
        if dataset:
            path, format = staging / folder.DATASET, DATASET_FORMATS[dataset]
            write_dataset(path, trace, tokenizer, format, [], case.seed, case.server_adds_bos)
        summary = {
            "schema": _SUMMARY_SCHEMA,
            "case": case.id,
            "tokenizer_fingerprint": tokenizer.fingerprint,
            "dropped": workload.dropped,
            "rate_window_s": window,
            "dataset_sha256": file_sha256(staging / folder.DATASET) if dataset else None,
            "estimated_prefix_reuse": estimate(trace, block_size=BLOCK_SIZE).as_json(),
        }
        (staging / folder.SUMMARY).write_bytes(json_text(summary).encode())
        return manifest


def text_bodies(
    trace: Trace, tokenizer: Tokenizer, seed: int = 0, server_adds_bos: bool = False
) -> Iterator[Document]:
    """Yield a completions body with generated text for each request of a trace."""
    writer = prompt_writer(trace, tokenizer, seed, server_adds_bos)
    for index, output in enumerate(trace.output_lengths.tolist()):
        prompt = writer.text(index).decode()
        yield {"prompt": prompt, "add_special_tokens": server_adds_bos} | exact_output(output)


def _source_text_bodies(workload: Workload) -> Iterator[Document]:
    """Yield a completions body for each request with source text. A chat request gets its rendered prompt."""
    for request, output in zip(workload.texts or (), workload.trace.output_lengths.tolist(), strict=True):
        salt = {"cache_salt": request.entry.scope.salt_name} if request.entry.scope.salt_name else {}
        yield request.completion_body | exact_output(output) | salt


def _case_rows(case: Case, workload: Workload, tokenizer: Tokenizer) -> Iterable[CaseRow]:
    trace = workload.trace
    if isinstance(case.requests, keys.FixedKeys):
        return fixed_shape(case, case.requests).rows(tokenizer)
    if workload.base_rows:
        picked = zip(workload.source_indices, trace.output_lengths.tolist(), strict=True)
        return [workload.base_rows[index].with_output_length(output) for index, output in picked]
    bodies = (
        _source_text_bodies(workload)
        if workload.texts
        else text_bodies(trace, tokenizer, case.seed, case.server_adds_bos)
    )
    return (
        CaseRow(
            source_index=workload.source_indices[index],
            arrived_at=round(float(trace.arrivals[index] - trace.arrivals[0]), 9),
            input_length=int(trace.input_lengths[index]),
            output_length=int(trace.output_lengths[index]),
            session_id=int(trace.sessions[index]),
            runtime_block_ids=trace.block_keys(index, BLOCK_SIZE).tolist(),
            body=body,
        )
        for index, body in enumerate(bodies)
    )


def _protect_inputs(root: Path, inputs: list[Path]) -> None:
    """Raise an error if writing a case folder at `root` would overwrite one of the input files."""
    refuse_clashes([root / name for name in folder.FILES], inputs)


def _extra_files(dataset: str | None) -> tuple[str, ...]:
    return (folder.SUMMARY, folder.DATASET) if dataset else (folder.SUMMARY,)


def _replaced_files(root: Path) -> tuple[str, ...]:
    """Return the names of the files to replace in a case folder.

    These are the v1 files, and any summary and dataset of an earlier case, which would describe the wrong
    requests.
    """
    names = (folder.PRIVATE_JSONL, folder.PUBLIC_CSV, folder.MANIFEST)
    with suppress(InputError):
        summary = read_json(root / folder.SUMMARY)
        if isinstance(summary, dict) and summary.get("schema") == _SUMMARY_SCHEMA:
            return names + _extra_files(summary.get("dataset_sha256"))
    return names


def _write_v1(
    staging: Path, root: Path, rows: Iterable[CaseRow], offered: _OfferedRate, trailing_bar: bool = False
) -> Document:
    """Write the CSV file, the JSONL file and the manifest into `staging`, and return the manifest."""
    vector = hashlib.sha256()
    arrivals, outputs = [], set()
    with (
        (staging / folder.PUBLIC_CSV).open("wb") as public,
        (staging / folder.PRIVATE_JSONL).open("wb") as private,
    ):
        public.write(",".join(CSV_COLUMNS).encode() + b"\n")
        for row in progress(rows, "materializing"):
            public.write(row.public_line(trailing_bar).encode())
            private.write(row.private_line().encode())
            vector.update(row.vector_line().encode())
            arrivals.append(row.arrived_at)
            outputs.add(row.output_length)
    manifest = {
        "schema": "qwen30-latency-case-v1",
        "description": _DESCRIPTIONS[offered.is_trace],
        "prefix_caching": offered.is_trace,
        "requests": len(arrivals),
        "output_tokens": sorted(outputs),
        "first_arrival_s": arrivals[0],
        "last_arrival_s": arrivals[-1],
        "tensor_parallel_size": offered.tp,
        "per_gpu_offered_request_rate": offered.per_gpu_rate,
        "global_offered_request_rate": offered.per_gpu_rate * offered.tp,
        "public_csv": str(root.resolve() / folder.PUBLIC_CSV),
        "public_csv_sha256": file_sha256(staging / folder.PUBLIC_CSV),
        "private_jsonl": str(root.resolve() / folder.PRIVATE_JSONL),
        "private_jsonl_sha256": file_sha256(staging / folder.PRIVATE_JSONL),
        "row_vector_sha256": vector.hexdigest(),
    }
    (staging / folder.MANIFEST).write_bytes(json_text(manifest).encode())
    return manifest
