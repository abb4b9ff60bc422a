"""What a team touches first: init, the wheel, the Action and the documented example."""

import ast
import os
import re
import shutil
import subprocess
import sys

import pytest
from uv import find_uv_bin

import kvconform
from kvconform.cases.loading import load_cases
from kvconform.options import OPTIONS
from kvconform.records.deviations import load_deviations
from kvconform.records.policy import Policy, load_policy
from kvconform.support.yaml_files import read_yaml, yaml_text
from samples import CHECKOUT, CHURN, check_names

DOCS = CHECKOUT / "docs"


def test_init_from_a_trace_gives_cases_that_pass(cli, run_suite, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(CHURN, "our trace: #1.jsonl")
    assert cli("init", "-i", "our trace: #1.jsonl").status == 2
    assert cli("init", "-i", "our trace: #1.jsonl", "--trace-block-size", 16).status == 0
    result = run_suite("--no-skips")
    assert (result.status, result.record["cases"]["qwen30-trace-own"]["dataset"]["requests"] <= 400) == (
        0,
        True,
    )
    assert load_deviations(tmp_path / "cases/known-deviations.yaml") == []
    assert load_policy(tmp_path / "cases/policy.yaml") == Policy()
    assert "not empty" in cli("init").err


def test_init_takes_the_model_and_the_flags_of_a_serve_config(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = (
        "model: HuggingFaceTB/SmolLM2-135M-Instruct\nmax-model-len: 600\nkv-offloading-size: 1\nseed: 3\n"
    )
    (tmp_path / "prod.yaml").write_text(config)
    assert cli("init", "-i", CHURN, "--trace-block-size", 16, "--config", "prod.yaml").status == 0
    deployment = load_cases([tmp_path / "cases/own.yaml"])[0].deployment
    assert (deployment.profile.name, deployment.max_model_len) == ("smollm2", 600)
    assert "--seed" in [flag.name for flag in deployment.flags]
    assert 1200 <= deployment.tier.num_tokens <= 2**30 // deployment.profile.kv_bytes_per_token
    assert "absent.yaml" in cli("init", "more", "--config", "absent.yaml").err


def test_init_for_a_model_without_a_profile_writes_one(cli, run_suite, tmp_path):
    assert cli("init", tmp_path / "cases", "--model", "HuggingFaceTB/SmolLM2-135M-Instruct").status == 0
    printed = cli("profile", "HuggingFaceTB/SmolLM2-135M-Instruct").out
    assert (tmp_path / "cases/smollm2_135m_instruct.profile.yaml").read_text() == printed
    assert run_suite("--no-skips", "-k", "smollm2_135m_instruct").status == 0


def test_the_wheel_runs_its_own_cases_in_an_empty_folder(tmp_path):
    build = [
        find_uv_bin(),
        "build",
        "-q",
        "--wheel",
        "--no-build-isolation",
        "--python",
        sys.executable,
        "-o",
        tmp_path,
        CHECKOUT,
    ]
    subprocess.run(build, check=True)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "lib", "zip")
    (tmp_path / "site").symlink_to("lib")  # as lib64 is in many virtual environments
    (empty := tmp_path / "empty").mkdir()
    command = [sys.executable, "-m", "kvconform", "test", "--no-skips", "-k", "qwen30 and (base or recorded)"]
    done = subprocess.run(
        command,
        cwd=empty,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "warning" in done.stdout) == (0, False), done.stdout
    assert f"cases from {tmp_path / 'site/kvconform/data/cases'}" in done.stdout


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
    # actionlint reads an action's inputs but not its steps, so these become a workflow of their own.
    inputs = {name: {"type": "string"} for name in action["inputs"]}
    steps = {
        "on": {"workflow_call": {"inputs": inputs}},
        "jobs": {"steps": {"runs-on": "ubuntu-latest", "steps": action["runs"]["steps"]}},
    }
    (workflows / "steps.yml").write_text(yaml_text(steps, block=True))
    done = subprocess.run(["actionlint"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def run_action(folder, gate=0, comparison=0, **inputs):
    """The Action's script, around a kvconform that notes its arguments and ends as told."""
    step = read_yaml(CHECKOUT / "action.yml")["runs"]["steps"][-1]
    (command := folder / "kvconform/bin/kvconform").parent.mkdir(parents=True)
    command.write_text(
        '#!/bin/sh\nprintf "%s\\n" "$@" >> calls\n'
        'for word; do case $word in --run-record=*) echo new > "${word#*=}";; esac; done\n'
        f'[ "$1" = gate ] && echo verdict > verdict.md && exit {gate}\n'
        f'[ "$1" = test ] && echo ran > run.md && exit {gate}\n'
        f"echo compared > compare.md; exit {comparison}\n"
    )
    command.chmod(0o755)
    runner = {"RUNNER_TEMP": str(folder), "GITHUB_STEP_SUMMARY": "summary", "VLLM": "1", "RESULTS": "."}
    environment = os.environ | dict.fromkeys(step["env"], "") | runner | inputs
    return subprocess.run(
        ["bash", "-eo", "pipefail", "-c", step["run"]], cwd=folder, env=environment
    ).returncode


@pytest.mark.parametrize(("gate", "comparison", "status"), [(0, 0, 0), (1, 0, 1), (0, 1, 1), (0, 2, 2)])
def test_the_actions_script_passes_inputs_as_text_and_keeps_each_failure(tmp_path, gate, comparison, status):
    (tmp_path / "old.json").touch()
    inputs = {"SELECT": "a or $(touch ran)", "BASELINE": "old.json", "ACCEPT": "x[*]\n\ny\n"}
    assert run_action(tmp_path, gate, comparison, **inputs) == status
    assert (tmp_path / "summary").read_text() == "compared\nran\n"
    calls = (tmp_path / "calls").read_text().splitlines()
    assert {inputs["SELECT"], "--accept=x[*]", "--accept=y"} <= set(calls)


@pytest.mark.parametrize("status", [0, 1, 2])
def test_with_an_old_release_the_action_gates_both(tmp_path, status):
    inputs = {
        "OLD_VLLM": "0",
        "OLD_LMCACHE": "5",
        "LMCACHE": "6",
        "POLICY": "my policy",
        "ARGUMENTS": "--no-skips",
    }
    assert (run_action(tmp_path, status, **inputs), (tmp_path / "summary").read_text()) == (
        status,
        "verdict\n",
    )
    calls = (tmp_path / "calls").read_text().splitlines()
    assert (calls[:3], "--policy=my policy" in calls, "--no-skips" in calls) == (
        ["gate", "0,5", "1,6"],
        True,
        False,
    )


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


def test_the_action_keeps_a_baseline_that_lies_among_its_results(tmp_path):
    (tmp_path / "record.json").write_text("old\n")
    assert run_action(tmp_path, BASELINE="record.json") == 0
    compared = (tmp_path / "calls").read_text().splitlines()[-2:]
    assert [(tmp_path / name).read_text() for name in compared] == ["old\n", "new\n"]


def test_the_action_does_not_take_its_own_record_for_a_missing_baseline(tmp_path):
    assert (run_action(tmp_path, BASELINE="record.json"), (tmp_path / "calls").exists()) == (2, False)


def test_the_documented_example_prints_what_it_says(capsys, monkeypatch):
    code, printed = re.findall(
        r"```(?:python|text)\n(.*?)```", (DOCS / "python-api.md").read_text(), re.DOTALL
    )
    monkeypatch.chdir(CHECKOUT)
    exec(code, {})
    assert capsys.readouterr().out == printed


def test_the_manual_names_every_check_option_and_public_name():
    manual = "".join(path.read_text() for path in DOCS.glob("*.md"))
    assert [name for name in [*check_names(), *OPTIONS, *kvconform.__all__] if f"`{name}" not in manual] == []
    assert all(hasattr(kvconform, name) for name in kvconform.__all__)


def test_imports_point_one_way():
    layers = (
        "errors options bootstrap support traces models estimates texts prompts datasets cases targets "
        "records reports checks plugin gating cli"
    )
    rank = {name: place for place, name in enumerate(layers.split())} | {"weightless": -1}
    backwards = []
    for path in (package := CHECKOUT / "harness/kvconform").glob("*/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("kvconform."):
                backwards += [(path.name, node.module)] * (
                    rank[node.module.split(".")[1]] > rank[path.relative_to(package).parts[0]]
                )
    assert backwards == []
