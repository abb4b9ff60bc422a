"""The GitHub Action's script, and the example workflow."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from kvconform.support.yaml_files import read_yaml, yaml_text
from records import hits, run_record
from samples import CHAT, CHECKOUT, write_case

DOCS = CHECKOUT / "docs/guides"
ACTION = read_yaml(CHECKOUT / "action.yml")
LOGGING_COMMAND = """#!/bin/sh
printf "%s\\n" "$@" >> calls
for word; do case $word in --run-record=*) echo new > "${{word#*=}}";; esac; done
if [ "$1" = gate ]; then echo verdict > verdict.md; else echo ran > run.md; fi
exit {status}
"""
# The real command, except that a stored record replaces the run on the new release.
GATING_COMMAND = f"""#!{sys.executable}
import pathlib, sys
from kvconform.cli import main
from kvconform.gating.runs import SideRunner
from kvconform.records.storage import load_record
SideRunner.records = lambda _, old, new, **__: [old.record, load_record(pathlib.Path("measured.json"))]
sys.exit(main())
"""


def run_action(folder, status=0, kvconform=LOGGING_COMMAND, **inputs):
    """Run the Action's script. By default its kvconform only logs its arguments and exits with `status`."""
    step = ACTION["runs"]["steps"][-1]
    (command := folder / "kvconform/bin/kvconform").parent.mkdir(parents=True)
    command.write_text(kvconform.format(status=status))
    command.chmod(0o755)
    # A variable that is not an input comes from a pull request's event, and is empty for other events.
    defaults = {
        name: ACTION["inputs"].get(value.split()[1].removeprefix("inputs."), {}).get("default", "")
        for name, value in step["env"].items()
    }
    runner = {"RUNNER_TEMP": str(folder), "GITHUB_STEP_SUMMARY": "summary", "VLLM": "1", "RESULTS": "."}
    environment = os.environ | defaults | runner | inputs
    return subprocess.run(
        ["bash", "-eo", "pipefail", "-c", step["run"]], cwd=folder, env=environment
    ).returncode


def calls_in(folder):
    return (folder / "calls").read_text().splitlines()


@pytest.mark.parametrize("status", [0, 1, 2])
def test_a_baseline_is_a_gates_old_side_and_inputs_stay_text(tmp_path, status):
    (tmp_path / "-old.json").touch()
    inputs = {"SELECT": "a or $(touch ran)", "BASELINE": "-old.json", "ACCEPT": "x[*]\n\ny\n"}
    assert run_action(tmp_path, status, **inputs) == status
    assert (tmp_path / "summary").read_text() == "verdict\n"
    assert calls_in(tmp_path)[:3] == ["gate", "./-old.json", "1"]
    assert {inputs["SELECT"], "--accept=x[*]", "--accept=y"} <= set(calls_in(tmp_path))


@pytest.mark.parametrize("status", [0, 1, 2])
def test_with_an_old_release_the_action_gates_both(tmp_path, status):
    inputs = {"OLD_VLLM": "0", "OLD_LMCACHE": "5", "LMCACHE": "6", "POLICY": "my policy"}
    assert (run_action(tmp_path, status, **inputs), (tmp_path / "summary").read_text()) == (
        status,
        "verdict\n",
    )
    assert (calls_in(tmp_path)[:3], "--policy=my policy" in calls_in(tmp_path)) == (
        ["gate", "0,5", "1,6"],
        True,
    )


@pytest.mark.parametrize("status", [0, 1, 2])
def test_without_an_old_side_the_action_tests_one_release(tmp_path, status):
    assert (run_action(tmp_path, status), (tmp_path / "summary").read_text()) == (status, "ran\n")
    assert (calls_in(tmp_path)[:2], (tmp_path / "record.json").read_text()) == (["test", "--vllm=1"], "new\n")


@pytest.mark.parametrize(
    ("inputs", "forbids_skips"),
    [
        ({}, True),
        ({"ARGUMENTS": ""}, False),
        ({"OLD_VLLM": "0"}, False),
        ({"OLD_VLLM": "0", "ARGUMENTS": "--no-skips"}, True),
    ],
)
def test_skips_are_forbidden_in_a_test_and_in_a_gate_that_asks(tmp_path, inputs, forbids_skips):
    assert (run_action(tmp_path, **inputs), "--no-skips" in calls_in(tmp_path)) == (0, forbids_skips)


