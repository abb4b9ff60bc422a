"""The import contracts in pyproject.toml hold, and each one catches an import that violates it."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from samples import CHECKOUT

PACKAGE = CHECKOUT / "harness/kvconform"


@pytest.mark.parametrize(
    ("module", "imported", "broken"),
    [
        ("errors.py", "os", []),
        ("gating/gate.py", "pytest", ["Only plugin/ and checks/ know of pytest"]),
        ("cli/gates.py", "kvconform.plugin.command", ["Only plugin/ and checks/ know of pytest"]),
        ("reports/run.py", "kvconform.engines.target", ["Each folder", "Stored types"]),
        ("records/record.py", "kvconform.clients.http", ["Stored types"]),
        ("weightless/worker.py", "kvconform.errors", ["Each folder"]),
        ("measuring/passes.py", "kvconform.estimates.steps.pool", ["Only the exact estimate"]),
        ("estimates/lower_bounds.py", "kvconform.estimates.estimate", ["No other oracle"]),
        ("measuring/passes.py", "kvconform.weightless.hooks", ["Nothing imports"]),
    ],
)
def test_an_import_against_the_layers_is_caught(tmp_path, module, imported, broken):
    copy = shutil.copytree(PACKAGE, tmp_path / "kvconform", ignore=shutil.ignore_patterns("__pycache__"))
    with (copy / module).open("a") as file:
        print("import", imported, file=file)
    command = [
        Path(sys.executable).with_name("lint-imports"),
        "--no-cache",
        "--config",
        CHECKOUT / "pyproject.toml",
    ]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"COLUMNS": "200"}, capture_output=True, text=True
    )
    found = re.findall(r"^(.*) BROKEN\b", done.stdout, re.MULTILINE)
    assert (done.returncode, len(found)) == (bool(broken), len(broken)), done.stdout
    assert all(map(str.startswith, found, broken)), found


def test_one_module_asks_which_release_the_worker_is_in():
    asks = re.compile(r"hasattr\(|inspect\.signature|find_spec\(\"vllm|\bversion\(")
    assert [path.name for path in PACKAGE.glob("weightless/*.py") if asks.search(path.read_text())] == [
        "releases.py"
    ]


def test_the_record_is_not_made_from_pytests_fixtures():
    assert [path.name for path in PACKAGE.rglob("*.py") if "funcargs" in path.read_text()] == []
