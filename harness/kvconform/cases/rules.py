"""The rules for a valid case folder, which `kvconform verify` and the checks both apply.

Each rule needs only the folder, and yields a message for each violation.
"""

import hashlib
import itertools
import json
import math
from collections.abc import Callable, Iterator

from kvconform.cases.folder import DATASET, MANIFEST, PRIVATE_JSONL, PUBLIC_CSV, SUMMARY, CaseFolder
from kvconform.cases.rows import BLOCK_SIZE, CaseRow
from kvconform.errors import CheckFailure
from kvconform.support.documents import Document
from kvconform.support.wording import count_text

_IDENTIFYING_CHARACTERS = 24
"""The length from which the start of a prompt counts as leaked if it appears in a public file."""
_TIME_TOLERANCES = {"timestamp": 1e-3, "relative_timestamp": 1e-6}
"""One microsecond in the unit of each field, because datasets round their times to microseconds."""


def schema_problems(folder: CaseFolder) -> Iterator[str]:
    for part in ("manifest", "summary", "public_rows", "rows"):
        try:
            getattr(folder, part)
        except CheckFailure as failure:
            yield str(failure)


def block_count_problems(folder: CaseFolder) -> Iterator[str]:
    for index, row in enumerate(folder.public_rows):
        expected = row.input_length // BLOCK_SIZE if folder.manifest["prefix_caching"] else 0
        if len(row.block_ids) != expected:
            yield (
                f"request {index} ({row.input_length} tokens) has {len(row.block_ids)} block ids, "
                f"not {expected}"
            )


def agreement_problems(folder: CaseFolder) -> Iterator[str]:
    """Yield each disagreement between the public rows, the private rows and the manifest."""
    counts = len(folder.public_rows), len(folder.rows), folder.manifest["requests"]
    if len(set(counts)) > 1:
        yield "the public file has {} rows, the private one {}, and the manifest says {}".format(*counts)
    for index, (public, private) in enumerate(zip(folder.public_rows, folder.rows, strict=False)):
        pairs = {
            "arrival": (public.arrived_at, f"{private.arrived_at:.12f}"),
            "input length": (public.input_length, private.input_length),
            "output length": (public.output_length, private.output_length),
            "session": (public.session_id, private.session_id),
            "block ids": (public.block_ids, private.runtime_block_ids),
            "min_tokens": (public.output_length, private.body.get("min_tokens")),
            "max_tokens": (public.output_length, private.body.get("max_tokens")),
            "ignore_eos": (True, private.body.get("ignore_eos")),
        }
        if differing := [name for name, (expected, found) in pairs.items() if expected != found]:
            yield f"request {index}: the public and private rows disagree on {', '.join(differing)}"
    if folder.manifest["output_tokens"] != sorted({row.output_length for row in folder.rows}):
        yield "the manifest's output_tokens do not match the rows' output lengths"


def privacy_problems(folder: CaseFolder) -> Iterator[str]:
    """Yield each way in which the public folder could reveal a prompt."""
    # The schemas allow no extra fields in the known files, but an unknown file could hold anything.
    yield from schema_problems(folder)
    for path in sorted((folder.root / "public").rglob("*")):
        name = path.relative_to(folder.root).as_posix()
        if name not in (PUBLIC_CSV, MANIFEST, SUMMARY):
            yield f"{name} is not part of the format, so it may hold private data. Move it out of public/."
    if not folder.manifest["prefix_caching"] and any(row.block_ids for row in folder.public_rows):
        yield f"{PUBLIC_CSV} has block ids, but a fixed case has none, so they may be private token ids"
    free_text = json.dumps([folder.manifest, (folder.summary or {}).get("case")])
    for index, row in enumerate(folder.rows):
        opening = json.dumps(row.body["prompt"][:_IDENTIFYING_CHARACTERS])[1:-1].strip()
        if len(row.body["prompt"]) >= _IDENTIFYING_CHARACTERS and opening and opening in free_text:
            yield f"the start of request {index}'s prompt is in the public folder"


def arrival_problems(folder: CaseFolder) -> Iterator[str]:
    manifest = folder.manifest
    arrivals = [row.arrived_at for row in folder.rows]
    for index, (before, arrival) in enumerate(itertools.pairwise([0.0, *arrivals])):
        if not before <= arrival < math.inf:
            yield f"request {index} arrives at {arrival} s, which is out of order after {before} s"
    rate = manifest["per_gpu_offered_request_rate"]
    expected = {
        "first_arrival_s": arrivals[0],
        "last_arrival_s": arrivals[-1],
        "global_offered_request_rate": rate * manifest["tensor_parallel_size"],
    }
    if folder.summary and folder.summary["rate_window_s"]:
        expected["per_gpu_offered_request_rate"] = len(arrivals) / folder.summary["rate_window_s"]
    for key, value in expected.items():
        if not math.isclose(manifest[key], value, rel_tol=1e-12):
            yield f"the manifest's {key} is {manifest[key]}, not {value}"
    if not manifest["prefix_caching"]:
        for index, arrival in enumerate(arrivals):
            due = index / expected["global_offered_request_rate"]
            if not math.isclose(arrival, due, rel_tol=1e-12):
                yield f"request {index} arrives at {arrival} s, but the request rate puts it at {due} s"


