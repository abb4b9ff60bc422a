"""gate and bisect on real releases. Installs engines."""

import re
import shlex

import pytest

from kvconform.support.directories import BUILT_IN_CASES
from samples import CHAT, CHECKOUT, TRICKY, write_case

DEPLOYMENTS = TRICKY / "deployments"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_unchanged_hits_pass_whatever_else_changed(cli):
    result = cli("gate", "0.32.0", "0.35.0", BUILT_IN_CASES / "qwen30/churn.yaml")
    assert (result.status, "exactly as many tokens" in result.out) == (0, True), result.out


def test_a_larger_block_is_named_and_undone(cli):
    result = cli("gate", "0.22.1", "0.35.0", BUILT_IN_CASES / "qwen30/chat.yaml")
    assert (result.status, bool(re.search(r"prefills [\d.]+% more", result.out))) == (1, True), result.out
    assert "Cause: the default of --block-size changed from 16 to 64." in result.out
    assert "Fix: add --block-size 16. In a rerun with that, all" in result.out


def test_the_readme_shows_real_output(cli):
    command, shown = re.search(
        r"```console\n\$ kvconform (.*?)\n(.*?)```", (CHECKOUT / "README.md").read_text(), re.S
    ).groups()
    result = cli(*command.split())
    assert (result.status, result.out[: len(shown)]) == (1, shown)
    confirmed = cli(*shlex.split(shown.partition("To confirm it: kvconform ")[2].splitlines()[0]))
    assert (confirmed.status, "exactly as many tokens" in confirmed.out) == (0, True), confirmed.out


def test_the_newest_release_passes_on_a_mamba_model_and_the_cpu_tier(cli):
    result = cli("gate", "0.35.0", "0.36.0", "-k", "qwen3next-trace-endings or smollm2-trace-offload")
    headline = (
        "OK: vLLM 0.36.0 prefills exactly as many tokens as 0.35.0 on 2 built-in cases, "
        "but 1 check fails on both sides."
    )
    assert (result.status, result.out.splitlines()[0]) == (0, headline), result.out
    assert "test_a_tier_counts_only_what_the_cache_missed" in result.out  # vLLM issue 57596 is open


def test_a_change_of_flags_on_one_release_overrides_the_cases_flags(cli, tmp_path):
    write_case(tmp_path, "chat", CHAT, engine={"block_size": 16}, snapshot=False)
    result = cli("gate", "0.36.0", "0.36.0", "-k", "hits_equal", "--new-arg=--block-size=128")
    assert (result.status, "only the new side has --block-size=128" in result.out) == (1, True), result.out
    assert "Cause: --block-size changed from 16 to 128." in result.out


def test_an_old_value_that_the_new_release_refuses_is_turned_off_instead(cli, tmp_path):
    source = {"generator": "agent", "sessions": 3, "turns": 1, "prefix_tokens": 4700, "turn_tokens": 1400}
    engine = {"args": ["--max-num-batched-tokens=1200"], "max_model_len": 8192}
    write_case(tmp_path, "endings", CHAT, model="qwen3next", source=source, engine=engine, snapshot=False)
    result = cli(
        "gate", "0.35.0", "0.36.0", "-k", "hits_equal", "--old-arg=--prefix-cache-retention-interval=1152"
    )
    assert "Fix: add --prefix-cache-retention-interval None" in result.out, result.out


def test_init_at_tp_4_gives_the_cache_that_it_prints(cli, run_suite):
    files = ("--config", DEPLOYMENTS / "tp4.yaml", "-i", DEPLOYMENTS / "rotation.jsonl")
    assert cli("init", *files, "--cache-tokens=4096").status == 0
    case = run_suite("--vllm=0.36.0", "-k", "own and hits_equal").record["cases"]["qwen30-trace-own"]
    assert (case["layout"]["capacity_tokens"], sum(case["hits"]["observed"])) == (4096, 0)


def test_a_length_that_the_new_release_refuses_blocks_with_its_reason(cli, tmp_path):
    write_case(
        tmp_path, "long", CHAT, engine={"config": str(DEPLOYMENTS / "long-context.yaml")}, snapshot=False
    )
    result = cli("gate", "0.29.0", "0.32.0", "-k", "hits_equal")
    assert (result.status, "greater than the derived max_model_len" in result.out.splitlines()[0]) == (
        1,
        True,
    ), result.out


def test_where_no_flag_helps_the_smallest_case_is_written(cli, tmp_path):
    """0.24.0 changed the order in which blocks are freed, and there is no flag for that."""
    source = {"generator": "churn", "seed": 3, "requests": 150, "documents": 4, "blocks": 14}
    write_case(
        tmp_path, "churn", CHAT, source=source, engine={"block_size": 16, "num_blocks": 40}, snapshot=False
    )
    (tmp_path / "cases/policy.yaml").write_text("{version: 1, max_prefill_percent: 0}")
    result = cli("gate", "0.35.0", "0.22.1", "-k", "hits_equal")
    assert (result.status, "Cause: not found" in result.out) == (1, True), result.out
    smallest = tmp_path / "kvconform-results/qwen30-trace-churn.min.yaml"
    assert smallest.read_text().count("input_length") <= 10
    budgets = ("--remedy-budget=0", "--policy=cases/policy.yaml", "--out=again")
    again = cli("gate", "0.35.0", "0.22.1", "-k", "hits_equal", smallest, *budgets)
    assert (again.status, "--remedy-budget is spent" in again.out) == (1, True), again.out


def test_a_release_against_itself_passes_without_a_word_on_latency(cli):
    result = cli("gate", "0.35.0", "0.35.0", BUILT_IN_CASES / "qwen30/chat.yaml", "-k", "tp1")
    assert (result.status, "latency" in result.out) == (0, False), result.out


def test_bisect_finds_the_release_that_lost_the_sliding_window_hits(cli):
    result = cli("bisect", "0.24.0", "0.32.0", "-k", "gptoss and endings")
    assert (result.status, "The first release that blocks is vLLM 0.29.0." in result.out) == (1, True), (
        result.out
    )
