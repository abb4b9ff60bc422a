"""The user's own load runs first, and its result is printed before the other checks run."""

import json
import subprocess
import sys
from itertools import groupby
from pathlib import Path

import pytest

import toy_checks
from kvconform.gating import runs
from kvconform.installation import environments
from kvconform.measuring.servers import ServerManager
from kvconform.records.storage import load_record
from kvconform.support import progress
from loads import write_load

TOY_COMMAND = [sys.executable, toy_checks.__file__]
USERS, OTHER = "qwen30-trace-users", "qwen30-trace-another"


@pytest.fixture(autouse=True)
def cases(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("start.sh").write_text("vllm serve qwen30 --num-gpu-blocks-override 9000")
    write_load(tmp_path, {"users": 8}, "users", engine={"config": "../start.sh"})
    write_load(tmp_path, {"users": 2}, "another", engine={"num_blocks": 9000})


@pytest.fixture
def gate(cli, monkeypatch):
    monkeypatch.setattr(runs, "TEST_COMMAND", TOY_COMMAND)
    monkeypatch.setattr(environments, "install", lambda *_: None)
    monkeypatch.setattr(ServerManager, "start_simulator", toy_checks.start_toy_simulator)

    def run(*arguments, old="0.35.0", **new_settings):
        monkeypatch.setenv("TOY_SETTINGS", json.dumps(new_settings))
        return cli("gate", old, "0.36.0", "-m", "clocked", "--remedy-budget=0", *arguments)

    return run


def started_cases():
    return [name for name, _ in groupby(Path("started.txt").read_text().split())]


def test_a_costly_load_gets_its_seeds_and_is_printed_before_another_case_starts(gate):
    result = gate("--new-arg=--num-gpu-blocks-override=60")
    first = result.err[result.err.index("kvconform: your load blocks the upgrade: vLLM 0.36.0 prefills ") :]
    (row,) = [line.split() for line in first.splitlines() if "Prefill tokens per request" in line]
    assert (result.status, started_cases()) == (1, [USERS, OTHER])
    assert row in [line.split() for line in result.out.splitlines()]
    assert len(load_record(Path("kvconform-results/new.json")).cases[USERS].load.runs) >= 3


def test_a_fault_in_a_further_seed_of_the_first_load_reaches_the_verdict(gate):
    result = gate("-k", "users or prompts", most_running=5, faults=["leaks"], faulty_from_seed=2)
    assert (result.status, "your load blocks the upgrade" in result.err) == (1, True), result.err
    assert f"test_an_idle_engine_holds_no_block[{USERS}]" in result.out


def test_a_first_result_that_passes_does_not_decide_the_verdict(gate):
    gate("--run-record=baseline.json")
    write_load(Path(), {"users": 2}, "another", engine={"num_blocks": 45})
    result = gate(old="baseline.json")
    assert "kvconform: your load does not block the upgrade: " in result.err
    assert (result.status, OTHER in result.out.splitlines()[0]) == (1, True), result.out


def test_a_plain_run_prints_the_users_load_before_its_summary():
    command = [*TOY_COMMAND, "--vllm=0.36.0", "-m", "clocked"]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    first = output[output.index("The result of your load") : output.index("PASSED on vLLM")]
    assert (USERS in first, OTHER in first, started_cases()) == (True, False, [USERS, OTHER])


def test_progress_gives_the_time_left_at_the_rate_so_far(tmp_path, monkeypatch):
    now = 0
    monkeypatch.setattr(progress.time, "monotonic", lambda: now)
    monkeypatch.setenv(progress.FOLDER_VARIABLE, str(tmp_path))
    shown = []
    with progress.report_request_progress("at", 1000) as report:
        for now, reached in ((30, 0), (40, 100), (50, 150), (130, 900)):  # noqa: B007
            report(reached)
            shown.append(progress.read_progress_status(tmp_path).activity.partition(", ")[2])
    assert shown == [
        "at request 0 of 1,000",
        "at request 100 of 1,000",
        "at request 150 of 1,000, about 3 min left",
        "at request 900 of 1,000, about 10 s left",
    ]
