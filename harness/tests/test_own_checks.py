"""A team's own repository, built from the manual's files alone and run with plain pytest."""

import re
import subprocess
import sys

import pytest

from conftest import SuiteRun
from fake_engine import FakeEngine, serving
from samples import CHECKOUT

MANUAL = (CHECKOUT / "docs/guides/own-checks.md").read_text()
OWN_CHECKS = {"test_prompts_fit_our_gateway", "test_later_turns_hit"}
OWN_TEST = """
def test_our_own(trace, case, engine):
    assert (trace, case, engine) == ("ours", "ours", "ours")
"""
OWN_FIXTURES = """
import pytest

@pytest.fixture
def trace(): return "ours"
@pytest.fixture
def case(): return "ours"
@pytest.fixture
def engine(): return "ours"
"""


@pytest.fixture
def team(tmp_path):
    root = tmp_path / "team"
    for name, text in re.findall(r"```\w+\n# ([\w/.]+)\n(.*?)```", MANUAL, re.DOTALL):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + OWN_FIXTURES * (name == "conftest.py"))
    (root / "tests/test_ours.py").write_text(OWN_TEST)

    def run(*arguments):
        outputs = ["--run-record", tmp_path / "record.json", "--report-markdown", tmp_path / "run.md"]
        command = [sys.executable, "-m", "pytest", *map(str, [*outputs, *arguments])]
        done = subprocess.run(command, cwd=root, capture_output=True, text=True)
        return SuiteRun(done.returncode, done.stdout + done.stderr, tmp_path / "record.json")

    run.root = root
    return run


@pytest.mark.parametrize("workers", [0, 2])
def test_a_teams_checks_run_beside_its_tests_and_reach_the_record(team, qwen, tmp_path, workers):
    offline = team("-n", workers)
    assert (offline.status, offline.checks("passed")) == (0, {"test_prompts_fit_our_gateway"}), offline.output
    assert ("2 passed" in offline.output, "Left out 1 live checks" in offline.output) == (True, True)
    with serving(FakeEngine(qwen, tmp_path / "fake.log")) as url:
        live = team("-n", workers, "--vllm-url", url)
        assert (live.verdicts, live.checks("passed")) == ((0, "PASSED", "PASSED"), OWN_CHECKS), live.output
        assert "later\\_turns\\_hit" in (tmp_path / "run.md").read_text()
        both = team(
            "-n", workers, "--vllm-url", url, "--pyargs", "kvconform.checks", "tests", "--snapshot-update"
        )
    assert (both.status, both.checks("passed") > {*OWN_CHECKS, "test_hits_equal_the_estimate"}) == (0, True)


def test_a_teams_failing_check_is_recorded_with_its_message_and_without_the_values(team):
    (team.root / "tests/test_more.py").write_text(
        "def test_told(kv_case): assert kv_case.id == '', 'our reason'\n"
        "def test_bare(kv_prompts): assert kv_prompts[0] == ''\n"
    )
    result = team()
    messages = {one["check"]: one["message"] for one in result.record["checks"] if one["outcome"] == "failed"}
    assert result.verdicts == (1, "FAILED", "FAILED")
    assert messages == {"test_told": "our reason", "test_bare": "an assertion failed; the terminal has it"}


def test_an_outside_path_as_a_value_does_not_lose_the_teams_settings(team, tmp_path):
    (team.root / "pytest.ini").write_text("[pytest]\naddopts = -k gateway\n")
    result = team("--trace-dir", tmp_path)
    assert (result.status, "1 passed" in result.output, f"rootdir: {team.root}\n" in result.output) == (
        0,
        True,
        True,
    )
