"""Times a simulation of 8 replicas behind each router, and measures the memory of 32 replicas."""

import argparse
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np
import psutil
from load import VLLM, write_case
from msgspec import structs
from tabulate import tabulate

from kvconform.cases.case import Case
from kvconform.cases.variations import with_settings
from kvconform.measuring.servers import ServerManager
from kvconform.measuring.simulated import SimulatedEvidence
from kvconform.measuring.suite import Suite
from kvconform.options import Options
from kvconform.traces.trace import Trace
from kvconform.weightless.protocol import FOLLOWS_KV_EVENTS, RequestResult, Routing

ROUTERS: list[Routing] = [
    name for name in get_args(Routing) if name not in ("least_loaded", "session", "prefix")
]


def timed_run(
    evidence: SimulatedEvidence, trace: Trace, routing: Routing
) -> tuple[float, list[RequestResult]]:
    """Return the seconds that one seed takes with the shadow KV, and its requests in the trace's order."""
    request = structs.replace(evidence.run_request(0, (), follows_kv=True), routing=routing)
    start = time.perf_counter()
    requests = evidence.target.run(trace, request, lambda _: None).result.requests
    return time.perf_counter() - start, sorted(requests, key=lambda one: one.index)


def compare_routers(plain: SimulatedEvidence, with_events: SimulatedEvidence, rounds: int) -> None:
    """Time each router, and also its choices without it, since they decide how many steps the engines run.

    The choices of a router that follows KV events are replayed both with and without those events.
    """
    times: defaultdict[tuple[Routing, str], list[float]] = defaultdict(list)
    hit_rates = {}
    for name in ROUTERS * rounds:
        engines = with_events if name in FOLLOWS_KV_EVENTS else plain
        seconds, requests = timed_run(engines, plain.trace, name)
        times[name, "routed"].append(seconds)
        hit_rates[name] = sum(one.hit for one in requests) / sum(one.prompt_tokens for one in requests)
        pinned = replace(plain.trace, sessions=np.array([one.engine for one in requests]))
        replays = {"replayed": engines} | ({} if engines is plain else {"without events": plain})
        for kind, evidence in replays.items():
            seconds, again = timed_run(evidence, pinned, "session")
            assert [one.hit for one in again] == [one.hit for one in requests]
            times[name, kind].append(seconds)
    best = {key: min(seconds) for key, seconds in times.items()}
    rows = []
    for name, rate in hit_rates.items():
        bases = (name, "replayed"), (name, "without events"), ("round_robin", "routed")
        ratios = [best[name, "routed"] / best[base] if base in best else None for base in bases]
        rows.append((name, f"{rate:.1%}", best[name, "routed"], *ratios))
    headers = [
        "Router",
        "Hit rate",
        "Seconds",
        "Ratio to its choices",
        "To those without events",
        "To round robin",
    ]
    print(tabulate(rows, headers, "github", floatfmt=".2f"), flush=True)


def watch_memory(samples: list[int], is_done: threading.Event) -> None:
    """Sample the memory of this process and its children, with shared pages divided among them."""
    while not is_done.wait(1):
        with suppress(psutil.Error):
            processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
            samples.append(sum(process.memory_full_info().pss for process in processes))


def main(trace: Path, requests: int, rounds: int, scratch: Path) -> None:
    for replicas in (8, 32):
        write_case(
            scratch / "cases",
            f"{replicas:02}",
            model="qwen30",
            tp=2,
            source={"file": str(trace.resolve())},
            window={"requests": requests * replicas // 8},
            over_length="drop",
            engine={"args": [f"--kv-cache-memory-bytes={20 if replicas == 8 else 44}G"]},
            load={"replicas": replicas, "speedup": replicas / 4},
        )
    suite, samples, is_done = Suite(Options(vllm=VLLM), scratch), list[int](), threading.Event()
    eight, many = suite.cases
    with closing(ServerManager(suite, scratch)) as servers:

        @contextmanager
        def started(case: Case, routing: Routing) -> Iterator[SimulatedEvidence]:
            case = with_settings(case, {"routing": routing})
            with servers.start_simulator(case) as target:
                yield SimulatedEvidence(suite.prepared(case, scratch), target)

        with started(eight, "round_robin") as plain, started(eight, "dynamo") as with_events:
            compare_routers(plain, with_events, rounds)
        threading.Thread(target=watch_memory, args=(samples, is_done), daemon=True).start()
        with started(many, "dynamo") as evidence:
            seconds, _ = timed_run(evidence, evidence.trace, "dynamo")
        is_done.set()
    print(f"32 replicas behind dynamo: {seconds:.0f} s, and at most {max(samples) / 2**30:.1f} GiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="the Mooncake trace")
    parser.add_argument("--requests", type=int, default=1200, help="for 8 replicas")
    parser.add_argument("--rounds", type=int, default=4)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        main(args.trace, args.requests, args.rounds, Path(folder))
