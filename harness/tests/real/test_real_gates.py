"""gate and bisect on real releases. Installs engines."""

import re

import pytest

from kvconform.support.places import BUILT_IN_CASES
from samples import CHAT, CHECKOUT, write_case


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_unchanged_hits_pass_whatever_else_changed(cli):
    result = cli("gate", "0.32.0", "0.35.0", BUILT_IN_CASES / "qwen30/churn.yaml")
    assert (result.status, "the hits did not change" in result.out) == (0, True), result.out


def test_a_larger_block_is_named_and_undone(cli):
    result = cli("gate", "0.22.1", "0.35.0", BUILT_IN_CASES / "qwen30/chat.yaml")
    assert (result.status, bool(re.search(r"prefills [\d.]+% more", result.out))) == (1, True), result.out
    assert "Cause: the default of --block-size went from 16 to 64." in result.out
    assert "with --block-size 16, vLLM 0.35.0 has all the old hits" in result.out


def test_the_readme_shows_real_output(cli):
    command, shown = re.search(
        r"```console\n\$ kvconform (.*?)\n(.*?)```", (CHECKOUT / "README.md").read_text(), re.S
    ).groups()
    result = cli(*command.split())
    assert (result.status, result.out[: len(shown)]) == (1, shown)


def test_where_no_flag_helps_the_smallest_case_is_written(cli, tmp_path):
    """0.24.0 changed the order in which blocks are freed, and there is no flag for that."""
    source = {"generator": "churn", "seed": 3, "requests": 150, "documents": 4, "blocks": 14}
    write_case(
        tmp_path, "churn", CHAT, source=source, engine={"block_size": 16, "num_blocks": 40}, snapshot=False
    )
    (tmp_path / "cases/policy.yaml").write_text("{version: 1, max_prefill_percent: 0}")
    result = cli("gate", "0.35.0", "0.22.1", "-k", "hits_equal")
    assert (result.status, "No flag" in result.out) == (1, True), result.out
    smallest = tmp_path / "kvconform-results/qwen30-trace-churn.min.yaml"
    assert smallest.read_text().count("input_length") <= 10
    budgets = ("--remedy-budget=0", "--policy=cases/policy.yaml", "--out=again")
    again = cli("gate", "0.35.0", "0.22.1", "-k", "hits_equal", smallest, *budgets)
    assert (again.status, "--remedy-budget is spent" in again.out) == (1, True), again.out


def test_a_release_against_itself_passes_without_a_word_on_latency(cli):
    result = cli("gate", "0.35.0", "0.35.0", BUILT_IN_CASES / "qwen30/chat.yaml", "-k", "tp1")
    assert (result.status, "latency" in result.out) == (0, False), result.out


def test_bisect_finds_the_release_that_lost_the_window_hits(cli):
    result = cli("bisect", "0.24.0", "0.32.0", "-k", "gptoss and endings")
    assert (result.status, "The first release that blocks is vLLM 0.29.0." in result.out) == (1, True), (
        result.out
    )
