"""`simulate`, --vary, and the verdict on two runs under load."""

import json

import pytest

from kvconform.cases.loading import load_cases
from kvconform.cases.variations import parse_varied_settings, with_variations
from kvconform.deployments.serving import ExtraFlags, resolve_deployment
from kvconform.installation import environments
from loads import AGENTS, LOAD_CHECKS, write_load
from samples import CHAT, write_case

CASE = "qwen30-trace-busy"


def test_json_has_an_object_for_each_variation_in_the_order_given(simulate, tmp_path):
    write_load(tmp_path, {"users": 2}, engine={"num_blocks": 70})
    write_case(tmp_path, "served", CHAT)
    result = simulate("--json", "--vary", "users=8,1", "--vary=--num-gpu-blocks-override=70,9000")
    found = json.loads(result.out)
    assert [(one["case"], *one["vary"].values()) for one in found] == [
        (CASE, users, blocks) for users in (8, 1) for blocks in (70, 9000)
    ]
    assert found[0]["hit_tokens"] < found[1]["hit_tokens"] == sum(found[1]["per_request"])
    assert (result.status, found[0]["requests"], found[0]["times"]) == (0, 32, "modelled")
    assert 0 < found[0]["ttft_s"]["p50"] <= found[0]["ttft_s"]["p90"]


def test_a_step_time_can_be_varied_where_the_case_states_none(simulate, tmp_path):
    write_load(tmp_path, {"users": 1})
    quick, slow = json.loads(simulate("--json", "--vary=speed.step_ms=10,100").out)
    assert quick["duration_s"] < slow["duration_s"]


def test_an_overloaded_run_gives_no_latency(simulate, tmp_path):
    write_load(tmp_path, {"speed": {"step_ms": 100}}, source=AGENTS | {"sessions": 20})
    (found,) = json.loads(simulate("--json").out)
    assert (found["overloaded"], found["ttft_s"]) == (True, {"p50": None, "p90": None})
    assert f"{CASE} is overloaded: its queue grew to" in simulate().out


def test_the_page_has_the_sweep_and_each_run_over_time(simulate, tmp_path):
    write_load(tmp_path, {"users": 4, "replicas": 2})
    result = simulate("--vary", "routing=session,prefix", "--report-html=page.html")
    assert "times and rates are modelled" in result.out
    assert "No cache size is given, so each engine's KV cache holds 1,048,576 tokens." in result.out
    assert (tmp_path / "page.html").read_text().count("<img") == 3 + 2 * 3


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--vary=user=1,2"], "users"),
        (["--vary=block-size=16,32"], "written with its dashes"),
        (["--vary=users"], "give different values"),
        (["--vary=users=1,,2"], "give different values"),
        (["--vary=users=1,1"], "give different values"),
        (["--vary=users=1", "--vary=load.users=2"], "given twice"),
        (["--vary=users=0,1"], "load.users"),
        (["--vary=users=many"], "load.users"),
        (["--vary=think_s=nan"], "load.think_s"),
        (["--vary=routing=fastest"], "round_robin"),
        (["--vary=replicas=65"], "load.replicas"),
        (["--vary=--block-size=0"], "--block-size takes a whole number"),
        (["--vary=--model=a,b"], "can be varied"),
        (
            [f"--vary={key}={','.join(map(str, range(1, 40)))}" for key in ("users", "think_s")],
            "1,521 combinations",
        ),
        (["--vary=scale=0,1"], "load.scale"),
        (["--vary=scale=101"], "load.scale"),
        (["--vary=tp=2,4", "--vary=-tp=1,2"], "given twice"),
        (["--target=ttft=2"], "ttft_p90"),
        (["--target=2"], "as in --target ttft_p90=2"),
        *(
            ([f"--target=ttft_p90{value}"], "give one number of seconds")
            for value in ("", "=", "=0", "=-1", "=2ms", "=nan", "=inf", "=1,2", "=1000001")
        ),
        (["--target=ttft_p90=1", "--target=ttft_p90=2"], "given twice"),
        (["--repeats=0"], "from 1 to 100"),
        (["--vllm-url=http://127.0.0.1:9"], "give --vllm VERSION"),
        (["--report-html=cases/busy.yaml"], "busy.yaml"),
    ],
)
def test_bad_input_is_refused_with_its_cause(simulate, tmp_path, arguments, cause):
    write_load(tmp_path, {})
    result = simulate(*arguments)
    assert (result.status, result.out, cause in result.err) == (2, "", True), result.err


