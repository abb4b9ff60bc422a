"""The rotation by which CI reaches every real-engine test."""

import subprocess
import sys
from pathlib import Path

import pytest

from rotation import rotated


def test_commits_start_at_every_test_and_none_drops_one():
    orders = [rotated(list("abcde"), f"{commit:x}") for commit in range(60)]
    assert {order[0] for order in orders} == set("abcde")
    assert all("".join(order) in "abcdeabcde" and len(order) == 5 for order in orders)


@pytest.mark.parametrize(
    ("body", "start_for", "stop_after", "status", "told"),
    [
        ("assert False", 999, 999, 1, "2 failed"),
        ("assert False", 0, 999, 0, "[2] "),
        ("__import__('time').sleep(999)", 999, 1, 0, "did not end within CI's time limit"),
    ],
)
def test_a_failure_fails_and_a_test_without_time_says_so(tmp_path, body, start_for, stop_after, status, told):
    (tmp_path / "test_two.py").write_text(f"def test_a(): {body}\ndef test_b(): {body}\n")
    limits = ["--rotate-by=0", f"--start-for={start_for}", f"--stop-after={stop_after}"]
    command = [sys.executable, "-m", "pytest", "-rs", f"-opythonpath={Path(__file__).parent}", "-protation"]
    done = subprocess.run([*command, *limits], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, told in done.stdout) == (status, True), done.stdout + done.stderr
