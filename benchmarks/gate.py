"""Times a run of the checks, and a gate that finds a fix, against a cold start of `vllm serve`."""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

from measure import KVCONFORM
from tabulate import tabulate

from kvconform.clients.http import HttpClient
from kvconform.deployments.deployment import Deployment
from kvconform.engines.vllm import setup
from kvconform.installation.environments import install
from kvconform.models.profiles import load_profile
from kvconform.models.tokenizer import load_tokenizer
from kvconform.processes.process import LOOPBACK, SupervisedProcess, reserved_port
from kvconform.processes.runtime import Runtime
from kvconform.support.directories import BUILT_IN_CASES

OLD, NEW = "0.22.1", "0.36.0"
ROUNDS = 3


def cold_start(scratch: Path, port: int) -> float:
    """Time `vllm serve` with the weightless platform, but without kvconform's start-up shortcuts."""
    profile, tokenizer = load_profile("qwen30"), load_tokenizer("qwen30")
    deployment = Deployment(profile)
    (model := scratch / "model").mkdir(parents=True)
    setup.write_model(model, profile, tokenizer)
    runtime = Runtime(install(NEW), NEW, None, scratch, 600)
    environment = runtime.environment(1, setup.write_plugin(scratch / "plugin"))
    environment |= setup.engine_variables(deployment, tokenizer, scratch / "report.json")
    command = [str(runtime.python.with_name("vllm")), "serve", str(model), "--enforce-eager"]
    start, client = time.perf_counter(), HttpClient(f"http://{LOOPBACK}:{port}", 600)
    server = SupervisedProcess(
        "vLLM", command + setup.controlled_arguments(deployment, port), environment, scratch / "log"
    )
    server.wait_ready(lambda: client.is_up("/health"), 600)
    seconds = time.perf_counter() - start
    server.stop()
    return seconds


def seconds(arguments: list[str], shows: str) -> float:
    start = time.perf_counter()
    done = subprocess.run([*KVCONFORM, *arguments], capture_output=True, text=True)
    assert shows in done.stdout, done
    return time.perf_counter() - start


def one_round(scratch: Path, trace: Path) -> dict[str, float]:
    with reserved_port() as port:
        cold = cold_start(scratch, port)
    cases = ["test", str(BUILT_IN_CASES / "qwen30"), "--vllm", NEW, "--trace-dir", str(trace.parent)]
    one_case = [str(BUILT_IN_CASES / "qwen30/chat.yaml"), "-k", "tp1", "--out", str(scratch / "out")]
    return {
        "A cold start": cold,
        "test, on the qwen30 cases": seconds([*cases, "-p", "no:cacheprovider"], "PASSED"),
        "gate, on one case, with its fix": seconds(["gate", OLD, NEW, *one_case], "have their old hits"),
    }


def main(trace: Path, scratch: Path) -> None:
    """Print the times. A shared machine's speed drifts, so each ratio is within one round."""
    # The first round fills the caches of bytecode and of facts about the model.
    rounds = [one_round(scratch / str(number), trace) for number in range(1 + ROUNDS)][1:]
    rows = [
        (name, median(one[name] for one in rounds), median(one[name] / one["A cold start"] for one in rounds))
        for name in rounds[0]
    ]
    print(tabulate(rows, ["Process", "Seconds", "x a cold start"], "github", floatfmt=".1f"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args().trace.absolute(), Path(folder))
