"""Sliding-window, Mamba, MLA and speculative models on real vLLM. Installs engines."""

import json

import pytest

from kvconform.cases.downloads import TraceAccess
from kvconform.cases.loading import load_cases
from kvconform.cases.workload import load_workload
from kvconform.traces.writer import mooncake_rows
from samples import CHAT, CONFIGS, profile_with, write_case, write_rows

RELEASES = ["0.22.1", "0.29.0", "0.35.0", "0.36.0"]
CACHING = "--enable-prefix-caching"
SHADOW = "test_reused_kv_is_that_of_the_prefix"


def speculating(method, tokens, **more):
    return f"--speculative-config={json.dumps({'method': method, 'num_speculative_tokens': tokens} | more)}"


# A model, its flags, and the blocks that it gets at a block size of 16 and of 64.
DEPLOYMENTS = {
    "window": ("gptoss", [], 1100, 280),
    "mamba": ("qwen3next", [CACHING], 44, 44),
    "mla": ("deepseek3", [], 600, 150),
    "mtp": ("qwen3next", [CACHING, speculating("mtp", 3)], 76, 76),
    "eagle3": ("gptoss", [speculating("eagle3", 3, model=str(CONFIGS / "eagle3-draft"))], 1100, 280),
    "ngram": ("gptoss", [speculating("ngram", 2, prompt_lookup_max=3)], 1100, 280),
}
WORKLOADS = {
    "churn": {"generator": "churn", "requests": 60, "documents": 6, "blocks": 80, "block_size": 64},
    "turns": {"generator": "chat", "sessions": 10, "turns": 6, "prefix_tokens": 1200, "turn_tokens": 800},
    "agents": {"generator": "agent", "sessions": 8, "turns": 4, "prefix_tokens": 1800, "turn_tokens": 700},
}


@pytest.mark.parametrize("kind", DEPLOYMENTS)
@pytest.mark.parametrize("vllm", RELEASES)
def test_under_eviction_every_request_equals_the_estimate(run_suite, cli, tmp_path, vllm, kind):
    model, flags, *blocks = DEPLOYMENTS[kind]
    flags = [*flags, f"--num-gpu-blocks-override={blocks[vllm >= '0.35.0']}", "--max-model-len=8192"]
    for name, source in WORKLOADS.items():
        for seed in (101, 102):
            spec = {"model": model, "source": source | {"seed": seed}, "engine": {"args": flags}}
            write_case(tmp_path, f"{name}{seed}", CHAT | spec)
    result = run_suite(f"--vllm={vllm}", "-k", "hits_equal or reused_kv", "--no-skips", "--shrink-budget=0")
    hits_past_its_kv = kind == "mtp" and vllm == "0.22.1"
    assert result.checks("failed") == ({SHADOW} if hits_past_its_kv else set()), result.output
    assert result.status == hits_past_its_kv

    # The estimate must also be right when it is made from the model's config and the flags alone.
    printed = cli(
        "layout", f"--vllm={vllm}", f"--profile={model}", "--json", *(f"--vllm-arg={flag}" for flag in flags)
    )
    assert printed.status == 0, printed.err
    (layout := tmp_path / "layout.json").write_text(printed.out)
    lost = 0
    for case in load_cases([tmp_path / "cases"]):
        trace = load_workload(case, TraceAccess()).trace
        source = write_rows(tmp_path / "trace.jsonl", mooncake_rows(trace))
        options = ["-i", source, f"--trace-block-size={trace.block_size}", "--layout", layout, "--json"]
        bounded, unbounded = (
            json.loads(cli("estimate", *options, *more).out)["estimated_prefix_reuse"]
            for more in ([], ["--num-blocks=1000000"])
        )
        assert bounded["per_request"] == result.record["cases"][case.id]["hits"]["observed"]
        lost += unbounded["hit_tokens"] - bounded["hit_tokens"]
    assert lost > 0


