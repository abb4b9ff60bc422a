"""Real vLLM on the virtual clock: beside a served run, beside GPUs, and with faults. Installs engines."""

import json

import pytest
from packaging.specifiers import SpecifierSet

from kvconform.measuring.recording import case_record
from kvconform.support.directories import BUILT_IN_CASES
from kvconform.support.seeded import RandomStream
from kvconform.support.yaml_files import read_yaml, yaml_text
from loads import AGENTS, failures, write_load
from samples import profile_with
from sized_models import profile_of

CROWDED = BUILT_IN_CASES / "qwen30/crowded.yaml"


FAMILIES = """
qwen30/churn gptoss/churn gptoss/eagle3 qwen3next/churn qwen3next/mtp-churn deepseek3/churn qwen3chat/tools
smollm2/offload smollm2/ranks-pinned llama4-scout-text gemma4-e4b-text granite-4.0-h-small
"""


@pytest.mark.parametrize("family", FAMILIES.split())
@pytest.mark.parametrize("engine", ["0.22.1", "0.36.0"], indirect=True)
def test_one_user_hits_what_a_server_does_request_by_request(engine, tmp_path, family):
    path = BUILT_IN_CASES / f"{family}.yaml"
    if "/" not in family:
        source = {"generator": "churn", "requests": 60, "blocks": 30, "block_size": 64}
        sizes = {
            "block_size": 64,
            "num_blocks": 700,
            "max_model_len": 2560,
            "args": "--enable-prefix-caching",
        }
        path = write_load(tmp_path, {}, model=profile_with(tmp_path, family), source=source, engine=sizes)
        profile = path.with_name("own.profile.yaml")  # one parent keeps each model's files by its name
        profile.write_text(yaml_text(read_yaml(profile, keeps_floats="config") | {"name": family[:5]}))
    prepared = engine.prepared(path, load=None)
    served, evidence = engine.served(prepared), engine.alone(prepared)
    assert [row.reported_hit for row in evidence.observations[0].requests] == served
    # Only these releases let Mamba hit past the attention layers' KV under MTP (vLLM issue 43559).
    has_wrong_kv = "mtp" in family and engine.suite.options.vllm in SpecifierSet(">=0.20,<0.26")
    assert list(failures(evidence)) == (["test_kv_stays_true_under_load"] if has_wrong_kv else [])
    assert sum(served)


ENDS, LOWER_BOUND = "test_every_request_ends_under_load", "test_a_cache_with_room_hits_under_load"
USAGE, COUNTERS = "test_usage_has_the_true_hits_under_load", "test_counters_add_up_under_load"


@pytest.mark.parametrize(
    ("fault", "checks", "cause"),
    [
        ("CrashesInACrowd", [ENDS], "vLLM 0.36.0 died: ValueError"),
        ("NeverResumes", [ENDS], "vLLM stalled"),
        (
            "ClaimsOneBlockMore",
            [
                "test_no_hit_exceeds_what_was_computed",
                LOWER_BOUND,  # the block that it skips is never cached
                "test_kv_stays_true_under_load",
            ],
            "16",
        ),
        ("FindsNothing", [LOWER_BOUND], "were in the prefix cache"),
        ("DiesAfterItsFirstHit", [LOWER_BOUND], "were in the prefix cache"),
        ("ReportsNoHit", [LOWER_BOUND, USAGE, COUNTERS], "reused only 0 tokens"),
        ("CountsPreemptedAgain", [COUNTERS], "prefix_cache_queries_total grew by"),
        ("KeepsOneBlock", ["test_an_idle_engine_holds_no_block"], "with no request"),
        ("KeepsHashesOfEvictedBlocks", ["test_kv_stays_true_under_load"], "foreign KV"),
    ],
)
@pytest.mark.parametrize("engine", ["0.36.0"], indirect=True)
def test_a_fault_under_load_fails_its_check(engine, fault, checks, cause):
    found = failures(engine.clocked(engine.prepared(CROWDED), f"--scheduler-cls=under_load.{fault}"))
    assert (list(found), cause in found.get(checks[0], "")) == (checks, True), found


@pytest.mark.parametrize("engine", ["0.36.0"], indirect=True)
def test_an_engine_that_drops_half_of_each_prompt_fails(engine, tmp_path):
    prepared = engine.prepared(write_load(tmp_path, {"users": 4}))
    found = failures(engine.clocked(prepared, "--scheduler-cls=under_load.DropsHalfOfEachPrompt"))
    assert list(found) == ["test_prompts_arrive_whole_under_load", USAGE, COUNTERS], found


@pytest.mark.parametrize("engine", ["0.36.0"], indirect=True)
def test_prefill_is_all_that_the_worker_computed_but_for_the_output(engine):
    evidence = engine.clocked(engine.prepared(CROWDED))
    (run,), (core,) = case_record(evidence).load.runs, evidence.observations[0].engines
    assert run.prefill_tokens == core.computed_tokens - (run.output_tokens - run.requests)
    assert (run.prefill_tokens > run.prompt_tokens - run.hit_tokens, run.has_filled_a_cache) == (True, True)