@pytest.mark.parametrize(("last_hit", "status", "verdict"), [(48, 0, "OK"), (0, 1, "BLOCKED")])
def test_a_baseline_among_the_results_is_gated_against_and_kept(tmp_path, last_hit, status, verdict):
    write_case(tmp_path, "c", CHAT)
    old, new = run_record(), run_record()
    for record in (old, new):
        del record["cases"]["m-trace-c"]["latency"]
    new["models"]["m"]["behaviours"]["default_block_size"] = 64
    new["cases"]["m-trace-c"]["hits"] = hits(0, 32, last_hit)
    (tmp_path / "measured.json").write_text(json.dumps(new))
    (tmp_path / "record.json").write_text(baseline := json.dumps(old))
    assert run_action(tmp_path, kvconform=GATING_COMMAND, BASELINE="record.json") == status
    assert (tmp_path / "summary").read_text().startswith(f"## {verdict}")
    assert (tmp_path / "record.json").read_text() == baseline
    assert json.loads((tmp_path / "record.new.json").read_text())["models"] == new["models"]


@pytest.mark.parametrize(
    "inputs", [{"BASELINE": "record.json"}, {"BASELINE": sys.executable, "OLD_VLLM": "0"}]
)
def test_a_missing_baseline_and_two_old_sides_are_refused(tmp_path, inputs):
    assert (run_action(tmp_path, **inputs), (tmp_path / "calls").exists()) == (2, False)


@pytest.fixture
def pull_request(tmp_path):
    """Return a shallow clone and its base commit, which only the origin has."""
    git = ["git", "-c", "user.name=kvconform", "-c", "user.email=kvconform@localhost"]
    (origin := tmp_path / "origin" / "my deploy").mkdir(parents=True)
    subprocess.run([*git, "init", "-q", origin.parent], check=True)
    for tag in ("v0.35.0", "v0.36.0"):
        (origin / "compose.yaml").write_text(tag)
        (origin / ".env").write_text(f"TAG={tag}")
        subprocess.run([*git, "-C", origin, "add", "."], check=True)
        subprocess.run([*git, "-C", origin, "commit", "-qm", tag], check=True)
    subprocess.run([*git, "clone", "-q", "--depth=1", origin.parent.as_uri(), tmp_path / "clone"], check=True)
    return tmp_path / "clone", subprocess.check_output(
        [*git, "-C", origin, "rev-parse", "HEAD^"], text=True
    ).strip()


def test_a_deployment_file_is_gated_against_its_version_in_the_base_commit(pull_request):
    clone, base = pull_request
    assert run_action(clone, 1, VLLM="", DEPLOYMENT="my deploy/compose.yaml", BASE=base) == 1
    command, old, new = calls_in(clone)[:3]
    assert (command, (clone / old).read_text(), (clone / new).read_text()) == ("gate", "v0.35.0", "v0.36.0")
    assert (clone / old).with_name(".env").read_text() == "TAG=v0.35.0"


@pytest.mark.parametrize(
    ("checkout", "event", "sides"),
    [
        ("merge", "pull_request", ["trunk\n\n\n0", "trunk\n\n\ntopic"]),
        ("merge", "pull_request_target", ["trunk\n\n\n0", "trunk\n\n\ntopic"]),
        ("topic", "pull_request", ["0\n\n\n0", "0\n\n\ntopic"]),
        ("trunk", "pull_request_target", None),
    ],
)
def test_a_pull_request_is_charged_with_its_own_change_alone(tmp_path, checkout, event, sides):
    def git(*arguments):
        command = ["git", "-c", "user.name=kvconform", "-c", "user.email=kvconform@localhost", *arguments]
        return subprocess.check_output(command, cwd=origin, text=True).strip()

    def commit(text):
        (origin / "serve.yaml").write_text(text)
        git("add", ".")
        git("commit", "-qm", "Change")
        return git("rev-parse", "HEAD")

    (origin := tmp_path / "origin").mkdir()
    git("init", "-qb", "trunk")
    start = commit("0\n\n\n0")
    git("switch", "-qc", "topic")
    head = commit("0\n\n\ntopic")
    git("switch", "-q", "trunk")
    tip = commit("trunk\n\n\n0")
    git("switch", "-qc", "merge")
    git("merge", "-q", "--no-edit", "topic")
    git("clone", "-q", "--depth=1", f"--branch={checkout}", origin.as_uri(), clone := tmp_path / "clone")
    event = {"GITHUB_EVENT_NAME": event, "PR_HEAD": head, "PR_BASE": start if checkout == "merge" else tip}
    assert run_action(clone, VLLM="", DEPLOYMENT="serve.yaml", **event) == (0 if sides else 2)
    if sides:
        assert [(clone / name).read_text() for name in calls_in(clone)[1:3]] == sides


