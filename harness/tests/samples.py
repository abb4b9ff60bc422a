"""Small inputs that several tests use."""

import json
import re
import subprocess
import sys
from pathlib import Path

from uv import find_uv_bin

from kvconform.support.directories import CHECKS, FIXTURES
from kvconform.support.yaml_files import yaml_text
from kvconform.traces.trace import Request, build_trace
from sized_models import profile_of

CHECKOUT = Path(__file__).parents[2]
TRICKY = Path(__file__).with_name("data") / "tricky"
RECORDED = Path(__file__).with_name("data") / "recorded"
CONFIGS = RECORDED / "models" / "configs"
CHURN = FIXTURES / "recorded" / "vllm" / "churn.jsonl"
CHAT = {"kind": "trace", "source": {"generator": "chat", "sessions": 3}}
FIXED = {"kind": "fixed", "input_tokens": 40, "output_tokens": 4, "requests": 5, "per_gpu_rate": 100}


def write_case(folder, name, spec, /, **more):
    path = folder / "cases" / f"{name}.yaml"
    path.parent.mkdir(exist_ok=True)
    path.write_text(yaml_text({"model": "qwen30"} | spec | more))
    return path


def profile_with(folder, config_name, **changes):
    """Write a profile of one of sized_models.CONFIGS beside the cases, and return its file's name."""
    profile = profile_of(config_name, **changes).as_document(folder) | {"name": "own"}
    (folder / "cases").mkdir(exist_ok=True)
    (folder / "cases" / "own.profile.yaml").write_text(yaml_text(profile))
    return "own.profile.yaml"


def build_wheel(folder):
    build = [find_uv_bin(), "build", "-q", "--wheel", "--no-build-isolation", "--python", sys.executable]
    subprocess.run([*build, "-o", folder, CHECKOUT], check=True)
    return next(folder.glob("*.whl"))


def check_names():
    sources = "".join(path.read_text() for path in CHECKS.glob("test_*.py"))
    return re.findall(r"^def (test_\w+)", sources, re.MULTILINE)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def trace_of(block_size, *requests):
    """Build a trace from (input length, block ids) pairs."""
    return build_trace([Request(at, length, 1, ids) for at, (length, ids) in enumerate(requests)], block_size)


def contents(trace):
    arrays = (trace.arrivals, trace.input_lengths, trace.output_lengths, trace.sessions, trace.nodes)
    return trace.block_size, *(array.tolist() for array in arrays)


def common_prefix(one, other):
    return next(
        (at for at, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1]),
        min(len(one), len(other)),
    )
