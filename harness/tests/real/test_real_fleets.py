"""Routers, shared tiers, separate pools and parallelism on real releases. Installs engines."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from kvconform.cases.fault_injection import fault_injection_cases
from kvconform.cases.loading import load_cases
from kvconform.measuring.recording import case_record
from kvconform.support.yaml_files import read_yaml, yaml_text
from loads import AGENTS, failures, inline, write_load
from samples import TRICKY

NEWEST, WITH_LMCACHE = "0.36.0", "0.32.0,0.5.7.post1"
FLEETS = TRICKY / "deployments/fleets"
SESSIONS = AGENTS | {"sessions": 24, "turns": 6, "turn_tokens": 600}
SMALL = {"max_model_len": 8192, "num_blocks": 3000}
TWICE = inline(*((at, 10 * at, 1025, 2, [1, 2, 10 + at]) for at in range(2)), block_size=512)
"""Two prompts with the same first 1,024 tokens, which round robin sends to different replicas."""


def filesystem(gib=1):
    tiers = {"spec_name": "TieringOffloadingSpec", "secondary_tiers": [{"type": "fs", "root_dir": "/kv"}]}
    extra = tiers | {"cpu_bytes_to_use": int(gib * 2**30)}
    config = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}
    return {"engine": SMALL | {"args": ["--kv-transfer-config", config]}}


def run(engine, folder, load, /, *flags, **keys):
    evidence = engine.simulate(engine.prepared(write_load(folder, load, **keys)), *flags)
    assert failures(evidence) == {}
    return evidence


def totals(evidence):
    return case_record(evidence).load.runs[0]


@pytest.mark.parametrize("engine", ["0.22.1", NEWEST], indirect=True)
@pytest.mark.parametrize("model", ["qwen30", "gptoss"])
def test_the_routers_that_follow_prefixes_hit_more_than_a_random_choice(engine, tmp_path, model):
    hits = {}
    for routing in ("random", "cache_aware", "llm_d", "llm_d_precise", "dynamo"):
        load = {"users": 12, "replicas": 4, "routing": routing}
        hits[routing] = totals(
            run(engine, tmp_path, load, source=SESSIONS, engine=SMALL, model=model)
        ).hit_tokens
    print(hits)
    assert min(hits, key=hits.get) == "random"
    for routing in ("llm_d_precise", "dynamo"):
        load = {"users": 12, "replicas": 4, "routing": routing, "router": {"kv_events": False}}
        blind = run(engine, tmp_path, load, source=SESSIONS, engine=SMALL, model=model)
        assert totals(blind).hit_tokens < 0.9 * hits[routing]


def test_the_gate_blocks_on_a_release_that_drops_its_stored_events(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("faults")))
    write_load(
        tmp_path, {"users": 12, "replicas": 4, "routing": "llm_d_precise"}, source=SESSIONS, engine=SMALL
    )
    result = cli("gate", NEWEST, NEWEST, "--new-arg=--scheduler-cls=under_load.DropsStoredEvents")
    print(result.out)
    assert (result.status, "Misses: routing grew by" in result.out) == (1, True)


def with_a_shared_volume():
    """Return a manifest of three replicas whose filesystem tier is on one volume."""
    flag, config = filesystem()["engine"]["args"]
    container = {
        "image": f"vllm/vllm-openai:v{NEWEST}",
        "args": ["Qwen/Qwen3-30B-A3B", flag, json.dumps(config)],
        "volumeMounts": [{"name": "kv", "mountPath": "/kv"}],
    }
    pod = {"containers": [container], "volumes": [{"name": "kv", "persistentVolumeClaim": {}}]}
    spec = {"replicas": 3, "template": {"spec": pod}}
    return yaml_text(
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "llm"}, "spec": spec}
    )


@pytest.mark.parametrize(
    ("manifest", "edit", "cause"),
    [
        (
            (FLEETS / "split-pools.yaml").read_text().replace("0.35.0", NEWEST),
            ("replicas: 1", "replicas: 3"),
            "the number of prefill replicas changed from 1 to 3",
        ),
        (
            with_a_shared_volume(),
            ("persistentVolumeClaim", "emptyDir"),
            "the replicas' tier changed from shared to private",
        ),
    ],
    ids=["prefill replicas", "shared tier"],
)
def test_the_gate_names_a_change_of_the_fleet_as_the_cause(cli, tmp_path, monkeypatch, manifest, edit, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old.yaml").write_text(manifest)
    (tmp_path / "new.yaml").write_text(manifest.replace(*edit))
    write_load(tmp_path, {"users": 8}, source=SESSIONS, engine=SMALL | {"config": "../old.yaml"})
    result = cli("gate", "old.yaml", "new.yaml", "-m", "not hostile and not boundaries")
    print(result.out)
    assert (result.status, cause in result.out) == (1, True)


@pytest.mark.parametrize(
    ("engine", "keys"),
    [
        (NEWEST, filesystem()),
        ("0.28.0", filesystem()),
        (WITH_LMCACHE, {"engine": SMALL, "lmcache": {"gib": 4}}),
    ],
    ids=["filesystem", "filesystem-0.28.0", "lmcache"],
    indirect=["engine"],
    scope="module",
)
class TestASharedTier:
    def test_a_prefix_that_one_replica_computed_hits_on_another(self, engine, tmp_path, keys):
        for is_shared, hit in ((True, 1024), (False, 0)):
            evidence = run(engine, tmp_path, {"replicas": 2, "shared_tier": is_shared}, source=TWICE, **keys)
            outcomes = [(one.engine, one.hit, one.wrong_kv) for one in evidence.observations[0].requests]
            assert outcomes == [(0, 0, 0), (1, hit, 0)]

    def test_the_shadow_kv_holds_under_fault_injection(self, engine, tmp_path, keys):
        cases = load_cases([write_load(tmp_path, {"replicas": 3, "shared_tier": True}, **keys)])
        (small,) = fault_injection_cases(cases)
        evidence = engine.simulate(
            engine.suite.prepared(replace(small, id=tmp_path.name), engine.folder), seeds=5
        )
        found = failures(evidence)
        print(found)
        # These two bugs of LMCache with aborted requests are in fixtures/known-deviations.yaml.
        known = {"test_every_request_ends_under_load", "test_an_idle_tier_holds_no_lock"}
        assert found.keys() <= (known if "lmcache" in keys else set())
        finished = [run for run in evidence.runs if not run.fault]
        assert [(run.request.seed, bool(run.request.faults)) for run in finished] == [
            (n, True) for n in range(5)
        ]
        for observed in map(evidence.observation_of, finished):
            assert len(observed.engines) == 2
            assert any(one.external_hit and one.wrong_kv == 0 for one in observed.requests)


@pytest.mark.parametrize("engine", [WITH_LMCACHE], indirect=True)
@pytest.mark.parametrize("fault", ["failed_loads", "resets"])
def test_a_shared_lmcache_server_holds_under_the_faults_that_its_known_crash_hides(engine, tmp_path, fault):
    config = {
        "kv_connector": "LMCacheMPConnector",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
    }
    sizes = {"num_blocks": 800, "max_model_len": 4608, "args": ["--kv-transfer-config", config]}
    load = {"replicas": 2, "shared_tier": True, "hostile": ["slow_copies", fault]}
    case = write_load(
        tmp_path, load, engine=sizes, lmcache={"num_tokens": 32768}, source={"generator": "bursts"}
    )
    evidence = engine.simulate(engine.prepared(case), seeds=5)
    assert (failures(evidence), len(evidence.observations)) == ({}, 5)
    for observed in evidence.observations:
        assert {one.wrong_kv for one in observed.requests} == {0}
        assert any(one.external_hit for one in observed.requests)
        assert any(one.failed_fetches for one in observed.engines) == (fault == "failed_loads")


@pytest.mark.parametrize("engine", [NEWEST], indirect=True)
def test_a_filesystem_keeps_what_the_cpu_tier_evicts(engine, tmp_path):
    keys = filesystem(0.5)
    keys["engine"]["num_blocks"] = 150
    evidence = run(engine, tmp_path, {"users": 24, "think_s": 20}, source=SESSIONS, **keys)
    assert totals(evidence).disk_tokens > 0.3 * totals(evidence).prompt_tokens
    served = engine.prepared(write_load(tmp_path, None, source=SESSIONS | {"sessions": 6}, **keys))
    assert engine.served(served) == engine.alone(served).observations[0].per_request


@pytest.mark.parametrize("engine", [NEWEST], indirect=True)
def test_the_shadow_kv_finds_a_filesystem_tier_that_names_its_files_wrongly(engine, tmp_path):
    source = inline(*((at, 10 * at, 1025, 2, [at, at, at]) for at in range(2)), block_size=512)
    case = write_load(tmp_path, {"replicas": 2, "shared_tier": True}, source=source, **filesystem())
    evidence = engine.simulate(engine.prepared(case), "--scheduler-cls=under_load.GivesAllFilesOneName")
    assert "test_kv_stays_true_under_load" in failures(evidence)


@pytest.mark.parametrize("engine", [NEWEST], indirect=True)
def test_each_pool_runs_with_its_own_flags_and_gpus(engine, tmp_path):
    prefill, decode = (FLEETS / "split-pools.yaml").read_text().split("---")
    prefill = prefill.replace('"2"', '"4", --kv-cache-memory-bytes=1G').replace("kv_both", "kv_producer")
    decode = decode.replace('"2"', '"1", --kv-cache-memory-bytes=8G').replace("kv_both", "kv_consumer")
    (tmp_path / "pools.yaml").write_text(f"{prefill}---{decode}")
    keys = {"engine": {"config": "../pools.yaml", "max_model_len": 8192}, "source": SESSIONS}
    evidence = run(engine, tmp_path, {"users": 8}, **keys)
    target, request = evidence.target, evidence.runs[0].request
    # A token takes 96 KiB, of which each of four GPUs holds a quarter. A block has 64 tokens.
    assert (target.layout.num_blocks, target.decode_layout.num_blocks) == (
        2**30 // (24 * 2**16),
        2**33 // (96 * 2**16),
    )
    assert case_record(evidence).load.gpus == 4 + 3 * 1
    assert request.decode_pool.speed.decode_ms != request.pool.speed.decode_ms
    assert all(one.external_hit and one.wrong_kv == 0 for one in evidence.observations[0].requests)


@pytest.mark.parametrize("engine", [NEWEST], indirect=True)
def test_a_random_choice_in_one_pool_does_not_decide_that_in_the_other(engine, tmp_path):
    load = {"users": 8, "replicas": 2, "prefill_replicas": 2, "routing": "random"}
    keys = {"source": SESSIONS, "engine": SMALL, "decode_pool": {"engine": SMALL | {"num_blocks": 4000}}}
    evidence = run(engine, tmp_path, load, **keys)
    result = evidence.runs[0].result
    pairs = zip(result.prefill_requests, result.requests, strict=True)
    assert len({(first.engine, second.engine) for first, second in pairs}) == 4
    assert evidence.target.decode_layout.num_blocks == 4000


@pytest.mark.parametrize("engine", ["0.22.1", NEWEST], indirect=True)
@pytest.mark.parametrize("model", ["qwen30", "gptoss", "qwen3next"])
def test_two_pipeline_stages_cache_twice_the_blocks(engine, tmp_path, model):
    sizes = {"max_model_len": 8192, "args": ["--enable-prefix-caching", "--kv-cache-memory-bytes=2G"]}
    keys = {"model": model, "engine": sizes, "source": AGENTS | {"turn_tokens": 1200}}
    one, two = (
        run(engine, tmp_path, {"users": 8}, f"--pipeline-parallel-size={stages}", **keys) for stages in (1, 2)
    )
    assert two.target.layout.num_blocks // 2 == one.target.layout.num_blocks
    assert (case_record(two).load.gpus, totals(two).output_tokens) == (2, totals(one).output_tokens)
    assert totals(two).hit_tokens == pytest.approx(totals(one).hit_tokens, rel=0.05)
    assert totals(two).hit_tokens > 0


@pytest.mark.parametrize("engine", [NEWEST], indirect=True)
@pytest.mark.parametrize("connector", ["offload", "simple_offload", "nixl"])
def test_pipeline_stages_with_a_connector_pass_under_fault_injection(engine, tmp_path, connector):
    def nixl(role):
        return ["--kv-transfer-config", {"kv_connector": "NixlConnector", "kv_role": role}]

    load, keys = {}, {"engine": {"args": "-pp 2"}, connector: {"gib": 4}}
    if connector == "nixl":  # vLLM allows pipeline stages only in the prefill pool.
        load = {"prefill_replicas": 1}
        keys = {
            "engine": {"args": ["-pp=2", *nixl("kv_producer")]},
            "decode_pool": {"engine": {"args": nixl("kv_consumer")}},
        }
    (small,) = fault_injection_cases(load_cases([write_load(tmp_path, load, **keys)]))
    evidence = engine.simulate(engine.suite.prepared(replace(small, id=tmp_path.name), engine.folder))
    assert failures(evidence) == {}
    assert any(one.external_hit and one.wrong_kv == 0 for one in evidence.observations[0].requests)


@pytest.mark.parametrize("engine", [NEWEST], indirect=True)
def test_a_lone_request_takes_as_long_through_two_stages_as_through_one(engine, tmp_path):
    source = inline((0, 0, 500, 100, [1]), block_size=500)
    one, two = (
        totals(run(engine, tmp_path, {}, f"--pipeline-parallel-size={stages}", source=source)).seconds
        for stages in (1, 2)
    )
    assert two == pytest.approx(one, rel=0.01)


@pytest.mark.parametrize("engine", [NEWEST], indirect=True)
def test_one_speculative_token_pays_off_at_a_high_acceptance(engine, tmp_path):
    mtp = '--speculative-config={"method": "mtp", "num_speculative_tokens": 1}'
    keys = {"model": "qwen3next", "source": inline((0, 0, 500, 400, [1]), block_size=500)}
    plain = totals(run(engine, tmp_path, {}, **keys)).seconds
    never, often, always = (
        totals(run(engine, tmp_path, load, mtp, **keys)).seconds
        for load in ({}, {"draft_acceptance": 0.8}, {"draft_acceptance": 1})
    )
    assert always < often < plain < never
    assert never / often == pytest.approx(1.8, rel=0.05)


@pytest.mark.parametrize(
    ("name", "release", "gpus"),
    [
        ("dcp.sh", NEWEST, 8),
        ("pipeline.sh", NEWEST, 16),
        ("external-dp.yaml", NEWEST, 4),
        ("router-default.yaml", NEWEST, 3),
        ("split-pools.yaml", "0.35.0", 8),
        ("shared-lmcache.yaml", "0.32.0", 4),
    ],
)
def test_simulate_and_gate_run_on_each_fleet(cli, tmp_path, monkeypatch, name, release, gpus):
    monkeypatch.chdir(tmp_path)
    shutil.copy(FLEETS / name, name)
    model = ["--model=deepseek3", "--hardware=h200"] if name.endswith(".sh") else []
    found = json.loads(cli("init", f"--config={name}", "--json", *model).out)
    assert found["not_covered"] == []
    # The generated load is replaced by a shorter one.
    case = read_yaml(path := tmp_path / "cases/own-load.yaml")
    path.write_text(yaml_text(case | {"source": AGENTS, "load": {"users": 8}}))
    one_size = "-k", "own-load and not high"
    lmcache = ["--lmcache=0.5.7.post1"] if "lmcache" in name else []
    (point,) = json.loads(cli("simulate", f"--vllm={release}", *lmcache, *one_size, "--json").out)
    assert (point["gpus"], point["hit_tokens"] > 0) == (gpus, True)
    # Under fault injection, LMCache has a known crash that takes minutes to shrink.
    result = cli("gate", release, release, *lmcache, *one_size, *(["-m", "not hostile"] if lmcache else []))
    print(result.out)
    assert (result.status, re.search("[Nn]ot covered", result.out)) == (0, None)


def test_all_checks_pass_on_a_filesystem_tier_and_on_pipeline_stages(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_load(tmp_path, None, "files", **filesystem())
    for model in ("qwen30", "gptoss"):
        write_load(tmp_path, None, f"stages-{model}", model=model, engine=SMALL | {"args": "-pp 2"})
    command = [sys.executable, "-m", "kvconform", "test", f"--vllm={NEWEST}", "-m", "not hostile"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, "32 of 32" in result.stdout) == (0, True), result.stdout + result.stderr
