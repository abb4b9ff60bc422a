import json

import pytest

from kvconform.engines.logs import parse_log
from samples import CHURN, RECORDED

SERVER = (
    "LMCache INFO: Prefetch request completed (L1+L2): {}/5 retained keys (2 L1, "
    "0 L2) in 0.4 ms (external_request_id={}, prefetch_request_id=-1)\n"
)
CONNECTOR = "LMCache INFO: Reqid: {}, Total tokens 900, {}LMCache hit tokens: {}, need to load: 0\n"


def test_the_summary_follows_its_contract(cli, monkeypatch):
    monkeypatch.chdir(RECORDED / "vllm")
    expected = (RECORDED / "vllm/preemption.expected.json").read_text()
    assert (
        cli("summarize-log", "preemption.0.35.0.log", "--summary-json", "preemption.estimate.json").out
        == expected.rstrip() + "\n"
    )
    without = {key: value for key, value in json.loads(expected).items() if "estimate" not in key}
    assert json.loads(cli("summarize-log", "preemption.0.35.0.log").out) == without


def test_vllms_own_ids_and_invalid_bytes(cli, tmp_path):
    start = b"\xff\x1b[0m Request cmpl-123-0-9812d90d started running, prompt: 40, computed: %d\r\n"
    (tmp_path / "log").write_bytes(start % 16 + b"Request cmpl-123-0-9812d90d preempted\n" + start % 48)
    summary = json.loads(cli("summarize-log", tmp_path / "log").out)
    assert summary["repeated_request_ids"] == summary["preempted_request_ids"] == ["cmpl-123-0-9812d90d"]
    assert (
        summary["computed_tokens"]["first_start_per_request"],
        summary["computed_tokens"]["all_starts"],
    ) == (16, 64)


@pytest.mark.parametrize(
    ("ids", "prompts"),
    [
        (["2", "1"], [1, 0]),
        (["cmpl-1-0", "cmpl-0-0-0123abcd"], [1, 0]),
        (["b", "a"], [0, 1]),
        (["9", "1"], [0, 1]),
    ],
)
def test_first_starts_are_in_request_order_where_ids_give_one(ids, prompts):
    log = parse_log(
        f"Request {name} started running, prompt: {at}, computed: 0" for at, name in enumerate(ids)
    )
    assert [start.prompt_tokens for start in log.first_starts()] == prompts


def test_both_forms_of_lmcache_lines_are_read_and_never_added(cli, tmp_path):
    lines = [SERVER.format(2, "a"), SERVER.format(3, "a"), SERVER.format(1, "b")]
    lines += [
        CONNECTOR.format("a", "", None),
        CONNECTOR.format("a", "Inference Engine computed tokens: 16, ", 512),
        CONNECTOR.format("b", "", 0),
    ]
    (tmp_path / "log").write_text("".join(lines))
    (tmp_path / "e.json").write_text(
        '{"estimated_prefix_reuse": {"hit_tokens": 767}, "external": {"hit_tokens": 768}}'
    )
    summary = json.loads(cli("summarize-log", tmp_path / "log", "--summary-json", tmp_path / "e.json").out)
    found = [
        (summary[form]["hit_tokens_by_request"], summary[form]["matches_estimate"])
        for form in ("lmcache_server", "lmcache_connector")
    ]
    assert found == [({"a": 512, "b": 256}, True), ({"a": 512, "b": 0}, False)]


def test_a_log_without_such_lines_and_an_estimate_without_its_key_are_errors(cli, tmp_path):
    (tmp_path / "log").write_text("[]")
    assert cli("summarize-log", tmp_path / "log")[:2] == (2, "")
    assert cli("summarize-log", CHURN.with_name("churn.0.35.0.log"), "--summary-json", tmp_path / "log")[
        :2
    ] == (2, "")
