"""Times `explain`: the attribution of misses against the simulation alone, and the client's side at scale."""

import argparse
import itertools
import json
import random
import tempfile
import time
from contextlib import closing
from pathlib import Path

from chat_log import calls
from load import VLLM, write_case
from msgspec import structs
from tabulate import tabulate

from kvconform.measuring.attribution import attribute_misses
from kvconform.measuring.servers import ServerManager
from kvconform.measuring.simulated import SimulatedEvidence
from kvconform.measuring.suite import Suite
from kvconform.options import Options
from kvconform.tokenization.sources import TraceSource, encoder_for_tokenizer
from kvconform.tokenization.volatile.search import find_client_causes
from kvconform.traces.readers.options import ReadOptions

ROUNDS = 8  # Single rounds of these short runs can differ by half.
SIMULATED_REQUESTS, LOGGED_REQUESTS = 800, 500
DEPLOYMENTS = {
    "Qwen3-30B": ("qwen30", []),
    "Qwen3-Next": ("qwen3next", []),
    "gpt-oss": ("gptoss", []),
    "gpt-oss, with every window kept": ("gptoss", ["--prefix-cache-retention-interval=None"]),
}


def run_seconds(evidence: SimulatedEvidence, attributes: bool) -> float:
    start = time.perf_counter()
    request = structs.replace(evidence.run_request(0, (), follows_kv=True), watches_lookups=attributes)
    run = evidence.target.run(evidence.trace, request, lambda _: None)
    if attributes:
        misses = attribute_misses(evidence.observation_of(run))
        assert misses
        assert misses.total("evicted")
    return time.perf_counter() - start


def attribution(trace: Path, scratch: Path) -> None:
    for number, (model, arguments) in enumerate(DEPLOYMENTS.values()):
        keys = {"source": {"file": str(trace.resolve())}, "window": {"requests": SIMULATED_REQUESTS}}
        engine = {"max_model_len": 32_768, "args": ["--kv-cache-memory-bytes=8G", *arguments]}
        load = {"replicas": 2, "speedup": 0.5}
        write_case(
            scratch / "cases",
            str(number),
            model=model,
            tp=4,
            over_length="drop",
            engine=engine,
            load=load,
            **keys,
        )
    suite, rows = Suite(Options(vllm=VLLM), scratch), []
    with closing(ServerManager(suite, scratch)) as servers:
        for name, case in zip(DEPLOYMENTS, suite.cases, strict=True):
            with servers.start_simulator(case) as target:
                evidence = SimulatedEvidence(suite.prepared(case, scratch), target)
                times = [run_seconds(evidence, attributes) for attributes in [False, True] * ROUNDS]
            rows.append((name, min(times[::2]), min(times[1::2]), min(times[1::2]) / min(times[::2])))
    print(
        tabulate(
            rows, ["Deployment", "Simulation, s", "With attribution, s", "Ratio"], "github", floatfmt=".2f"
        ),
        flush=True,
    )


def client_seconds(conversations: Path, log: Path, requests: int) -> float:
    """Time the search of a log in which every turn has a timestamp, and a fifth have shuffled tools."""
    rng = random.Random(0)
    with log.open("w") as file:
        for number, (body, _) in enumerate(itertools.islice(calls(conversations, True), requests)):
            system, *rest = body["messages"]
            stamped = system | {
                "content": f"It is {time.asctime(time.gmtime(37 * number))}. {system['content']}"
            }
            tools = rng.sample(body["tools"], len(body["tools"])) if rng.random() < 0.2 else body["tools"]
            print(json.dumps(body | {"messages": [stamped, *rest], "tools": tools}), file=file)
    source = TraceSource([log], ReadOptions(), encoder_for_tokenizer("qwen30", None, ReadOptions(), False))
    source.trace(1)  # Loading the tokenizer is not counted.
    start = time.perf_counter()
    trace = source.trace()
    assert len(find_client_causes(source, trace, range(len(trace))).parts or ()) == 2
    return time.perf_counter() - start


def client_side(conversations: Path, log: Path) -> None:
    small, large = (client_seconds(conversations, log, times * LOGGED_REQUESTS) for times in (1, 10))
    rows = [(LOGGED_REQUESTS, small, 1), (10 * LOGGED_REQUESTS, large, large / small)]
    print(tabulate(rows, ["Requests", "Seconds", "Ratio"], "github", floatfmt=".1f"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="the Mooncake trace")
    parser.add_argument("conversations", type=Path, help="JSONL of messages and tools")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        attribution(args.trace, Path(folder))
        client_side(args.conversations, Path(folder, "log.jsonl"))
