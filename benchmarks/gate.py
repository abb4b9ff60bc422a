"""A gate on one small case, remedy included, beside one cold start of `vllm serve`."""

import subprocess
import tempfile
import time
from pathlib import Path

from measure import KVCONFORM
from tabulate import tabulate

from kvconform.deployments.deployment import Deployment
from kvconform.models.profiles import load_profile
from kvconform.models.tokenizer import load_tokenizer
from kvconform.servers.environments import install
from kvconform.servers.http import Client
from kvconform.servers.process import LOOPBACK, SupervisedProcess, reserved_port
from kvconform.servers.runtime import Runtime
from kvconform.support.places import BUILT_IN_CASES
from kvconform.targets.vllm import setup

OLD, NEW = "0.22.1", "0.35.0"


def cold_start(scratch: Path, port: int) -> float:
    """The release's own command, with the weightless platform and none of our shortcuts."""
    profile, tokenizer = load_profile("qwen30"), load_tokenizer("qwen30")
    deployment = Deployment(profile)
    (model := scratch / "model").mkdir(parents=True)
    setup.write_model(model, profile, tokenizer)
    runtime = Runtime(install(NEW), NEW, None, scratch, 600)
    environment = runtime.environment(1, setup.write_plugin(scratch / "plugin"))
    environment |= setup.engine_variables(deployment, tokenizer, scratch / "report.json")
    command = [str(runtime.python.with_name("vllm")), "serve", str(model), "--enforce-eager"]
    start, client = time.perf_counter(), Client(f"http://{LOOPBACK}:{port}", 600)
    server = SupervisedProcess(
        "vLLM", command + setup.owned_arguments(deployment, port), environment, scratch / "log"
    )
    server.wait_ready(lambda: client.is_up("/health"), 600)
    seconds = time.perf_counter() - start
    server.stop()
    return seconds


def gate(scratch: Path) -> float:
    case = ["--cases", str(BUILT_IN_CASES / "qwen30/chat.yaml"), "-k", "tp1"]
    start = time.perf_counter()
    done = subprocess.run(
        [*KVCONFORM, "gate", OLD, NEW, *case, "--out", scratch], capture_output=True, text=True
    )
    assert "has all the old hits" in done.stdout, done
    return time.perf_counter() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, reserved_port() as port:
        # The first round fills the caches of bytecode and of facts about the model.
        cold, gated = [(cold_start(Path(folder, name), port), gate(Path(folder, name))) for name in "ab"][-1]
    print(
        tabulate(
            [(cold, gated, gated / cold)], ["Cold start, s", "Gate, s", "Ratio"], "github", floatfmt=".1f"
        )
    )
