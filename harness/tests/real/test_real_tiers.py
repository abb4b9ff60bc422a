"""KV connectors on real releases: on a server, under load and under fault injection. Installs engines."""

import gzip
import json
import math
from dataclasses import replace
from random import Random

import pytest

from kvconform.cases.fault_injection import fault_injection_cases, is_sized_from_layout, sized_for
from kvconform.cases.loading import load_cases
from kvconform.errors import ReleaseFailure
from kvconform.load import Load
from kvconform.measuring.recording import case_record
from kvconform.models.profiles import load_profile
from kvconform.support.directories import FIXTURES
from kvconform.support.yaml_files import yaml_text
from loads import AGENTS, failures, inline, write_load
from samples import RECORDED, TRICKY

NEWEST, WITH_LMCACHE, NEWEST_PAIR = "0.36.0", "0.32.0,0.5.5", "0.32.0,0.5.7.post1"
MTP = ["--speculative-config", {"method": "mtp", "num_speculative_tokens": 2}]
DRAFT = {"method": "eagle3", "model": str(FIXTURES / "models/gptoss-eagle3"), "num_speculative_tokens": 2}
FAMILIES = {
    "plain": ("qwen30", 4, []),
    "mamba": ("qwen3next", 3, []),
    "mamba-mtp": ("qwen3next", 3, MTP),
    "sliding-window": ("gptoss", 1, []),
    "sliding-window-eagle": ("gptoss", 1, ["--speculative-config", DRAFT]),
    "mla": ("deepseek3", 8, []),
}
"""Each family's model, the GiB of its cache on each of four GPUs, and its flags."""
USERS = {
    "users": 96,
    "replies": "reused",
    "speed": {"step_ms": 8, "decode_ms": 0.08, "prefill_ms": 0.025, "tier_gb_s": 25},
}


def write_family(folder, family, connector, load, gib=64, env=None, **keys):
    model, cache_gib, flags = FAMILIES[family]
    args = [*flags, "--enable-prefix-caching", f"--kv-cache-memory-bytes={cache_gib * 2**30}"]
    if connector == "nixl":
        load = load | {"prefill_replicas": 1}
    elif connector:
        keys[connector] = {"gib": gib}
    engine = {"max_model_len": 20_000, "args": args, "env": env or {}}
    return write_load(folder, load, model=model, tp=4, engine=engine, **keys)


