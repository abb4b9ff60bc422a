"""The run record, as schemas/run-record.schema.json describes it. It holds no prompts and no secrets."""

import os
import platform
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from kvconform.errors import InputError
from kvconform.estimates.releases import unknown_release_notes
from kvconform.support.documents import Document, read_json, validated

if TYPE_CHECKING:  # `kvconform compare` has no use for an HTTP client
    from kvconform.engines.target import Target

HIT_KINDS = ("hits", "local_hits", "external_hits")


def new_record(target: "Target | None") -> Document:
    vllm, lmcache = (target.vllm, target.lmcache) if target else (None, None)
    packages = {name: version(name) for name in ("kvconform", "transformers", "tokenizers")}
    return {
        "schema": "kvconform-run-v1",
        "started_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "complete": False,
        "versions": packages | {"python": platform.python_version(), "vllm": vllm, "lmcache": lmcache},
        "target": target.kind if target else "none",
        "machine": f"{_processor()}, {os.cpu_count()} cores",
        "notes": unknown_release_notes(vllm, lmcache),
        "models": {},
        "cases": {},
        "checks": [],
    }


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next(
        (line.partition(":")[2].strip() for line in lines if line.startswith("model name")),
        platform.machine(),
    )


def load_record(path: Path) -> Document:
    record = validated(read_json(path), "run-record", path)
    for name, case in record["cases"].items():
        for kind in HIT_KINDS & case.keys():
            if len(case[kind]["expected"]) != len(case[kind]["observed"]):
                raise InputError(f"{path}: cases.{name}.{kind}: expected and observed are not equally long")
    return record


def engine_name(record: Document) -> str:
    versions = record["versions"]
    if not versions["vllm"]:
        return "no engine"
    return f"vLLM {versions['vllm']}" + (
        f" with LMCache {versions['lmcache']}" if versions["lmcache"] else ""
    )
