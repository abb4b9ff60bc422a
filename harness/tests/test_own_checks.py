"""A user's repository, built from the manual's files alone and run with plain pytest."""

import re
import subprocess
import sys

import pytest

from conftest import SuiteRun
from fake_engine import FakeEngine, serving
from samples import CHECKOUT

MANUAL = (CHECKOUT / "docs/guides/own-checks.md").read_text()
USER_CHECKS = {"test_prompts_fit_our_gateway", "test_later_turns_hit"}
USER_TEST = """
def test_unrelated(trace, case, engine):
    assert (trace, case, engine) == ("user", "user", "user")
"""
USER_FIXTURES = """
import pytest

@pytest.fixture
def trace(): return "user"
@pytest.fixture
def case(): return "user"
@pytest.fixture
def engine(): return "user"
"""


@pytest.fixture
def repository(tmp_path):
    root = tmp_path / "repository"
    for name, text in re.findall(r"```\w+\n# ([\w/.]+)\n(.*?)```", MANUAL, re.DOTALL):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + USER_FIXTURES * (name == "conftest.py"))
    (root / "tests/test_unrelated.py").write_text(USER_TEST)

    def run(*arguments):
        outputs = ["--run-record", tmp_path / "record.json", "--report-markdown", tmp_path / "run.md"]
        command = [sys.executable, "-m", "pytest", *map(str, [*outputs, *arguments])]
        done = subprocess.run(command, cwd=root, capture_output=True, text=True)
        return SuiteRun(done.returncode, done.stdout + done.stderr, tmp_path / "record.json")

    run.root = root
    return run


@pytest.mark.parametrize("workers", [0, 2])
def test_a_users_checks_run_beside_its_tests_and_reach_the_record(repository, qwen, tmp_path, workers):
    offline = repository("-n", workers)
    assert (offline.status, offline.checks("passed")) == (0, {"test_prompts_fit_our_gateway"}), offline.output
    assert ("2 passed" in offline.output, "Left out 1 live check" in offline.output) == (True, True)
    with serving(FakeEngine(qwen, tmp_path / "fake.log")) as url:
        live = repository("-n", workers, "--vllm-url", url)
        assert (live.verdicts, live.checks("passed")) == ((0, "PASSED", "PASSED"), USER_CHECKS), live.output
        assert "later\\_turns\\_hit" in (tmp_path / "run.md").read_text()
        both = repository(
            "-n", workers, "--vllm-url", url, "--pyargs", "kvconform.checks", "tests", "--snapshot-update"
        )
    assert (both.status, both.checks("passed") > {*USER_CHECKS, "test_hits_equal_the_estimate"}) == (0, True)


def test_a_users_failing_check_is_recorded_with_its_message_and_without_the_values(repository):
    (repository.root / "tests/test_more.py").write_text(
        "def test_explained(kv_case): assert kv_case.id == '', 'a custom reason'\n"
        "def test_bare(kv_prompts): assert kv_prompts[0] == ''\n"
    )
    result = repository()
    messages = {one["check"]: one["message"] for one in result.record["checks"] if one["outcome"] == "failed"}
    assert result.verdicts == (1, "FAILED", "FAILED")
    assert messages == {
        "test_explained": "a custom reason",
        "test_bare": "an assertion failed; see the terminal for its details",
    }


def test_an_outside_path_as_a_value_does_not_lose_the_users_settings(repository, tmp_path):
    (repository.root / "pytest.ini").write_text("[pytest]\naddopts = -k gateway\n")
    result = repository("--trace-dir", tmp_path)
    assert (result.status, "1 passed" in result.output, f"rootdir: {repository.root}\n" in result.output) == (
        0,
        True,
        True,
    )
