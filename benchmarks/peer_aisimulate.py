"""Runs a Mooncake trace on kvconform and on NVIDIA's AISimulate, and compares their times and hits."""

import argparse
import json
import os
import tempfile
from pathlib import Path

from load import VLLM, write_case
from measure import KVCONFORM, run_once
from tabulate import tabulate

from kvconform.records.storage import load_record

MAX_LENGTH, BLOCK_SIZE, BLOCKS, TP = 40_960, 64, 8192, 8


def run_kvconform() -> tuple[float, float, int, float]:
    """Return the seconds, the peak MiB, the prompt tokens and the hit rate."""
    engine = {"block_size": BLOCK_SIZE, "num_blocks": BLOCKS, "max_model_len": MAX_LENGTH}
    source = {"file": "../trace.jsonl"}
    write_case(Path("cases"), "trace", model="qwen30", tp=TP, source=source, engine=engine, load={})
    cost = run_once([*KVCONFORM, "simulate", f"--vllm={VLLM}", "--run-record=record.json"], has_forks=True)
    (run,) = [
        run for case in load_record(Path("record.json")).cases.values() if case.load for run in case.load.runs
    ]
    return cost.seconds, cost.peak_mib, run.prompt_tokens, run.hit_tokens / run.prompt_tokens


def run_aisimulate(program: Path) -> tuple[float, float, int, float]:
    """Return the same for AISimulate, with the same cache and vLLM's scheduler limits on an H100."""
    worker = {
        "parallelism": {"tensor": TP, "moe_tensor": TP},
        "scheduler": {"max_batched_tokens": 8192, "max_sequences": 1024},
        "kv_cache": {"block_size": BLOCK_SIZE, "capacity": {"type": "fixed", "blocks": BLOCKS}},
    }
    engine = {"mode": "aggregated", "model": "Qwen/Qwen3-30B-A3B", "hardware": "h100_sxm", "backend": "vllm"}
    source = {"type": "trace", "paths": ["trace.jsonl"], "format": "mooncake", "block_size": 512}
    config = {
        "engine": engine | {"context_length": MAX_LENGTH, "workers": {"aggregated": worker}},
        "traffic": {"source": source, "load": {"type": "trace_timestamps"}},
    }
    Path("config.json").write_text(json.dumps(config))
    cost = run_once([str(program), "predict", "--stack=engine", "-c", "config.json", "--output-dir=out"])
    result = json.loads(Path("out/prediction.json").read_text())
    return cost.seconds, cost.peak_mib, result["total_input_tokens"], result["prefix_cache_reused_ratio"]


def fits(line: str) -> bool:
    row = json.loads(line)
    return bool(row["input_length"] + row["output_length"] <= MAX_LENGTH)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument(
        "aisimulate", type=Path, help="The program `aisimulate`, in an environment of its own."
    )
    args = parser.parse_args()
    lines, program = list(filter(fits, args.trace.read_text().splitlines())), args.aisimulate.absolute()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("trace.jsonl").write_text("\n".join(lines))
        rows = [("kvconform", *run_kvconform()), ("AISimulate", *run_aisimulate(program))]
    columns = [f"{len(lines):,} requests", "Seconds", "Peak MiB", "Prompt tokens", "Hit rate"]
    print(tabulate(rows, columns, "github", floatfmt=("", ".1f", ".0f", "", ".3%")))
