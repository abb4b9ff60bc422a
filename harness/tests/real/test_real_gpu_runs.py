"""Simulated hit rates are compared with those of published GPU runs. Installs engines.

docs/concepts/validation.md describes each experiment, and names its source.
"""

import json
from collections import Counter
from dataclasses import replace

import pytest

from kvconform.measuring.recording import case_record
from kvconform.support.seeded import RandomStream
from kvconform.support.yaml_files import yaml_text
from loads import failures, write_load
from sized_models import profile_of

_DENSE = {"max_position_embeddings": 32_768, "vocab_size": 151_936, "tie_word_embeddings": True}
QWEN25_1_5B = _DENSE | {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 28,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
}
QWEN3_4B = _DENSE | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "torch_dtype": "float16",
    "num_hidden_layers": 36,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}


def dense_profile(config):
    return replace(profile_of("qwen2.5-32b"), config=config, weights=None, max_model_len=32_768)


def simulate(engine, folder, name, profile, rows, load, sizes, may_skip=()):
    """Run these Mooncake rows under load, require every check to pass, and return the run's metrics."""
    model, trace = folder / f"{name}.profile.yaml", folder / "trace.jsonl"
    model.write_text(yaml_text(profile.as_document(folder) | {"name": name}))
    trace.write_text("\n".join(map(json.dumps, rows)))
    case = write_load(folder, load, model=str(model), source={"file": str(trace)}, engine=sizes)
    evidence = engine.simulate(engine.prepared(case))
    assert failures(evidence, may_skip=may_skip) == {}
    (run,) = case_record(evidence).load.runs
    print(
        f"\nhit rate {percent(run, run.hit_tokens):.2f}%, "
        f"from the CPU tier {percent(run, run.tier_hit_tokens):.2f}%, {run.preemptions} preemptions, "
        f"TTFT p50 {run.first_token_p50_s:.2f} s and p90 {run.first_token_p90_s:.2f} s, "
        f"{run.requests / run.seconds:.2f} requests a second"
    )
    return run


def percent(run, tokens):
    return 100 * tokens / run.prompt_tokens