@pytest.mark.parametrize("kind", ["window", "mamba", "mla", "mtp", "eagle3"])
def test_the_shadow_kv_raises_no_alarm_under_preemption(run_suite, tmp_path, kind):
    model, flags, _, blocks = DEPLOYMENTS[kind]
    for seed in (101, 102):
        source = WORKLOADS["agents"] | {"seed": seed, "sessions": 6, "turns": 2, "turn_tokens": 1200}
        engine = {"args": flags, "num_blocks": blocks, "max_model_len": 8192}
        write_case(
            tmp_path,
            f"crowd{seed}",
            CHAT,
            model=model,
            source=source,
            engine=engine,
            output_tokens=900,
            concurrency=12,
        )
    result = run_suite("--vllm=0.35.0", "-k", "stays_true or hits_equal", "--no-skips")
    assert (result.status, "test_kv_stays_true_under_preemption" in result.checks("passed")) == (0, True), (
        result.output
    )


@pytest.mark.parametrize(("vllm", "wrong"), [("0.22.1", True), ("0.35.0", False)])
def test_the_shadow_kv_finds_the_hit_that_reaches_past_its_kv(run_suite, tmp_path, vllm, wrong):
    """vLLM issue 43559. Two prompts share four blocks of 560, but attention has KV for only three."""
    rows = [{"input_length": 2850, "output_length": 1, "hash_ids": [1, 2, 3, 4, end, end]} for end in (7, 9)]
    engine = {"args": [CACHING, speculating("mtp", 2)], "max_model_len": 8192}
    write_case(
        tmp_path, "two", CHAT, model="qwen3next", source={"block_size": 560, "requests": rows}, engine=engine
    )
    result = run_suite(f"--vllm={vllm}", "-k", "reused_kv or hits_equal")
    assert result.checks("failed") == ({SHADOW} if wrong else set()), result.output
    assert ("reused 2240 tokens, and read missing or foreign KV for 560" in result.output) == wrong


@pytest.mark.parametrize(
    ("vllm", "changes", "tp", "note"),
    [
        ("0.11.2", {}, 1, "Two small layers of full attention stand in"),
        ("0.11.2", {}, 2, "Two small layers of full attention stand in"),
        ("0.35.0", {}, 3, "3 does not divide the model's heads"),
        (
            "0.35.0",
            {"hidden_act": "no such function", "mlp_only_layers": [0]},
            1,
            "because the model cannot be built: ",
        ),
    ],
)
def test_a_full_attention_model_falls_back_with_a_note(run_suite, tmp_path, vllm, changes, tp, note):
    model = profile_with(tmp_path, "qwen3-30b-a3b", **changes) if changes else "qwen30"
    write_case(tmp_path, "chat", CHAT, model=model, tp=tp)
    result = run_suite(f"--vllm={vllm}", "-k", "hits_equal or reused_kv", "--no-skips")
    assert (result.status, note in result.output) == (0, True), result.output


def test_any_other_model_that_cannot_be_built_gets_the_cause(run_suite, tmp_path):
    write_case(
        tmp_path, "chat", CHAT, model=profile_with(tmp_path, "deepseek-v3", hidden_act="no such function")
    )
    result = run_suite("--vllm=0.35.0", "-k", "hits_equal")
    assert (result.status, "Unsupported activation" in result.output) == (2, True), result.output


def test_a_release_without_rules_skips_only_the_exact_check(run_suite, tmp_path):
    write_case(tmp_path, "chat", CHAT, model="gptoss")
    result = run_suite("--vllm=0.35.0", "--assume-rules=0.32.0", "-m", "live")
    assert (result.status, result.checks("skipped")) == (0, {"test_hits_equal_the_estimate"}), result.output
    hits = result.record["cases"]["gptoss-trace-chat"]["hits"]
    assert (hits["expected"], sum(hits["observed"]) > 0) == (None, True)


def test_a_length_that_is_fitted_to_the_cache_reaches_the_worker(run_suite, tmp_path):
    write_case(tmp_path, "chat", CHAT, model="gptoss", engine={"num_blocks": 100})
    result = run_suite("--vllm=0.36.0", "-k", "hits_equal", "--no-skips")
    assert result.status == 0, result.output
    assert result.record["cases"]["gptoss-trace-chat"]["layout"]["max_model_len"] < 6400
