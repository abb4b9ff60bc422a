"""Times the boundary sweep of several deployments against a cold start of `vllm serve`."""

import tempfile
import time
from contextlib import closing
from pathlib import Path

from gate import NEW, ROUNDS, cold_start
from load import write_case
from tabulate import tabulate

from kvconform.boundaries import rules
from kvconform.boundaries.shared import SharedSweeps
from kvconform.boundaries.trials import CachePath
from kvconform.cases.loading import load_cases
from kvconform.measuring import invariants
from kvconform.measuring.servers import ServerManager
from kvconform.measuring.suite import Suite
from kvconform.options import Options
from kvconform.processes.process import reserved_port
from kvconform.support.documents import Document

MTP: Document = {"engine": {"args": ["--speculative-config", {"method": "mtp", "num_speculative_tokens": 2}]}}
TIER: Document = {"offload": {"gib": 256}}
# Each deployment has its model's full length, and the default cache of a million tokens.
DEPLOYMENTS: dict[tuple[str, str | None], dict[str, Document]] = {
    (NEW, None): {
        "Qwen3-30B": {"model": "qwen30"},
        "gpt-oss with the CPU tier": {"model": "gptoss"} | TIER,
        "Qwen3-Next with MTP and the CPU tier": {"model": "qwen3next"} | MTP | TIER,
        "DeepSeek-V3 with MTP, disaggregated": {"model": "deepseek3", "load": {"prefill_replicas": 1}} | MTP,
    },
    ("0.32.0", "0.5.7.post1"): {
        "Qwen3-30B with LMCache's server, on vLLM 0.32.0": {"model": "qwen30", "lmcache": {"gib": 256}},
    },
}
RULES = [
    *map(rules.hits_through, CachePath),
    rules.in_each_trial(*invariants.LENGTHS, invariants.usage_is_true),
    rules.in_each_trial(invariants.no_hit_exceeds_what_was_computed, invariants.kv_is_true),
    rules.in_the_totals(*invariants.COUNTERS),
]


def time_sweeps(
    vllm: str, lmcache: str | None, deployments: dict[str, Document], scratch: Path
) -> list[tuple[str, int, float]]:
    """Return each deployment's name, requests and best time. The first round also imports vLLM."""
    suite, rows = Suite(Options(vllm=vllm, lmcache=lmcache), scratch), []
    with closing(ServerManager(suite, scratch)) as servers:
        for name, keys in deployments.items():
            write_case(scratch / name, "chat", source={"generator": "chat"}, **keys)
            (case,), times = load_cases([scratch / name]), []
            for _ in range(ROUNDS):
                start = time.perf_counter()
                sweep = SharedSweeps(suite, servers).simulated(case)
                assert not [finding for rule in RULES for finding in rule(sweep)]
                times.append(time.perf_counter() - start)
            rows.append((name, sum(len(run.requests) for run in sweep.runs), min(times)))
    return rows


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, reserved_port() as port:
        cold = min(cold_start(Path(folder, str(number)), port) for number in range(ROUNDS))
        rows = [row for pair, keys in DEPLOYMENTS.items() for row in time_sweeps(*pair, keys, Path(folder))]
    table = [(*row, row[-1] / cold) for row in [("A cold start", None, cold), *rows]]
    print(tabulate(table, ["Deployment", "Requests", "Seconds", "x a cold start"], "github", floatfmt=".2f"))
