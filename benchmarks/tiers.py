"""Measures what a CPU tier of up to 1 TiB adds to a simulated load, in CPU time and memory."""

import os
import tempfile
from contextlib import closing
from pathlib import Path

import psutil
from load import AGENTS, ROUNDS, USERS, VLLM, measure_runs, write_case
from measure import KVCONFORM, run_once
from tabulate import tabulate

from kvconform.measuring.servers import ServerManager
from kvconform.measuring.suite import Suite
from kvconform.options import Options

CACHE = {"block_size": 64, "num_blocks": 3000, "max_model_len": 16384}
TIERS = [("none", 0), *((key, gib) for key in ("offload", "simple_offload") for gib in (64, 1024))]


def whole_case(path: Path) -> float:
    """Return the CPU-seconds of the whole machine, since an engine outlives the process that starts it."""
    before = psutil.cpu_times()
    run_once([*KVCONFORM, "simulate", f"--vllm={VLLM}", str(path)], has_forks=True)
    after = psutil.cpu_times()
    return after.user + after.system - before.user - before.system


def costs(scratch: Path) -> None:
    for key, gib in TIERS:
        keys = {"source": AGENTS | {"sessions": 96}, "engine": CACHE, "load": USERS}
        write_case(
            scratch / "cases", f"{key}{gib}", model="qwen30", **keys, **{key: {"gib": gib}} if gib else {}
        )
    suite, found = Suite(Options(vllm=VLLM), scratch), []
    os.environ["PYTHONPATH"] = str(Path(__file__).with_name("sampler"))
    with closing(ServerManager(suite, scratch)) as servers:
        for key, gib in TIERS:
            runs = measure_runs(suite, servers, scratch, f"qwen30-trace-{key}{gib}", [True] * ROUNDS)
            found.append(min(runs, key=lambda one: one.seconds))
    del os.environ["PYTHONPATH"]
    rounds = [[whole_case(scratch / f"cases/{key}{gib}.yaml") for key, gib in TIERS] for _ in range(ROUNDS)]
    whole = list(map(min, *rounds))  # noise only ever adds time
    base = found[0]
    rows = [
        (
            *tier,
            total / whole[0],
            one.seconds / base.seconds,
            100 * one.kvconform_share,
            one.peak_mib - base.peak_mib,
        )
        for tier, total, one in zip(TIERS, whole, found, strict=True)
    ]
    print(
        tabulate(
            rows,
            ["Tier", "GiB", "The case, x", "Its load alone, x", "% in kvconform's code", "More memory, MiB"],
            "github",
            floatfmt=".2f",
        )
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        costs(Path(folder))