def write_agents(folder):
    """Write a trace of agent sessions that share a prefix of 2,005 tokens, and return it as a source.

    A session has about 8 turns, 5 s apart. Each adds 210 to 1,010 tokens and gets a reply of 32.
    """
    chance, rows = Random(1), []
    chance.getrandbits(32)  # The prototype draws its text here, so this gives the same sessions.
    for session, turns in enumerate([max(math.ceil(chance.gauss(8, 2)), 1) for _ in range(USERS["users"])]):
        length, time = 2005 - 32, {"timestamp": 0}
        for _ in range(turns):
            length += 32 + chance.randint(210, 1010)
            chance.getrandbits(32)
            ids = [0 if block < 2005 // 64 else session + 1 for block in range(-(-length // 64))]
            row = {"session_id": session, "input_length": length, "output_length": 32, "hash_ids": ids}
            rows.append(row | time | {"block_size": 64})
            time = {"delay": round(max(chance.gauss(5000, 1250), 0))}
    (path := folder / "agents.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return {"file": str(path)}


def hit_percent(engine, path):
    evidence = engine.simulate(engine.prepared(path))
    (run,) = case_record(evidence).load.runs
    assert failures(evidence) == {}
    print(f"\n{100 * run.hit_tokens / run.prompt_tokens:.1f}%")
    return 100 * run.hit_tokens / run.prompt_tokens


@pytest.mark.parametrize(
    ("family", "percents"),
    [
        ("plain", (53.1, 87.3, 87.6)),
        ("mamba", (45.3, 84.7, 84.7)),
        ("mamba-mtp", (43.9, 84.7, 84.7)),
        ("sliding-window", (48.9, 87.0, 87.0)),
        ("sliding-window-eagle", (46.9, 87.0, 87.0)),
    ],
)
@pytest.mark.parametrize("engine", [NEWEST], indirect=True)
def test_a_tier_gives_back_what_the_cache_loses(engine, tmp_path, family, percents):
    """The expected hit rates are from a separate prototype, on the same sessions."""
    source = write_agents(tmp_path)
    found = [
        hit_percent(engine, write_family(tmp_path, family, connector, USERS, source=source))
        for connector in (None, "offload", "simple_offload")
    ]
    assert found == pytest.approx(percents, abs=2)


@pytest.mark.parametrize(
    ("gib", "env", "percent"),
    [
        (16, {}, 86.5),
        (4, {}, 53.6),
        (4, {"LMCACHE_LOCAL_DISK": "disk", "LMCACHE_MAX_LOCAL_DISK_SIZE": 64}, 86.5),
    ],
)
@pytest.mark.parametrize("engine", [WITH_LMCACHE], indirect=True)
def test_lmcache_helps_once_it_is_larger_than_the_cache(engine, tmp_path, gib, env, percent):
    case = write_family(
        tmp_path, "plain", "lmcache_in_process", USERS, gib, env, source=write_agents(tmp_path)
    )
    assert hit_percent(engine, case) == pytest.approx(percent, abs=2)


@pytest.mark.parametrize(
    ("engine", "family", "connector"),
    [
        *(
            (NEWEST, family, connector)
            for connector in ("offload", "simple_offload")
            for family in ("plain", "mamba-mtp")
        ),
        (NEWEST, "sliding-window", "offload"),
        (WITH_LMCACHE, "plain", "lmcache_in_process"),
        (NEWEST_PAIR, "mla", "lmcache"),
    ],
    indirect=["engine"],
    scope="module",
)
def test_one_user_hits_through_a_connector_what_a_server_does(engine, tmp_path, family, connector):
    source = {"generator": "churn", "requests": 60, "documents": 16, "blocks": 16, "block_size": 256}
    (small,) = fault_injection_cases(load_cases([write_family(tmp_path, family, connector, {})]))
    path = write_family(tmp_path, family, connector, {}, source=source)
    deployment = small.deployment
    if is_sized_from_layout(deployment):
        with engine.servers.start_simulator(small) as simulator:
            deployment = sized_for(deployment, simulator.layout)
    prepared = engine.prepared(path, load=None, deployment=deployment)
    served, (run,) = engine.served(prepared), engine.alone(prepared).observations
    assert ([row.reported_hit for row in run.requests], any(row.external_hit for row in run.requests)) == (
        served,
        True,
    )


@pytest.mark.parametrize("engine", ["0.22.1", "0.35.0"], indirect=True)
def test_one_user_hits_what_was_recorded(engine, tmp_path):
    recorded = map(json.loads, gzip.decompress((RECORDED / "vllm/offload.jsonl.gz").read_bytes()).split())
    for one in (one for one in recorded if one["vllm"] == engine.suite.options.vllm):
        keys = {
            "source": inline(*((0, at, *row) for at, row in enumerate(one["requests"]))),
            "engine": {
                "block_size": 16,
                "num_blocks": one["num_blocks"],
                "max_model_len": 16 * (one["num_blocks"] - 1),
            },
            "offload": {"num_tokens": 16 * one["cpu_blocks"]},
        }
        (run,) = engine.alone(engine.prepared(write_load(tmp_path, {}, **keys))).observations
        assert [row.hit for row in run.requests] == list(map(sum, one["hits"]))


@pytest.mark.parametrize(
    ("engine", "connector", "counts_it"),
    [
        (NEWEST, "offload", True),
        (NEWEST, "simple_offload", False),
        (NEWEST, "nixl", True),
        (NEWEST_PAIR, "lmcache", False),
    ],
    indirect=["engine"],
    scope="module",
)
def test_which_connectors_count_the_last_token_of_a_prompt_that_they_supply(
    engine, tmp_path, connector, counts_it
):
    rows = [(at, 9 * at, 1024, 1, [4 * (at % 3) + block for block in range(4)]) for at in range(4)]
    keys = {
        "source": inline(*rows, block_size=256),
        "engine": {"block_size": 16, "num_blocks": 70, "max_model_len": 1040},
        **({} if connector == "nixl" else {connector: {"gib": 8}}),
    }
    load = {"prefill_replicas": 1} if connector == "nixl" else {}
    evidence = engine.simulate(engine.prepared(write_load(tmp_path, load, **keys)))
    last = evidence.observations[0].requests[-1]
    assert (last.external_hit > 0, last.reported_hit - last.hit, failures(evidence)) == (True, counts_it, {})


def inject_faults(engine, folder, family, connector, *flags, seeds=1):
    (case,) = fault_injection_cases(load_cases([write_family(folder, family, connector, {})]))
    return engine.simulate(engine.suite.prepared(case, engine.folder), *flags, seeds=seeds)


@pytest.mark.parametrize("connector", ["offload", "simple_offload", "nixl"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("engine", [NEWEST], indirect=True)
def test_twenty_seeds_of_fault_injection_raise_no_alarm(engine, tmp_path, family, connector):
    evidence = inject_faults(engine, tmp_path, family, connector, seeds=20)
    rows = [row for run in evidence.observations for row in run.all_requests]
    assert (failures(evidence), len(evidence.runs)) == ({}, 20)
    assert any(row.external_hit for row in rows)
    assert any(row.cut_short_by for row in rows)


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        ("NeverUnlocks", "test_an_idle_tier_holds_no_lock"),
        ("FetchesOtherChunks", "test_kv_stays_true_under_load"),
        ("CountsBackwards", "test_no_counter_goes_down"),
    ],
)
@pytest.mark.parametrize("engine", [NEWEST], indirect=True)
def test_a_fault_in_a_tier_fails_its_check(engine, tmp_path, fault, check):
    assert list(
        failures(
            inject_faults(
                engine, tmp_path, "plain", "offload", f"--scheduler-cls=under_load.{fault}", seeds=4
            )
        )
    ) == [check]


@pytest.mark.parametrize(
    ("family", "args", "kinds", "is_true"),
    [
        ("mla", [], ["slow_copies"], True),
        ("sliding-window", [], [], True),
        ("sliding-window", [], ["slow_copies"], False),
        ("mamba", ["--separate-object-groups"], [], True),
        ("mamba", [], [], False),
    ],
)
@pytest.mark.parametrize("engine", [NEWEST_PAIR], indirect=True)
def test_the_shadow_kv_goes_through_lmcaches_server(engine, tmp_path, family, args, kinds, is_true):
    """docs/concepts/regressions.md explains the two cases in which LMCache returns wrong KV."""
    (small,) = fault_injection_cases(
        load_cases([write_family(tmp_path, family, None, {}, lmcache={"args": args})])
    )
    case = replace(small, id=tmp_path.name, load=Load(hostile=tuple(kinds)))
    evidence = engine.simulate(engine.suite.prepared(case, engine.folder), seeds=3)
    assert any(row.external_hit for row in evidence.observations[0].requests)
    assert list(failures(evidence)) == ([] if is_true else ["test_kv_stays_true_under_load"])


@pytest.mark.parametrize("engine", [NEWEST], indirect=True)
def test_a_cpu_tier_with_pd_disaggregation_runs_as_written(engine, tmp_path):
    offload = {
        "kv_connector": "OffloadingConnector",
        "kv_connector_extra_config": {"cpu_bytes_to_use": 2**33},
    }
    parts = [{"kv_role": "kv_both"} | part for part in ({"kv_connector": "NixlConnector"}, offload)]
    both = {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"connectors": parts},
    }
    sizes = {
        "block_size": 16,
        "num_blocks": 200,
        "max_model_len": 3000,
        "args": ["--kv-transfer-config", both],
    }
    evidence = engine.simulate(
        engine.prepared(
            write_load(
                tmp_path,
                {"users": 8, "prefill_replicas": 1},
                source=AGENTS | {"turn_tokens": 600},
                engine=sizes,
            )
        )
    )
    (run,) = case_record(evidence).load.runs
    assert (failures(evidence), run.tier_hit_tokens > 0, run.decode_pool.pulled_tokens > 0) == (
        {},
        True,
        True,
    )


@pytest.mark.parametrize("version", ["3.2", "4"])
@pytest.mark.parametrize("engine", [NEWEST], indirect=True)
def test_deepseeks_sparse_attention_is_built_and_hits(engine, tmp_path, version):
    model = FIXTURES / "regressions/deepseek4.profile.yaml"
    if version == "3.2":
        profile = load_profile("deepseek3").as_document(tmp_path) | {"name": "deepseek32"}
        indexer = {"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128}
        profile["config"] |= indexer | {
            "architectures": ["DeepseekV32ForCausalLM"],
            "model_type": "deepseek_v32",
        }
        (model := tmp_path / "deepseek32.profile.yaml").write_text(yaml_text(profile))
    source = {"generator": "agent", "sessions": 2, "turns": 3}
    sizes = {"max_model_len": 8192, "args": "--enable-prefix-caching --kv-cache-dtype=fp8"}
    evidence = engine.simulate(
        engine.prepared(write_load(tmp_path, {"users": 1}, model=str(model), source=source, engine=sizes))
    )
    assert all(row.hit >= 3584 for row in evidence.observations[0].requests[2:])


@pytest.mark.parametrize("engine", [WITH_LMCACHE], indirect=True)
def test_an_lmcache_that_fails_to_start_is_a_failure(engine, tmp_path):
    case = write_family(tmp_path, "plain", "lmcache_in_process", {}, env={"LMCACHE_CACHE_POLICY": "UNKNOWN"})
    with pytest.raises(ReleaseFailure, match="so vLLM would silently recompute everything"):
        engine.simulate(engine.prepared(case))


def test_an_lmcache_that_no_longer_imports_blocks(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli("init", "--config", TRICKY / "deployments/helm-values.yaml").status == 0
    result = cli("gate", WITH_LMCACHE, "0.32.0,0.5.7.post1", "-k", "own-load-low", "--repeats=1")
    assert (result.status, "No module named 'lmcache." in result.out.splitlines()[0]) == (1, True), result.out


@pytest.mark.parametrize("engine", ["0.15.1", "0.19.1"], indirect=True)
def test_an_old_release_has_its_external_hits_under_load(engine, tmp_path):
    # The last two requests repeat evicted prompts, one with a further token and one exactly.
    prompts = [(1024, 0), (1024, 1), (1024, 2), (1025, 0), (1024, 1)]
    rows = [
        (at, 9 * at, length, 1, [4 * document + block for block in range(4)])
        for at, (length, document) in enumerate(prompts)
    ]
    flags = "--disable-hybrid-kv-cache-manager"  # These releases refuse a CPU tier without it.
    sizes = {"block_size": 16, "num_blocks": 66, "max_model_len": 1040, "args": flags}
    case = write_load(tmp_path, {}, source=inline(*rows, block_size=256), engine=sizes, offload={"gib": 8})
    evidence = engine.simulate(engine.prepared(case))
    found = [(request.reported_hit, request.external_hit) for request in evidence.observations[0].requests]
    assert found == [(0, 0), (0, 0), (0, 0), (1024, 1024), (1023, 1023)]