@pytest.mark.parametrize("engine", ["0.36.0"], indirect=True)
def test_a_dead_cache_misses_the_minimum_hit_rate(engine, tmp_path):
    case = write_load(tmp_path, {"users": 4}, expect={"min_hit_rate": 0.3})
    found = failures(engine.clocked(engine.prepared(case), "--scheduler-cls=under_load.FindsNothing"))
    assert "test_hit_rate_under_load_is_at_least_the_minimum" in found


@pytest.mark.parametrize(
    "keys",
    [
        {"dp": 2},
        {
            "model": "qwen3next",
            "tp": 2,
            "engine": {"args": "--enable-expert-parallel --enable-prefix-caching"},
        },
        {"engine": {"args": "--no-async-scheduling --reasoning-parser qwen3 --enable-lora"}},
        {"engine": {"args": ["--speculative-config", {"method": "ngram", "num_speculative_tokens": 3}]}},
        {
            "model": "smollm2",
            "offload": {"num_tokens": 9000},
            "engine": {"num_blocks": 100, "block_size": 16},
        },
    ],
    ids=["balancer", "experts", "flags", "ngram", "offload"],
)
@pytest.mark.parametrize("engine", ["0.36.0"], indirect=True)
def test_what_a_served_case_takes_passes_under_load_and_gives_one_result(engine, tmp_path, keys):
    source = AGENTS | {"prefix_tokens": 1400 if "tp" in keys else 128}
    prepared = engine.prepared(
        write_load(tmp_path, {"users": 8, "replicas": 2, "replies": "reused"}, source=source, **keys)
    )
    first, second = engine.clocked(prepared), engine.clocked(prepared)
    record = case_record(first)
    assert (failures(first), [hook for hook in record.deployment.hooks if hook.problem]) == ({}, [])
    assert (first.runs, sum(record.hits.observed) > 0) == (second.runs, True)


# From richajoy/moe-agentic-serving-benchmark at 0b133e83: users, requests, KV tokens and flags, and then
# what 8 H100s gave as the hit rate and as the p90 first token. The validation page has it.
ONE_ENGINE = "--tensor-parallel-size 8 --max-num-seqs 1024"
EXPERTS = f"{ONE_ENGINE} --enable-expert-parallel"
RANKS = "--data-parallel-size 8 --max-num-seqs 256 --enable-expert-parallel"
GPU_ROWS = [
    (64, 512, 906_304, EXPERTS, 88.2, 0.85),
    (256, 2208, 906_304, EXPERTS, 57.0, 14.0),
    (256, 2208, 1_812_224, f"{EXPERTS} --kv-cache-dtype fp8", 89.0, 4.10),
    (256, 2048, 914_240, ONE_ENGINE, 52.0, 17.9),
    (64, 512, 93_376, RANKS, 49.2, 4.53),
    (256, 2048, 93_376, RANKS, 37.6, 20.3),
]
TURNS_OF_USERS = {64: 572, 256: 2208}


def agent_rows(users):
    """That benchmark's sessions: about 8 turns of 610 new tokens and a reply of 200, after 2,005 shared."""
    stream = RandomStream("agents", users)
    turns = [1 + sum(stream.between(0, 1) for _ in range(15)) for _ in range(users)]
    while missing := TURNS_OF_USERS[users] - sum(turns):
        turns[stream.between(0, users - 1)] += 1 if missing > 0 else -1
    for session, count in enumerate(turns):
        for turn in range(count):
            length = 2005 + 610 + 810 * turn
            ids = [0 if block < 2005 // 64 else session + 1 for block in range(-(-length // 64))]
            row = {"session_id": session, "input_length": length, "output_length": 200, "hash_ids": ids}
            yield (
                row
                | {"block_size": 64}
                | ({"delay": stream.between(570, 1430)} if turn else {"timestamp": 0})
            )


@pytest.mark.parametrize(("users", "requests", "tokens", "flags", "hit_percent", "p90_s"), GPU_ROWS)
@pytest.mark.parametrize("engine", ["0.31.0"], indirect=True)
def test_the_default_speed_comes_near_the_gpus(
    engine, tmp_path, users, requests, tokens, flags, hit_percent, p90_s
):
    profile = profile_of("qwen3-235b-fp8").as_document(tmp_path) | {"name": "qwen235"}
    (model := tmp_path / "qwen235.profile.yaml").write_text(yaml_text(profile))
    (trace := tmp_path / "agents.jsonl").write_text("\n".join(map(json.dumps, agent_rows(users))))
    load = {"users": users, "max_requests": requests, "replies": "reused"}
    sizes = {"block_size": 64, "num_blocks": tokens // 64, "args": flags}
    case = write_load(tmp_path, load, model=str(model), source={"file": str(trace)}, engine=sizes)
    evidence = engine.clocked(engine.prepared(case))
    (run,) = case_record(evidence).load.runs
    found = 100 * run.hit_tokens / run.prompt_tokens
    print(f"\n{found:.1f}%", run.preemptions, run.first_token_p90_s, run.requests / run.seconds)
    assert (failures(evidence), found) == ({}, pytest.approx(hit_percent, abs=4 if flags == RANKS else 2))
    assert flags == RANKS or run.first_token_p90_s == pytest.approx(p90_s, rel=0.35)
