"""Times the README's gate, and a gate that finds a fix, against a cold start of `vllm serve`."""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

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
DEPLOYMENT = Path(__file__).absolute().parents[1] / "harness/tests/data/tricky/deployments/kubernetes.yaml"


def cold_start(scratch: Path, port: int) -> float:
    """Time `vllm serve` with the weightless platform, but without kvconform's start-up shortcuts."""
    profile, tokenizer = load_profile("qwen30"), load_tokenizer("qwen30")
    deployment = Deployment(profile)
    (model := scratch / "model").mkdir(parents=True)
    setup.write_model(model, profile, tokenizer)
    runtime = Runtime(install(NEW), NEW, None, scratch, 600)
    environment = runtime.environment(1, setup.write_plugin(scratch / "plugin"))
    environment |= setup.engine_variables(deployment, tokenizer, scratch)
    command = [str(runtime.python.with_name("vllm")), "serve", str(model), "--enforce-eager"]
    start, client = time.perf_counter(), HttpClient(f"http://{LOOPBACK}:{port}", 600)
    server = SupervisedProcess(
        "vLLM", command + setup.controlled_arguments(deployment, port), environment, scratch / "log"
    )
    server.wait_ready(lambda: client.is_up("/health"), 600)
    seconds = time.perf_counter() - start
    server.stop()
    return seconds


def seconds(arguments: list[str], shows: str, folder: Path) -> float:
    start = time.perf_counter()
    done = subprocess.run([*KVCONFORM, *arguments], capture_output=True, text=True, cwd=folder)
    assert shows in done.stdout, done
    return time.perf_counter() - start


def readme_gate(folder: Path, trace: Path) -> tuple[float, float]:
    """Return the seconds from the start of `init` to the result on the user's load, and to the verdict."""
    start = time.perf_counter()
    seconds(["init", f"--config={DEPLOYMENT}", "-i", str(trace)], "at their original arrival times", folder)
    command = [*KVCONFORM, "gate", "0.35.0", NEW]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, cwd=folder
    ) as gate:
        assert gate.stdout
        lines = [(line, time.perf_counter() - start) for line in gate.stdout]
    assert gate.returncode == 0, lines
    return next(at for line, at in lines if line.startswith("kvconform: your load")), lines[-1][1]


def one_round(scratch: Path, trace: Path) -> dict[str, float]:
    with reserved_port() as port:
        cold = cold_start(scratch, port)
    (folder := scratch / "readme").mkdir()
    first_result, verdict = readme_gate(folder, trace)
    one_case = [str(BUILT_IN_CASES / "qwen30/chat.yaml"), "-k", "tp1"]
    times = {
        "A cold start": cold,
        "init and gate, to the result on the user's load": first_result,
        "init and gate, to the verdict": verdict,
        "gate, on one case, with its fix": seconds(
            ["gate", OLD, NEW, *one_case], "have their old hits", scratch
        ),
    }
    print(times, flush=True)
    return times


def main(trace: Path, scratch: Path) -> None:
    """Print each process's best time of the rounds, and its ratio to the best cold start."""
    rounds = [one_round(scratch / str(number), trace) for number in range(ROUNDS)]
    best = {name: min(times[name] for times in rounds) for name in rounds[0]}
    rows = [(name, seconds, seconds / best["A cold start"]) for name, seconds in best.items()]
    print(tabulate(rows, ["Process", "Seconds", "x a cold start"], "github", floatfmt=".1f"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args().trace.absolute(), Path(folder))
