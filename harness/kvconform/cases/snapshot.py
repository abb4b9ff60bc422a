"""Snapshots: short text summaries of a case's dataset, whose diff shows which request changed and how."""

import hashlib
from pathlib import Path

from kvconform.cases.case import Case
from kvconform.cases.folder import CaseFolder
from kvconform.cases.rows import CaseRow
from kvconform.support.documents import compact_json

_REQUESTS_LISTED = 1000
_REQUESTS_PER_GROUP = 500


def _short_hash(value: object) -> str:
    return hashlib.sha256(compact_json(value).encode()).hexdigest()[:8]


def snapshot_path(case: Case) -> Path:
    return case.path.parent / "__snapshots__" / f"{case.id}.txt"


def snapshot_text(case: Case, folder: CaseFolder) -> str:
    """Return a case's snapshot: a header, a line for each of the first requests, then a line per group."""
    manifest, summary = folder.manifest, folder.summary
    assert summary
    hits = summary["estimated_prefix_reuse"]["per_request"]
    hashed = case.snapshot == "hashed"
    lines = [
        "kvconform-snapshot-v1",
        f"tokenizer {summary['tokenizer_fingerprint']}",
        f"requests {manifest['requests']}, dropped {summary['dropped']}",
        f"tp {manifest['tensor_parallel_size']}, global rate {manifest['global_offered_request_rate']}",
        f"public {manifest['public_csv_sha256']}",
        f"private {manifest['private_jsonl_sha256']}",
        *([f"dataset {summary['dataset_sha256']}"] if summary["dataset_sha256"] else []),
    ]
    lines += [
        _request_line(index, row, hits[index], hashed)
        for index, row in enumerate(folder.rows[:_REQUESTS_LISTED])
    ]
    for start in range(_REQUESTS_LISTED, len(folder.rows), _REQUESTS_PER_GROUP):
        group = folder.rows[start : start + _REQUESTS_PER_GROUP]
        lines.append(
            f"#{start}-{start + len(group) - 1} at={group[0].arrived_at:.6f} "
            f"in={sum(row.input_length for row in group)} out={sum(row.output_length for row in group)} "
            f"hit={sum(hits[start : start + _REQUESTS_PER_GROUP])} "
            f"rows={_short_hash([vars(row) for row in group])}"
        )
    return "\n".join(lines) + "\n"


def _request_line(index: int, row: CaseRow, hit: int, hashed: bool) -> str:
    numbers = {
        "at": round(row.arrived_at, 6),
        "in": row.input_length,
        "out": row.output_length,
        "session": row.session_id,
        "hit": hit,
    }
    shown = [
        f"{name}={_short_hash([index, value])[:4] if hashed else value}" for name, value in numbers.items()
    ]
    return f"#{index} {' '.join(shown)} prompt={_short_hash(row.body['prompt'])}"
