"""`simulate` and `gate` under load, on real releases. Installs engines."""

import json
import re
from pathlib import Path

import pytest

from kvconform.support.directories import BUILT_IN_CASES
from kvconform.support.yaml_files import read_yaml

CROWDED = BUILT_IN_CASES / "qwen30/crowded.yaml"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("faults")))


def test_a_sweep_gives_the_same_json_again_over_several_workers(cli):
    command = ("simulate", "--vllm=0.36.0", CROWDED, "--json", "--vary=--num-gpu-blocks-override=1200,9000")
    first, second = cli(*command), cli(*command, "-n", 2)
    small, large = json.loads(first.out)
    assert (first.status, second.status, first.out) == (0, 0, second.out), second.err
    assert (small["hit_tokens"] < large["hit_tokens"], small["preemptions"] > large["preemptions"]) == (
        True,
        True,
    )


def test_a_crash_blocks_with_its_seed_and_the_smallest_load_shows_it_alone(cli):
    fault = "--scheduler-cls=under_load.CrashesUnderConcurrency"
    result = cli("gate", "0.36.0", "0.36.0", CROWDED, "-m", "clocked", f"--new-arg={fault}")
    assert (result.status, "seed 0: vLLM 0.36.0 died" in result.out.partition("\n")[0]) == (1, True), (
        result.out
    )
    (smallest,) = Path("kvconform-results").rglob("*.min.yaml")
    assert len(read_yaml(smallest)["source"]["requests"]) == 3
    again = cli("simulate", "--vllm=0.36.0", smallest, f"--vllm-arg={fault}", "--shrink-budget=0")
    assert (again.status, "died" in again.out) == (1, True), again.out


def test_a_step_that_never_returns_is_a_stall(cli):
    fault = "--vllm-arg=--scheduler-cls=under_load.HangsUnderConcurrency"
    result = cli("simulate", "--vllm=0.36.0", CROWDED, fault, "--engine-timeout=60")
    assert (result.status, "one step took over 60 s" in result.out) == (1, True), result.out


def test_half_the_cache_blocks(cli):
    result = cli(
        "gate", "0.36.0", "0.36.0", CROWDED, "-m", "clocked", "--new-arg=--num-gpu-blocks-override=600"
    )
    names_the_cost = bool(re.search(r"prefills \d+(\.\d)?% more tokens", result.out))
    assert (result.status, names_the_cost) == (1, True), result.out
    assert "Cause: --num-gpu-blocks-override changed from 1200 to 600." in result.out