def turn_row(session, length, output_length, block_size, shared_tokens=0, group=0):
    """Return a row whose prompt has its group's `shared_tokens`, and then the start of its session."""
    blocks = range(-(-length // block_size))
    ids = [group if block < shared_tokens // block_size else 1000 + session for block in blocks]
    return {"input_length": length, "output_length": output_length, "hash_ids": ids, "block_size": block_size}


def quarter_of_mooncake(path):
    """Yield a quarter of the conversations. A row's first rare block id names its conversation."""
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    uses = Counter(block for row in rows for block in set(row["hash_ids"]))
    for row in rows:
        ids = row["hash_ids"]
        if next((block for block in ids if uses[block] <= 50), ids[-1]) % 4 == 0:
            yield row | {
                "input_length": min(row["input_length"], 30_720),
                "output_length": min(row["output_length"], 64),
                "hash_ids": ids[: 30_720 // 512],
            }


@pytest.mark.parametrize(
    ("policy", "gpu_percent", "cpu_percent"),
    [({}, 5.2, 1.4), ({"store_threshold": 2}, 5.2, 5.6)],
    ids=["lru", "store_threshold"],
)
@pytest.mark.parametrize("engine", ["0.31.0"], indirect=True)
def test_a_cpu_tier_hits_as_on_an_a100(engine, tmp_path, mooncake, policy, gpu_percent, cpu_percent):
    connector = {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"cpu_bytes_to_use": 7_340_032_000, "block_size": 512} | policy,
    }
    flags = ["--max-num-seqs", 32, "--kv-transfer-config", connector]
    sizes = {"block_size": 16, "num_blocks": 6144, "hardware": "a100", "args": flags}
    rows = quarter_of_mooncake(mooncake)
    run = simulate(engine, tmp_path, "qwen15", dense_profile(QWEN25_1_5B), rows, {"speedup": 2.62}, sizes)
    assert (run.requests, run.prompt_tokens) == (2887, 29_846_390)
    assert percent(run, run.hit_tokens - run.tier_hit_tokens) == pytest.approx(gpu_percent, abs=0.3)
    assert percent(run, run.tier_hit_tokens) == pytest.approx(cpu_percent, abs=0.3)


@pytest.mark.parametrize(("kv_mib", "hit_percent"), [(2972, 0.9), (3715, 4.0), (4458, 22.5), (7430, 88.0)])
@pytest.mark.parametrize("engine", ["0.35.0"], indirect=True)
def test_a_mamba_model_hits_as_on_an_l40(engine, tmp_path, kv_mib, hit_percent):
    rows = [
        turn_row(session, 2000 + 250 * turn, 16, block_size=50) | {"session_id": session, "timestamp": turn}
        for session in range(16)
        for turn in range(12)
    ]
    flags = (
        "--enable-prefix-caching --language-model-only --prefix-match-unit 16 --max-num-seqs 32 "
        f"--kv-cache-memory-bytes {kv_mib * 2**20}"
    )
    sizes = {"hardware": "l40s", "max_model_len": 8192, "args": flags}
    load = {"users": 16, "think_s": 0}
    may_skip = ["test_kv_stays_true_under_load"]  # On 0.35.0, it cannot follow --prefix-match-unit.
    run = simulate(engine, tmp_path, "qwen35", profile_of("qwen3.5-4b"), rows, load, sizes, may_skip)
    assert percent(run, run.hit_tokens) == pytest.approx(hit_percent, abs=2)


@pytest.mark.parametrize(("system_prompts", "hit_percent"), [(1, 87.95), (64, 69.47)])
@pytest.mark.parametrize("engine", ["0.31.0"], indirect=True)
def test_round_robin_hits_as_on_two_t4s(engine, tmp_path, public_file, system_prompts, hit_percent):
    sessions = json.loads(public_file("sessions.json", "the T4 experiment's").read_text())
    groups = [group % system_prompts for group in sessions["group_of_64"]]
    rows = [
        turn_row(session, 1550 + 100 * turn, 64, block_size=10, shared_tokens=1360, group=groups[session])
        | {"timestamp": round(1000 * (start_s + 6 * turn))}
        for session, start_s in enumerate(sessions["start_s"])
        for turn in range(4)
    ]
    rows.sort(key=lambda row: row["timestamp"])
    speed = {"step_ms": 130, "decode_ms": 5, "prefill_ms": 0.5}
    load = {"replicas": 2, "routing": "round_robin", "speed": speed}
    sizes = {"block_size": 16, "num_blocks": 1537, "max_model_len": 4096, "hardware": "t4"}
    run = simulate(engine, tmp_path, "qwen4", dense_profile(QWEN3_4B), rows, load, sizes)
    assert percent(run, run.hit_tokens) == pytest.approx(hit_percent, abs=0.5)


# Each row has the users, requests, KV tokens and flags, and then the hit rate and TTFT p90 of the GPUs.
ONE_ENGINE = "--tensor-parallel-size 8 --max-num-seqs 1024"
EXPERTS = f"{ONE_ENGINE} --enable-expert-parallel"
RANKS = "--data-parallel-size 8 --max-num-seqs 256 --enable-expert-parallel"
H100_RUNS = [
    (64, 512, 906_304, EXPERTS, 88.2, 0.85),
    (256, 2208, 906_304, EXPERTS, 57.0, 14.0),
    (256, 2208, 1_812_224, f"{EXPERTS} --kv-cache-dtype fp8", 89.0, 4.10),
    (256, 2048, 914_240, ONE_ENGINE, 52.0, 17.9),
    (64, 512, 93_376, RANKS, 49.2, 4.53),
    (256, 2048, 93_376, RANKS, 37.6, 20.3),
]
TURNS_OF_USERS = {64: 572, 256: 2208}


def agent_rows(users):
    """Yield sessions of about 8 turns, each with 610 new tokens and a reply of 200, after 2,005 shared."""
    stream = RandomStream("agents", users)
    turns = [1 + sum(stream.between(0, 1) for _ in range(15)) for _ in range(users)]
    while missing := TURNS_OF_USERS[users] - sum(turns):
        turns[stream.between(0, users - 1)] += 1 if missing > 0 else -1
    for session, count in enumerate(turns):
        for turn in range(count):
            row = turn_row(session, 2005 + 610 + 810 * turn, 200, block_size=64, shared_tokens=2005)
            time = {"delay": stream.between(570, 1430)} if turn else {"timestamp": 0}
            yield row | time | {"session_id": session}


@pytest.mark.parametrize(("users", "requests", "tokens", "flags", "hit_percent", "p90_s"), H100_RUNS)
@pytest.mark.parametrize("engine", ["0.31.0"], indirect=True)
def test_agents_hit_and_wait_as_on_eight_h100s(
    engine, tmp_path, users, requests, tokens, flags, hit_percent, p90_s
):
    load = {"users": users, "max_requests": requests, "replies": "reused"}
    sizes = {"block_size": 64, "num_blocks": tokens // 64, "args": flags}
    run = simulate(engine, tmp_path, "qwen235", profile_of("qwen3-235b-fp8"), agent_rows(users), load, sizes)
    assert percent(run, run.hit_tokens) == pytest.approx(hit_percent, abs=4 if flags == RANKS else 2)
    assert flags == RANKS or run.first_token_p90_s == pytest.approx(p90_s, rel=0.35)


@pytest.mark.parametrize(("users", "requests", "hit_percent"), [(64, 512, 70.0), (256, 2048, 40.4)])
@pytest.mark.parametrize("engine", ["0.31.0"], indirect=True)
def test_agents_behind_dynamo_hit_as_on_eight_h100s(engine, tmp_path, users, requests, hit_percent):
    load = {"users": users, "max_requests": requests, "replies": "reused", "routing": "dynamo"}
    sizes = {"block_size": 64, "num_blocks": 93_376 // 64, "args": RANKS}
    run = simulate(engine, tmp_path, "qwen235", profile_of("qwen3-235b-fp8"), agent_rows(users), load, sizes)
    assert percent(run, run.hit_tokens) == pytest.approx(hit_percent, abs=5)
