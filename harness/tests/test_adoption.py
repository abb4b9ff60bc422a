"""What a new user tries first: init, the wheel and the documented example."""

import os
import re
import shutil
import subprocess
import sys

import kvconform
from kvconform.cases.loading import load_cases
from kvconform.options import OPTIONS
from kvconform.records.deviations import load_deviations
from kvconform.records.policy import Policy, load_policy
from samples import CHECKOUT, CHURN, build_wheel, check_names

DOCS = CHECKOUT / "docs"


def test_init_from_a_trace_gives_cases_that_pass(cli, run_suite, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(CHURN, "my trace: #1.jsonl")
    assert cli("init", "-i", "my trace: #1.jsonl").status == 2
    assert cli("init", "-i", "my trace: #1.jsonl", "--trace-block-size", 16).status == 0
    result = run_suite("--no-skips")
    assert (result.status, result.record["cases"]["qwen30-trace-own"]["dataset"]["requests"] <= 400) == (
        0,
        True,
    )
    assert load_deviations(tmp_path / "cases/known-deviations.yaml") == []
    assert load_policy(tmp_path / "cases/policy.yaml") == Policy()
    assert "cases: this path already exists, and is not an empty folder" in cli("init").err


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
    assert 1200 <= deployment.connector.num_tokens <= 2**30 // deployment.profile.kv_bytes_per_token
    assert "absent.yaml" in cli("init", "more", "--config", "absent.yaml").err


def test_init_for_a_model_without_a_profile_writes_one(cli, run_suite, tmp_path):
    assert cli("init", tmp_path / "cases", "--model", "HuggingFaceTB/SmolLM2-135M-Instruct").status == 0
    printed = cli("profile", "HuggingFaceTB/SmolLM2-135M-Instruct").out
    assert (tmp_path / "cases/smollm2_135m_instruct.profile.yaml").read_text() == printed
    assert run_suite("--no-skips", "-k", "smollm2_135m_instruct").status == 0


def test_the_wheel_runs_its_own_cases_in_an_empty_folder(tmp_path):
    shutil.unpack_archive(build_wheel(tmp_path), tmp_path / "lib", "zip")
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


def test_the_documented_example_prints_what_it_says(capsys, monkeypatch):
    code, printed = re.findall(
        r"```(?:python|text)\n(.*?)```", (DOCS / "reference/python-api.md").read_text(), re.DOTALL
    )
    monkeypatch.chdir(CHECKOUT)
    exec(code, {})
    assert capsys.readouterr().out == printed


def test_the_manual_names_every_check_option_and_public_name():
    manual = "".join(path.read_text() for path in DOCS.rglob("*.md"))
    assert [name for name in [*check_names(), *OPTIONS, *kvconform.__all__] if f"`{name}" not in manual] == []
    assert all(hasattr(kvconform, name) for name in kvconform.__all__)
