"""`simulate`, --vary, and the verdict on two runs under load."""

import json

import pytest
from msgspec.structs import replace as changed

from kvconform.cases.loading import load_cases
from kvconform.cases.variations import parse_axes, with_variations
from kvconform.deployments.serving import ExtraFlags, as_served
from kvconform.gating.runs import Runner
from kvconform.measuring.recording import load_case_record
from kvconform.records.causes import changed_settings
from kvconform.records.storage import record_text
from loads import AGENTS, LOAD_CHECKS, write_load
from records import record_of
from samples import CHAT, write_case
from toy_core import toy_load

CASE = "qwen30-trace-busy"


@pytest.fixture
def simulate(cli, tmp_path, monkeypatch):
    """With the toy core in place of a run of the checks."""

    def records(runner, engine):
        cases = [case for case in runner.suite(engine).cases if case.load]
        return [record_of({case.id: load_case_record(toy_load(case)) for case in cases})]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Runner, "records", records)
    return lambda *arguments: cli("simulate", "--vllm=0.36.0", *arguments)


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
    assert "No cache size is given, so each engine has 1,048,576 tokens." in result.out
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
        (["--vary=routing=random"], "round_robin"),
        (["--vary=replicas=65"], "load.replicas"),
        (["--vary=--block-size=0"], "--block-size takes a whole number"),
        (["--vary=--model=a,b"], "can be varied"),
        (
            [f"--vary={key}={','.join(map(str, range(1, 40)))}" for key in ("users", "think_s")],
            "1,521 combinations",
        ),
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


def test_a_varied_flag_may_be_json_or_a_switch_and_no_id_holds_a_private_value(simulate, tmp_path):
    write_load(tmp_path, {"max_requests": 1})
    flags = ['--vary=--hf-overrides={"a":1,"b":[2,3]},hunter2', "--vary=--async-scheduling=true,false"]
    found = json.loads(simulate("--json", "--run-record=r.json", *flags).out)
    assert [one["vary"]["--hf-overrides"] for one in found[::2]] == ['{"a":1,"b":[2,3]}', "hunter2"]
    assert f"{CASE}-hf-overrides-no2-async-scheduling-false" in (stored := (tmp_path / "r.json").read_text())
    assert "hunter2" not in stored


def test_a_varied_flag_wins_over_the_cases_own_keys(tmp_path):
    cases = load_cases([write_load(tmp_path, {}, tp=4, engine={"num_blocks": 70})])
    axes = parse_axes(["--kv-cache-memory-bytes=8G", "-tp=2", "-dp=3"])
    (case,) = with_variations(cases, axes, tmp_path)
    served = as_served(case.deployment, ExtraFlags())
    assert (served.num_blocks, served.gpus, served.dp, case.is_balanced) == (None, 2, 3, True)


def test_a_load_gets_its_own_checks_and_no_other_case_does(run_suite, tmp_path):
    write_load(tmp_path, {"users": 2}, expect={"requests": 32, "min_hit_rate": 0.1}, offload={"gib": 1})
    write_case(tmp_path, "served", CHAT)
    listed = run_suite("--vllm=0.36.0", "--collect-only", "-q").output.splitlines()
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


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    return load_case_record(toy_load(write_load(tmp_path_factory.mktemp("load"), {"users": 4})))


@pytest.fixture
def verdict(cli, tmp_path, measured):
    """Each side is its GPU seconds by seed, and optionally its first tokens."""

    def side(name, gpu, waits=None, is_overloaded=False):
        runs = [
            changed(
                measured.load.runs[0], gpu_seconds=one, first_token_p90_s=wait, is_overloaded=is_overloaded
            )
            for one, wait in zip(gpu, waits or [1] * len(gpu), strict=True)
        ]
        record = record_of({CASE: changed(measured, load=changed(measured.load, runs=runs))})
        (tmp_path / name).write_text(record_text(record))
        return tmp_path / name

    def run(old, new, *arguments, **policy):
        (tmp_path / "policy.yaml").write_text(json.dumps({"version": 1} | policy))
        result = cli(
            "compare", side("old", *old), side("new", *new), "--policy", tmp_path / "policy.yaml", *arguments
        )
        return result.status, result.out + result.err

    return run