def test_named_releases_take_the_place_of_the_images_and_not_of_the_flags(pull_request):
    clone, base = pull_request
    assert run_action(clone, OLD_VLLM="0", DEPLOYMENT="my deploy/compose.yaml", BASE=base) == 0
    assert [word.partition("=")[0] for word in calls_in(clone)[:5]] == [
        *("gate", "0", "1", "--new-deployment", "--old-deployment")
    ]


@pytest.mark.parametrize(
    "inputs",
    [{}, {"DEPLOYMENT": "absent.yaml"}, {"DEPLOYMENT": "my deploy/compose.yaml"}],
    ids=["no side", "no file", "no base"],
)
def test_a_side_that_is_missing_is_refused(pull_request, inputs):
    assert (run_action(pull_request[0], VLLM="", **inputs), (pull_request[0] / "calls").exists()) == (
        2,
        False,
    )


def test_the_action_and_the_example_workflow_pass_actionlint(tmp_path):
    if not shutil.which("actionlint"):
        pytest.skip("actionlint is not on PATH. Install it to check the GitHub Action.")
    action, workflows = read_yaml(CHECKOUT / "action.yml"), tmp_path / ".github/workflows"
    workflows.mkdir(parents=True)
    (tmp_path / ".git").mkdir()
    shutil.copy(CHECKOUT / "action.yml", tmp_path)
    (workflows / "example.yml").write_text(
        (DOCS / "example-workflow.yml").read_text().replace("your-org/kvconform@main", "./")
    )
    # actionlint reads an action's inputs but not its steps, so the steps are checked as a separate workflow.
    inputs = {name: {"type": "string"} for name in action["inputs"]}
    steps = {
        "on": {"workflow_call": {"inputs": inputs}},
        "jobs": {"steps": {"runs-on": "ubuntu-latest", "steps": action["runs"]["steps"]}},
    }
    (workflows / "steps.yml").write_text(yaml_text(steps, block=True))
    done = subprocess.run(["actionlint"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def test_the_example_reads_both_commits_pins_as_people_write_them(tmp_path):
    old = "\ufeffvLLM[audio,bench] == 0.22.1 ; sys_platform == 'linux'\r\n# lmcache==0.1\r\nvllm-omni==1\r\n"
    git = ["git", "-C", tmp_path, "-c", "user.name=kvconform", "-c", "user.email=kvconform@localhost"]
    subprocess.run([*git, "init", "-q"], check=True)
    for pins in (old, "lmcache==0.5.7.post1 \\\n  --hash=sha256:1\nvllm==0.32.0+cu130  # new\n"):
        (tmp_path / "requirements.txt").write_text(pins)
        subprocess.run([*git, "add", "."], check=True)
        subprocess.run([*git, "commit", "-qm", "Pin"], check=True)
    script = read_yaml(DOCS / "example-workflow.yml")["jobs"]["gate"]["steps"][1]["run"]
    subprocess.run(
        ["bash", "-ec", script], cwd=tmp_path, env=os.environ | {"GITHUB_OUTPUT": "out"}, check=True
    )
    assert (tmp_path / "out").read_text().split() == [
        *("old-vllm=0.22.1", "old-lmcache=", "new-vllm=0.32.0", "new-lmcache=0.5.7.post1")
    ]