def test_it_says_so_where_no_case_has_a_load(simulate, tmp_path):
    write_case(tmp_path, "served", CHAT)
    assert "no case here has a `load` key" in simulate().err


def test_a_filter_that_selects_nothing_is_named_with_the_cases_that_have_a_load(cli, tmp_path, monkeypatch):
    """This starts the real pytest process, which needs no engine because it selects no check."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(environments, "install", lambda *_: None)
    for name in ("busy", "quiet"):
        write_load(tmp_path, {}, name)
    write_case(tmp_path, "served", CHAT)
    result = cli("simulate", "--vllm=0.36.0", "-k", "typo")
    assert (result.status, result.out, "refused" in result.err) == (2, "", False), result.err
    assert result.err.splitlines()[-1] == (
        "kvconform: error: -k typo selects no case with a `load` that can run here, so nothing was run. "
        f"Leave that out, or give -k a part of one of these case ids: {CASE}, qwen30-trace-quiet."
    )


def test_a_varied_flag_may_be_json_or_a_switch_and_no_id_holds_a_private_value(simulate, tmp_path):
    write_load(tmp_path, {"max_requests": 1})
    flags = ['--vary=--hf-overrides={"a":1,"b":[2,3]},hunter2', "--vary=--async-scheduling=true,false"]
    found = json.loads(simulate("--json", "--run-record=r.json", *flags).out)
    assert [one["vary"]["--hf-overrides"] for one in found[::2]] == ['{"a":1,"b":[2,3]}', "hunter2"]
    assert f"{CASE}-hf-overrides-no2-async-scheduling-false" in (stored := (tmp_path / "r.json").read_text())
    assert "hunter2" not in stored


def test_a_varied_flag_wins_over_the_cases_own_keys(tmp_path):
    cases = load_cases([write_load(tmp_path, {}, tp=4, engine={"num_blocks": 70})])
    axes = parse_varied_settings(["--kv-cache-memory-bytes=8G", "-tp=2", "-dp=3"])
    (case,) = with_variations(cases, axes, tmp_path)
    served = resolve_deployment(case.deployment, ExtraFlags())
    assert (served.num_blocks, served.gpus, served.dp, case.uses_dp_balancer) == (None, 2, 3, True)


def test_a_load_gets_its_own_checks_and_no_other_case_does(run_suite, tmp_path):
    write_load(tmp_path, {"users": 2}, expect={"requests": 32, "min_hit_rate": 0.1}, offload={"gib": 1})
    write_case(tmp_path, "served", CHAT)
    listed = run_suite("--vllm=0.36.0", "--collect-only", "-q", "-m", "not boundaries").output.splitlines()
    names = {line.partition("::")[2].partition("[")[0] for line in listed if "busy]" in line}
    assert names == {*LOAD_CHECKS, "test_expected_figures"}
    assert not [line for line in listed if "test_load.py" in line and "served" in line]


def test_a_chat_case_with_a_load_materializes_its_own_text(cli, tmp_path):
    keys = {"model": "qwen3chat", "source": {"generator": "tools", "sessions": 1, "turns": 2}}
    cases = write_load(tmp_path, {}, **keys), write_case(tmp_path, "plain", CHAT, **keys)
    manifests = [
        cli("materialize", "case", case, "--output-root", tmp_path / case.stem).out for case in cases
    ]
    assert len({json.loads(one)["private_jsonl_sha256"] for one in manifests}) == 1
