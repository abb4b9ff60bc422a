"""Real vLLM, edited as a next release might be. Each verdict names its true cause. Installs engines."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from samples import CHAT, write_case

RELEASE = "0.36.0"
SELECTED = ("-k", "hits_equal or reused_kv or log_agrees or room_hit", "--shrink-budget=0")
LAST_FIELD = "    encoder_cache_epoch: int = 0\n"
A_CALL_AT_START = "        if not scheduler_kv_cache_config.kv_cache_groups:\n"
A_LOOKUP = "        if num_new_computed_tokens > 0 and self.coordinator.has_unmaterialized_hit("


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Return a folder with a case of a sliding-window model, and its record on the unedited release."""
    folder = tmp_path_factory.mktemp("project")
    write_case(folder, "chat", CHAT, model="gptoss", snapshot=False, engine={"max_model_len": 4096})
    command = [sys.executable, "-m", "kvconform", "test", f"--vllm={RELEASE}", "--run-record=old.json"]
    subprocess.run([*command, *SELECTED], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture
def gate_edited(project, cli, monkeypatch):
    monkeypatch.chdir(project)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("faults") / "next_release"))

    def run(edits, *arguments):
        monkeypatch.setenv("NEXT_RELEASE", json.dumps(edits))
        result = cli("gate", "old.json", RELEASE, *SELECTED, "--remedy-budget=0", *arguments)
        return result.status, result.out.partition("\n")[0], result.out

    return run


@pytest.mark.parametrize(
    ("edits", "cause"),
    [
        pytest.param({"support_hybrid_kv_cache": "has_hybrid_kv"}, "support_hybrid_kv_cache", id="renamed"),
        pytest.param({"initialize_model": "make_model"}, "initialize_model", id="renamed builder"),
        pytest.param(
            {"def schedule(": "def plan(", "scheduler.schedule(": "scheduler.plan("},
            "has no attribute 'schedule'",
            id="renamed scheduling",
        ),
        pytest.param(
            {A_CALL_AT_START: f"        self.collective_rpc('warm_the_kv')\n{A_CALL_AT_START}"},
            "warm_the_kv",
            id="new_call",
        ),
        pytest.param(
            {"--enable-prompt-tokens-details": "--x", "enable_prompt_tokens_details": "usage_details"},
            "--enable-prompt-tokens-details",
            id="flag that kvconform adds",
        ),
    ],
)
def test_a_change_that_kvconform_does_not_support_is_inconclusive(gate_edited, edits, cause):
    status, headline, output = gate_edited(edits)
    assert (status, cause in headline, "which is not vLLM's fault" in headline) == (2, True, True), output


def test_a_new_field_stops_the_shadow_kv_and_the_hits_are_still_compared(gate_edited, cli):
    status, headline, output = gate_edited({LAST_FIELD: f"{LAST_FIELD}    blocks_to_move: tuple = (1,)\n"})
    assert (status, "blocks_to_move" in headline, "same" in output) == (2, True, True), output
    waiver = output.partition("give --accept ")[2].splitlines()[0].split()
    waived = cli("gate", "old.json", "kvconform-results/new.json", "--accept", *waiver)
    assert (waived.status, "1 check was waived" in waived.out.splitlines()[0]) == (0, True), waived.out


def test_a_lost_speed_hook_and_an_empty_new_field_pass_with_a_note(gate_edited):
    edits = {"_run_in_subprocess": "_run_apart", LAST_FIELD: f"{LAST_FIELD}    blocks_to_move: tuple = ()\n"}
    status, headline, output = gate_edited(edits)
    assert (status, '"models are inspected in process" no longer applies' in headline) == (0, True), output
    assert "_run_in_subprocess" in output


def test_a_crash_in_the_releases_own_code_blocks_and_cannot_be_accepted(gate_edited, cli):
    crash = f"        assert not num_new_computed_tokens, 'lost count'\n{A_LOOKUP}"
    status, headline, output = gate_edited({A_LOOKUP: crash})
    assert (status, "died: AssertionError: lost count" in headline) == (1, True), output
    assert (
        cli("gate", "old.json", "kvconform-results/new.json", "--accept=refusal:gptoss-trace-chat").status
        == 1
    )


def test_a_refused_flag_blocks_and_its_value_is_not_stored(gate_edited, project):
    status, headline, output = gate_edited({}, "--new-arg=--renamed-flag=s3cret.example")
    assert (status, "unrecognized arguments: --renamed-flag" in headline) == (1, True), output
    assert not any("s3cret" in path.read_text() for path in (project / "kvconform-results").glob("*.*"))