def hash_problems(folder: CaseFolder) -> Iterator[str]:
    stated = [
        (PUBLIC_CSV, folder.text(PUBLIC_CSV), folder.manifest["public_csv_sha256"]),
        (PRIVATE_JSONL, folder.text(PRIVATE_JSONL), folder.manifest["private_jsonl_sha256"]),
        (
            "the row vector",
            "".join(row.vector_line() for row in folder.rows),
            folder.manifest["row_vector_sha256"],
        ),
    ]
    if folder.summary and folder.summary["dataset_sha256"]:
        stated.append((DATASET, folder.text(DATASET), folder.summary["dataset_sha256"]))
    for name, text, digest in stated:
        found = hashlib.sha256(text.encode()).hexdigest()
        if found != digest:
            yield f"{name} hashes to {found}, but the recorded SHA-256 is {digest}"


def fixed_sharing_problems(folder: CaseFolder) -> Iterator[str]:
    if folder.manifest["prefix_caching"]:
        return
    first_with: dict[object, int] = {}
    for index, row in enumerate(folder.rows):
        prompt = row.body["prompt"]
        if isinstance(prompt, str) or len(prompt) != row.input_length:
            yield f"request {index}: its prompt is not {row.input_length} token ids"
        elif first_with.setdefault(prompt[0], index) != index:
            yield f"request {index} starts with the same token as request {first_with[prompt[0]]}"


def summary_problems(folder: CaseFolder) -> Iterator[str]:
    summary = folder.summary
    is_trace = folder.manifest["prefix_caching"]
    if (folder.root / DATASET).exists() and not (summary and summary["dataset_sha256"]):
        yield f"{DATASET} exists, but no {SUMMARY} states its hash"
    if not summary:
        return
    if is_trace != (summary["rate_window_s"] is not None) or (summary["dropped"] and not is_trace):
        kind = "trace" if is_trace else "fixed"
        yield f"{SUMMARY} does not match the manifest, which describes a {kind} case"
    hits = _ideal_hits(folder.rows)
    found = {
        "per_request": hits,
        "hit_tokens": sum(hits),
        "prompt_tokens": sum(row.input_length for row in folder.rows),
    }
    for key, value in found.items():
        if summary["estimated_prefix_reuse"][key] != value:
            yield f"{SUMMARY}: its {key} does not match the value computed from the rows"


def _ideal_hits(rows: list[CaseRow]) -> list[int]:
    """Return each request's hit in an unbounded cache.

    The hits are computed from the written block ids, independently of the estimate that wrote the summary.
    """
    prefixes: dict[tuple[int, int], int] = {}
    hits = []
    for row in rows:
        known = len(prefixes)
        prefix = -1
        blocks = 0
        for block in row.runtime_block_ids:
            prefix = prefixes.setdefault((prefix, block), len(prefixes))
            if prefix < known:
                blocks += 1
        hits.append(blocks * BLOCK_SIZE)
    return hits


def _expected_dataset_rows(row: CaseRow, seconds: float) -> dict[str, Document]:
    """Return a request's row in each dataset format, as docs/guides/datasets.md specifies them.

    This shares no code with the dataset writer, so that it can catch the writer's mistakes.
    """
    text, length, output = row.body["prompt"], row.input_length, row.output_length
    return {
        "vllm": {"prompt": text, "output_tokens": output},
        "aiperf": {"timestamp": 1000 * seconds, "text_input": text, "output_length": output},
        "dynamo": {
            "timestamp": 1000 * seconds,
            "input_length": length,
            "output_length": output,
            "input_text": text,
        },
        "guidellm": {
            "prompt": text,
            "prompt_tokens_count": length,
            "output_tokens_count": output,
            "relative_timestamp": seconds,
        },
    }


def _values_match(key: str, found: object, expected: object) -> bool:
    if key in _TIME_TOLERANCES and isinstance(found, int | float) and isinstance(expected, float):
        return expected - _TIME_TOLERANCES[key] <= found <= expected + _TIME_TOLERANCES[key]
    return found == expected


def dataset_problems(folder: CaseFolder, format: str | None = None) -> Iterator[str]:
    """Yield each row of the dataset that differs from its request.

    Without `format`, the format is recognized by the fields of the first row.
    """
    if not (format or (folder.root / DATASET).exists()):
        return
    lines, rows = folder.json_lines(DATASET), folder.rows
    if len(lines) != len(rows):
        yield f"{DATASET} has {count_text(len(lines), 'row')}, not {len(rows)}"
    by_fields = {frozenset(fields): name for name, fields in _expected_dataset_rows(rows[0], 0).items()}
    format = format or by_fields.get(frozenset(lines[0]))
    if not format:
        yield f"{DATASET} is in no format that kvconform writes"
        return
    for index, (line, row) in enumerate(zip(lines, rows, strict=False)):
        expected = _expected_dataset_rows(row, row.arrived_at - rows[0].arrived_at)[format]
        keys = [key for key in expected | line if not _values_match(key, line.get(key), expected.get(key))]
        if keys:
            yield f"row {index} of the dataset differs from request {index} in {', '.join(keys)}"


FOLDER_RULES: dict[str, Callable[[CaseFolder], Iterator[str]]] = {
    "files match their schemas": schema_problems,
    "only complete blocks have ids": block_count_problems,
    "public and private rows agree": agreement_problems,
    "nothing private is public": privacy_problems,
    "arrivals and rates": arrival_problems,
    "hashes": hash_problems,
    "fixed requests share nothing": fixed_sharing_problems,
    "the summary describes the rows": summary_problems,
    "the dataset has the same requests": dataset_problems,
}