STEADY = [100, 100, 100]


@pytest.mark.parametrize(
    ("old", "new", "status", "told"),
    [
        ([STEADY], [STEADY], 0, "did not grow beyond the noise in 1 load"),
        ([STEADY], [[101] * 3], 0, "at most 1.0% more modelled GPU time"),
        ([STEADY], [[102] * 3], 1, f"needs 2.0% more modelled GPU time on {CASE}\n"),
        ([[99, 100, 101]], [[103, 102, 101]], 0, "within the noise"),
        ([[99, 100, 101]], [[109, 110, 111]], 1, "10% more (noise 2.0%)"),
        ([STEADY], [[90] * 3], 0, "10% less"),
        ([STEADY], [STEADY, [1.09] * 3], 0, "9.0% later"),
        ([STEADY], [STEADY, [1.2] * 3], 1, "p90 first token 20% later"),
        ([STEADY], [STEADY, [1.1, 1.2, 1.3]], 0, "1.00 s -> 1.20 s"),
        ([STEADY], [STEADY, [99] * 3, True], 1, f"is overloaded on {CASE}"),
        ([STEADY, [9] * 3, True], [STEADY, [99] * 3, True], 0, "both sides are overloaded"),
        ([STEADY, [9] * 3, True], [[105] * 3, [9] * 3, True], 1, "5.0% more"),
        ([[100]], [[110]], 2, "Give --repeats 4"),
        ([[100]], [[100]], 0, "OK"),
    ],
)
def test_only_a_cost_beyond_the_limit_and_the_noise_blocks(verdict, old, new, status, told):
    found, text = verdict(old, new)
    assert (found, told in text) == (status, True), text


def test_the_policy_sets_both_limits(verdict):
    sides = [STEADY], [[104] * 3, [1.3] * 3]
    assert verdict(*sides, max_gpu_time_percent=5)[0] == 1
    assert verdict(*sides, max_prefill_percent=50, max_first_token_percent=50)[0] == 1
    assert verdict(*sides, max_gpu_time_percent=5, max_first_token_percent=50)[0] == 0
    for_it = [{"case": "*busy", "max_gpu_time_percent": 5}]
    assert verdict(*sides, max_first_token_percent=50, tolerances=for_it)[0] == 0


def test_an_acceptance_needs_a_limit_and_holds_up_to_it(verdict):
    sides, entry = ([STEADY], [[104] * 3]), {"change": "gpu_time:*", "reason": "known", "vllm": ">=0.1"}
    assert "max_gpu_time_percent" in verdict(*sides, accepted=[entry])[1]
    assert [verdict(*sides, accepted=[entry | {"max_gpu_time_percent": most}])[0] for most in (3, 5)] == [
        1,
        0,
    ]
    assert verdict(*sides, "--accept", f"gpu_time:{CASE}")[0] == 0


def test_a_caches_size_is_no_cause_of_its_own(measured):
    def with_blocks(blocks):
        settings = dict.fromkeys(("cache.num_gpu_blocks", "cache.num_gpu_blocks_override"), blocks)
        return changed(measured, deployment=changed(measured.deployment, settings=settings))

    (setting,) = changed_settings(with_blocks(1200), with_blocks(600))
    assert setting.undone.words == ["--num-gpu-blocks-override=1200"]


def test_a_load_is_never_compared_with_a_run_one_at_a_time(cli, tmp_path, measured):
    for name, case in (("loaded", measured), ("served", changed(measured, load=None))):
        (tmp_path / name).write_text(record_text(record_of({CASE: case})))
    assert cli("compare", tmp_path / "served", tmp_path / "loaded").status == 2
    assert cli("compare", tmp_path / "loaded", tmp_path / "served").status == 1
