"""After `init`, plain pytest runs kvconform's checks in the user's own repository."""

import subprocess
import sys

import pytest

from kvconform.cases.snapshot_diff import snapshot_difference

USER_FILES = {
    "pytest.ini": "[pytest]\ntestpaths = tests\npython_files = check_*.py\naddopts = --strict-markers\n",
    "conftest.py": "def pytest_addoption(parser):\n    parser.addoption('--hardware', default='a toaster')\n",
    "tests/check_toaster.py": (
        "def test_toaster(request):\n    assert 'toa' in request.config.option.hardware\n"
    ),
}


@pytest.fixture
def run_pytest(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tests").mkdir()
    for name, text in USER_FILES.items():
        (tmp_path / name).write_text(text)
    assert cli("init").status == 0
    assert {name: (tmp_path / name).read_text() for name in USER_FILES} == USER_FILES

    def run(*arguments):
        done = subprocess.run(
            [sys.executable, "-m", "pytest", "-v", *arguments], capture_output=True, text=True
        )
        return (
            done.returncode,
            "test_toaster" in done.stdout,
            "test_snapshot[qwen30-trace-chat]" in done.stdout,
        )

    return run


@pytest.mark.parametrize(
    ("arguments", "runs_user_tests", "runs_checks"),
    [
        (["-k", "qwen30"], False, True),
        (["-k", "toaster or (chat and snapshot)", "-n", "2"], True, True),
        (["cases", "-k", "snapshot", "--no-skips"], False, True),
        ([".", "-k", "toaster or snapshot"], True, True),
        (["cases/kvconform-checks.txt::test_snapshot.py::test_snapshot"], False, True),
        (["tests"], True, False),
    ],
)
def test_the_checks_run_beside_the_users_tests(run_pytest, arguments, runs_user_tests, runs_checks):
    assert run_pytest(*arguments) == (0, runs_user_tests, runs_checks)


def test_another_folder_is_named_and_deleting_one_file_turns_it_off(run_pytest, tmp_path):
    (tmp_path / "cases").rename(tmp_path / "kv")
    assert run_pytest("--cases", "kv", "-k", "snapshot") == (0, False, True)
    (tmp_path / "kv").rename(tmp_path / "cases")
    (tmp_path / "cases/kvconform-checks.txt").unlink()
    assert run_pytest() == (0, True, False)


def snapshot(count, hit):
    rows = [f"#{index} at=0 in=100 out=5 session=0 hit={hit} prompt=ab" for index in range(count)]
    return "\n".join(["kvconform-snapshot-v1", f"requests {count}, dropped 0", *rows])


def test_a_snapshots_diff_leads_with_a_summary_pairs_its_rows_and_says_what_it_cut():
    lines = snapshot_difference(snapshot(60, 16), snapshot(62, 32), is_hashed=False).splitlines()
    assert lines[:4] == [
        "Requests: 60 -> 62 (60 changed, 2 added, 0 removed)",
        "Prompt tokens: 6,000 -> 6,200",
        "Output tokens: 300 -> 310",
        "Ideal hit tokens: 960 -> 1,984",
    ]
    assert [line[:3] for line in lines[5:11]] == ["-re", "+re", "-#0", "+#0", "-#1", "+#1"]
    assert lines[-1].startswith("42 more rows differ and are not shown.")
