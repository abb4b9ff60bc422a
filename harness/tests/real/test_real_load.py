"""Real vLLM in the simulator: compared with a server, and with injected faults. Installs engines."""

import pytest
from packaging.specifiers import SpecifierSet

from kvconform.measuring.recording import case_record
from kvconform.support.directories import BUILT_IN_CASES
from kvconform.support.yaml_files import read_yaml, yaml_text
from loads import AGENTS, failures, write_load
from samples import profile_with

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
        profile = path.with_name("own.profile.yaml")  # Models need distinct names to get their own files.
        profile.write_text(yaml_text(read_yaml(profile, keep_floats_under="config") | {"name": family[:5]}))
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
        ("CrashesUnderConcurrency", [ENDS], "vLLM 0.36.0 died: ValueError"),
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
        ("KeepsOneBlock", ["test_an_idle_engine_holds_no_block"], "while it had no request"),
        ("KeepsHashesOfEvictedBlocks", ["test_kv_stays_true_under_load"], "foreign KV"),
    ],
)
@pytest.mark.parametrize("engine", ["0.36.0"], indirect=True)
def test_a_fault_under_load_fails_its_check(engine, fault, checks, cause):
    found = failures(engine.simulate(engine.prepared(CROWDED), f"--scheduler-cls=under_load.{fault}"))
    assert (list(found), cause in found.get(checks[0], "")) == (checks, True), found


@pytest.mark.parametrize("engine", ["0.36.0"], indirect=True)
def test_an_engine_that_drops_half_of_each_prompt_fails(engine, tmp_path):
    prepared = engine.prepared(write_load(tmp_path, {"users": 4}))
    found = failures(engine.simulate(prepared, "--scheduler-cls=under_load.DropsHalfOfEachPrompt"))
    assert list(found) == ["test_prompts_arrive_whole_under_load", USAGE, COUNTERS], found


@pytest.mark.parametrize("engine", ["0.36.0"], indirect=True)
def test_prefill_is_all_that_the_worker_computed_but_for_the_output(engine):
    evidence = engine.simulate(engine.prepared(CROWDED))
    (run,), (core,) = case_record(evidence).load.runs, evidence.observations[0].engines
    assert run.prefill_tokens == core.computed_tokens - (run.output_tokens - run.requests)
    assert (run.prefill_tokens > run.prompt_tokens - run.hit_tokens, run.has_filled_a_cache) == (True, True)


@pytest.mark.parametrize("engine", ["0.36.0"], indirect=True)
def test_a_dead_cache_misses_the_minimum_hit_rate(engine, tmp_path):
    case = write_load(tmp_path, {"users": 4}, expect={"min_hit_rate": 0.3})
    found = failures(engine.simulate(engine.prepared(case), "--scheduler-cls=under_load.FindsNothing"))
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
    first, second = engine.simulate(prepared), engine.simulate(prepared)
    record = case_record(first)
    assert (failures(first), [hook for hook in record.deployment.hooks if hook.problem]) == ({}, [])
    assert (first.runs, sum(record.hits.observed) > 0) == (second.runs, True)
