"""Measures simulated load: kvconform's share of the CPU, the cost of the shadow KV, and scaling."""

import json
import os
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from tabulate import tabulate

from kvconform.measuring.recording import case_record
from kvconform.measuring.servers import ServerManager
from kvconform.measuring.simulated import SimulatedEvidence
from kvconform.measuring.suite import Suite
from kvconform.options import Options

VLLM = "0.36.0"
ROUNDS = 3
AGENTS = {"generator": "agent", "turns": 8, "prefix_tokens": 2048, "turn_tokens": 1200, "reply_tokens": 400}
USERS = {"users": 48, "think_s": 1, "replies": "reused"}
MODELS = {"qwen30": 3000, "gptoss": 6000, "qwen3next": 700}
"""Each model, with a number of blocks at which its cache thrashes."""


@dataclass(frozen=True)
class RunCost:
    seconds: float
    kvconform_share: float
    peak_mib: float


def write_case(folder: Path, stem: str, **keys: object) -> None:
    folder.mkdir(exist_ok=True)
    (folder / f"{stem}.yaml").write_text(json.dumps({"kind": "trace", **keys}))


def measure_runs(
    suite: Suite, servers: ServerManager, scratch: Path, name: str, kv: list[bool]
) -> list[RunCost]:
    """Measure one run for each item of `kv`, which says whether that run checks the shadow KV.

    The CPU-seconds are those of this process and the engine, from the end of start-up to the record.
    """
    case, found = next(case for case in suite.cases if case.id == name), []
    prepared = suite.prepared(case, scratch)
    with servers.start_simulator(case) as target:
        for follows_kv in kv:
            start, evidence = time.process_time(), SimulatedEvidence(prepared, target)
            evidence.observe(1, follows_kv)
            assert case_record(evidence).load
            here = time.process_time() - start
            # The first run comes after the trial of skipping decode steps, which is not counted.
            samples = max(target.process.log.parent.glob("run-*/samples.json"), key=os.path.getmtime)
            there = json.loads(samples.read_text())
            in_kvconform = here + there["seconds"] * there["kvconform"] / (there["kvconform"] + there["vllm"])
            found.append(
                RunCost(
                    here + there["seconds"],
                    in_kvconform / (here + there["seconds"]),
                    there["peak_kib"] / 1024,
                )
            )
    return found


def ratios(scratch: Path) -> None:
    for model, blocks in MODELS.items():
        keys = {
            "model": model,
            "engine": {"block_size": 64, "num_blocks": blocks, "max_model_len": 16384},
            "load": USERS,
        }
        write_case(scratch / "cases", f"{model}-once", name="once", source=AGENTS | {"sessions": 96}, **keys)
        if model == "qwen30":
            write_case(scratch / "cases", "tenfold", source=AGENTS | {"sessions": 960}, **keys)
    suite, rows = Suite(Options(vllm=VLLM), scratch), []
    os.environ["PYTHONPATH"] = str(Path(__file__).with_name("sampler"))
    with closing(ServerManager(suite, scratch)) as servers:
        for model in MODELS:
            runs = measure_runs(suite, servers, scratch, f"{model}-trace-once", [False, True] * ROUNDS)
            plain, shadowed = runs[::2], runs[1::2]
            seconds = median(one.seconds for one in plain)
            slowdown = median(
                after.seconds / before.seconds for before, after in zip(plain, shadowed, strict=True)
            )
            row = [model, seconds, 100 * median(one.kvconform_share for one in plain), slowdown]
            if model == "qwen30":
                names = ["qwen30-trace-once", "qwen30-trace-tenfold"] * ROUNDS
                times = [measure_runs(suite, servers, scratch, name, [False])[0].seconds for name in names]
                row.append(min(times[1::2]) / min(times[::2]))
            rows.append(row)
    del os.environ["PYTHONPATH"]
    columns = [
        "Model",
        "CPU-seconds",
        "% in kvconform's code",
        "With the shadow KV, x",
        "Ten times the requests, x",
    ]
    print(tabulate(rows, columns, "github", floatfmt=".2f"), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        ratios(Path(folder))
