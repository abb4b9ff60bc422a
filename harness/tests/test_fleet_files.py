"""Routers, shared tiers, pools and parallelism, as deployment files state them."""

import json

import numpy as np
import pytest

from kvconform.boundaries.sweep import sweep_case
from kvconform.cases.downloads import TraceAccess
from kvconform.cases.fault_injection import fault_injection_cases
from kvconform.cases.loading import load_cases
from kvconform.cases.shrunk_files import ShrunkCase, write_shrunk_case
from kvconform.cases.variations import with_settings
from kvconform.cases.workload import load_workload
from kvconform.deployments.capacity import weight_bytes_per_gpu
from kvconform.deployments.serving import ExtraFlags, resolve_deployment
from kvconform.errors import InputError
from kvconform.installation import environments
from kvconform.measuring.pools import pool_model, total_gpus
from kvconform.measuring.suite import Suite
from kvconform.options import Options
from kvconform.support.yaml_files import yaml_text
from kvconform.weightless.protocol import RouterSettings
from loads import write_load
from samples import TRICKY

FLEETS = TRICKY / "deployments/fleets"
EVENTS = '--kv-events-config={"enable_kv_cache_events": true}'
SELECTOR = {"selector": {"app": "llm"}}


def resource(kind, name="one", **keys):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **keys}


def workload(name, image, arguments, replicas=1, container=(), **pod):
    containers = [{"name": name, "image": image, "args": arguments, **dict(container)}]
    template = {"metadata": {"labels": {"app": name}}, "spec": {"containers": containers, **pod}}
    return resource("Deployment", name, spec={"replicas": replicas, "template": template})


def servers(*flags, **keys):
    return workload("llm", "vllm/vllm-openai:v0.36.0", ["Qwen/Qwen3-30B-A3B", *flags], 3, **keys)


@pytest.fixture
def case_of(tmp_path):
    def load(*parts, load=()):
        texts = (part if isinstance(part, str) else yaml_text(part, block=True) for part in parts)
        (tmp_path / "file.yaml").write_text("---\n".join(texts))
        return load_cases([write_load(tmp_path, dict(load), engine={"config": "../file.yaml"})])[0]

    return load


def picker(*scorers, plugins=()):
    """Return an InferencePool and a ConfigMap whose profile has these (type, weight) pairs."""
    profile = {
        "name": "default",
        "plugins": [{"pluginRef": kind, "weight": weight} for kind, weight in scorers],
    }
    declared = [*({"type": kind} for kind, _ in scorers), *plugins]
    config = {"kind": "EndpointPickerConfig", "plugins": declared, "schedulingProfiles": [profile]}
    return resource("InferencePool", spec=SELECTOR), resource(
        "ConfigMap", data={"epp.yaml": yaml_text(config)}
    )


PRECISE = (
    {"type": "precise-prefix-cache-producer", "name": "index"},
    {"type": "prefix-cache-scorer", "parameters": {"prefixMatchInfoProducerName": "index"}},
)
SERVICE = resource("Service", spec=SELECTOR)


@pytest.mark.parametrize(
    ("others", "routing", "settings", "uncovered"),
    [
        ([SERVICE], "random", None, []),
        ([resource("Service", spec=SELECTOR | {"clusterIP": "None"})], None, None, []),
        (
            [SERVICE, workload("proxy", "nginx", [])],
            None,
            None,
            ["the router `nginx`, for which round_robin stands in"],
        ),
        (
            [SERVICE, workload("r", "lmcache/lmstack-router", ["--routing-logic=prefixaware"])],
            "prefixaware",
            None,
            [],
        ),
        (
            [workload("r", "vllm/vllm-router", ["--cache-threshold", "0.5"])],
            "cache_aware",
            RouterSettings(cache_threshold=0.5),
            [],
        ),
        (
            [workload("r", "dynamo.frontend", ["--router-mode=kv", "--router-temperature=1"])],
            "dynamo",
            None,
            ["Dynamo's --router-temperature"],
        ),
        ([SERVICE, resource("InferencePool", spec=SELECTOR)], "llm_d", None, []),
        (picker(("prefix-cache-scorer", 5), ("queue-scorer", 1)), "llm_d", RouterSettings(5, 1, 0), []),
        (
            picker(("prefix-cache-scorer", 3), ("lora-affinity-scorer", 1), plugins=PRECISE),
            "llm_d_precise",
            RouterSettings(3, 0, 0),
            ["llm-d's plugin lora-affinity-scorer"],
        ),
        (picker(("precise-prefix-cache-scorer", 2)), "llm_d_precise", RouterSettings(2, 0, 0), []),
    ],
)
def test_the_router_is_the_one_that_the_file_names(case_of, others, routing, settings, uncovered):
    case = case_of(servers(EVENTS), *others)
    assert (case.load.routing, case.load.router, list(case.deployment.uncovered)) == (
        routing,
        settings,
        uncovered,
    )


def test_a_router_gets_no_events_from_servers_that_publish_none(case_of):
    parts = servers(), *picker(("precise-prefix-cache-scorer", 2))
    assert not case_of(*parts).load.needs_kv_events
    assert case_of(*parts, load={"router": {"kv_events": True}}).load.router == RouterSettings(2, 0, 0)
    assert with_settings(case_of(*parts), {"routing": "dynamo"}).load.needs_kv_events
    assert case_of(*parts, load={"routing": "dynamo"}).load.needs_kv_events


@pytest.mark.parametrize("weight", ["much", -1, [1]])
def test_a_weight_that_is_no_number_is_refused(case_of, weight):
    with pytest.raises(InputError, match=r"file\.yaml"):
        case_of(servers(), *picker(("queue-scorer", weight)))


def tiering(**tier):
    tiers = [{"type": "fs", "root_dir": "/kv/blocks"} | tier]
    extra = {"spec_name": "TieringOffloadingSpec", "cpu_bytes_to_use": 2**30, "secondary_tiers": tiers}
    return "--kv-transfer-config=" + json.dumps(
        {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": extra}
    )


@pytest.mark.parametrize(
    ("volume", "path", "is_shared"),
    [
        ("persistentVolumeClaim", "/kv", True),
        ("persistentVolumeClaim", "/k", False),
        ("emptyDir", "/kv", False),
    ],
)
def test_a_filesystem_tier_is_shared_if_its_volume_is(case_of, volume, path, is_shared):
    mounts = {"volumeMounts": [{"name": "v", "mountPath": path}]}
    case = case_of(servers(tiering(), container=mounts, volumes=[{"name": "v", volume: {}}]))
    assert (case.load.shared_tier, case.deployment.uncovered) == (is_shared, ())
    (hostile,) = fault_injection_cases([case])
    assert (hostile.load.replicas, hostile.load.shared_tier) == (1 + is_shared, is_shared)


@pytest.mark.parametrize(
    "tier", [{"type": "obj"}, {"module_path": "mine"}, {"backpressure": {}}, {"root_dir": 1}]
)
def test_any_other_secondary_tier_is_not_covered(case_of, tier):
    deployment = case_of(servers(tiering(**tier))).deployment
    assert (deployment.connector, len(deployment.uncovered)) == (None, 1)


@pytest.mark.parametrize(("count", "is_shared", "gaps"), [(1, True, 0), (2, False, 1), (4, False, 0)])
def test_replicas_share_an_lmcache_server_if_the_file_has_one(case_of, count, is_shared, gaps):
    text = (FLEETS / "shared-lmcache.yaml").read_text()
    case = case_of(text.replace("lmcache: {image", f"lmcache: {{scale: {count}, image"))
    assert (case.load.shared_tier, len(case.deployment.uncovered)) == (is_shared, gaps)
    assert not with_settings(case, {"shared_tier": "false"}).load.shared_tier


def test_a_tier_inside_the_engine_cannot_be_shared(case_of):
    with pytest.raises(InputError, match=r"load\.shared_tier: replicas can share only"):
        case_of(servers("--kv-offloading-size=4"), load={"shared_tier": True})


def test_each_pool_has_its_own_flags_and_a_varied_flag_reaches_both(case_of):
    prefill, decode = (FLEETS / "split-pools.yaml").read_text().split("---\n")
    case = case_of(prefill, decode.replace('"2"', '"1", -dp, "4", --max-num-seqs=512'))
    served = resolve_deployment(with_settings(case, {"--block-size": "64"}).deployment, ExtraFlags())
    assert [(pool.gpus, pool.dp, pool.block_size) for pool in (served, served.decode)] == [
        (2, 1, 64),
        (1, 4, 64),
    ]
    assert (total_gpus(served, case.load), served.uncovered) == (2 + 3 * 4, ())
    assert case_of(prefill, decode).deployment.decode is None
    with pytest.raises(InputError, match="All servers need the same model"):
        case_of(prefill, decode.replace("30B", "8B"))


def test_the_runs_hardware_is_that_of_both_pools(case_of, tmp_path):
    prefill, decode = (FLEETS / "split-pools.yaml").read_text().split("---\n")
    case_of(prefill, decode.replace('"2"', '"1"'))
    deployment = Suite(Options(hardware="h200"), tmp_path).cases[0].deployment
    assert (deployment.hardware, deployment.decode.hardware) == ("h200", "h200")


def test_a_saved_reproducer_has_both_pools(case_of, tmp_path):
    prefill, decode = (FLEETS / "split-pools.yaml").read_text().split("---\n")
    nixl = '{"kv_connector":"NixlConnector","kv_role":"kv_both"}'
    tier = {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": {"cpu_bytes_to_use": 2**30}}
    both = {
        "kv_connector": "MultiConnector",
        "kv_connector_extra_config": {"connectors": [json.loads(nixl), tier]},
    }
    case = case_of(
        prefill.replace('"2"', '"2", --num-gpu-blocks-override=900'),
        decode.replace('"2"', '"1", -dp, "4", --max-num-seqs=512').replace(nixl, json.dumps(both)),
    )

    def pools(one):
        served = resolve_deployment(one.deployment, ExtraFlags())
        return [
            (pool.gpus, pool.dp, pool.num_blocks, set(pool.flags), pool.connector.kind, pool.tier_bytes)
            for pool in (served, served.decode)
        ]

    trace = load_workload(case, TraceAccess((), False)).trace.select(np.arange(2))
    for one in (case, *fault_injection_cases([case])):
        shrunk = ShrunkCase(trace, resolve_deployment(one.deployment, ExtraFlags()))
        (saved,) = load_cases([write_shrunk_case(tmp_path / "out", shrunk, one, "It fails.", None)])
        assert pools(saved) == pools(one)


@pytest.mark.parametrize(
    ("load", "keys", "message"),
    [
        ({}, {}, "Give load.prefill_replicas"),
        ({}, {"engine": {"config": str(FLEETS / "split-pools.yaml")}}, "Remove one of the two"),
        ({"prefill_replicas": 1}, {"decode_pool": {"engine": {"cache": "guess"}}}, "unknown key 'cache'"),
        ({"prefill_replicas": 1}, {"decode_pool": {"engine": {"args": "--block-size=x"}}}, "decode_pool: "),
    ],
)
def test_a_decode_pool_that_would_be_ignored_is_refused(tmp_path, load, keys, message):
    with pytest.raises(InputError, match=message):
        load_cases([write_load(tmp_path, load, **{"decode_pool": {"tp": 2}} | keys)])


@pytest.mark.parametrize(
    ("api", "kind", "message"),
    [
        ("apps/v1", "Deploymnet", "no kind 'Deploymnet'. Did you mean 'Deployment'"),
        ("apps/v1", "", "has no `kind`"),
        ("example.com/v1", "Deployments", "the operator of a Deployments"),
    ],
)
def test_only_a_custom_resource_is_taken_for_an_operators(case_of, api, kind, message):
    with pytest.raises(InputError, match=message):
        case_of(servers() | {"apiVersion": api, "kind": kind})


@pytest.mark.parametrize(("release", "runs"), [("0.26.0", False), ("0.27.0rc1", True)])
def test_a_filesystem_tier_is_not_covered_in_an_old_environment(
    case_of, tmp_path, monkeypatch, release, runs
):
    case_of(servers(tiering()))
    monkeypatch.setattr(environments, "versions_in", lambda _: {"vllm": release})
    deployment = Suite(Options(vllm_python="env"), tmp_path).cases[0].deployment
    assert (bool(deployment.connector), bool(deployment.uncovered)) == (runs, not runs)


def test_external_ranks_each_have_a_cache_and_a_share_of_the_experts(case_of):
    case = case_of((FLEETS / "external-dp.yaml").read_text())
    alone, together = (case_of(servers(*flags)).deployment for flags in ([], ["-dp=4"]))
    assert (case.load.replicas, case.deployment.dp, case.deployment.expert_ranks) == (4, 1, 4)
    sizes = [weight_bytes_per_gpu(deployment, 1) for deployment in (case.deployment, together, alone)]
    assert sizes[0] == sizes[1] < sizes[2] / 3


def test_a_saved_reproducer_keeps_the_step_times_and_lockstep_of_external_ranks(case_of, tmp_path):
    case = case_of((FLEETS / "external-dp.yaml").read_text())
    trace = load_workload(case, TraceAccess((), False)).trace.select(np.arange(2))
    shrunk = ShrunkCase(trace, resolve_deployment(case.deployment, ExtraFlags()))
    (saved,) = load_cases([write_shrunk_case(tmp_path / "out", shrunk, case, "It fails.", None)])
    original, again = (pool_model(one.deployment, one.deployment, one.load, 1000) for one in (case, saved))
    assert (again, again.lockstep_cores) == (original, 4)


def test_fewer_external_ranks_than_one_replica_has_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"external_dp: .* one replica already has 4"):
        load_cases([write_load(tmp_path, {}, dp=4, external_dp=2)])


def test_a_pipeline_stage_holds_its_share_of_the_weights_and_the_kv(case_of):
    one, two = (case_of(servers(f"-pp={stages}")).deployment for stages in (1, 2))
    assert (two.engine_gpus, 2 * two.bytes_per_token_per_gpu) == (2, one.bytes_per_token_per_gpu)
    assert weight_bytes_per_gpu(two, 1) == weight_bytes_per_gpu(one, 1) // 2


def test_one_rank_is_swept_with_the_cache_that_it_has_among_all_ranks(tmp_path):
    path = write_load(tmp_path, {}, model="deepseek3", dp=16, engine={"cache": "guess", "hardware": "h200"})
    low, _ = load_cases([path])
    whole, swept = (resolve_deployment(case.deployment, ExtraFlags()) for case in (low, sweep_case(low)))
    assert (swept.dp, swept.cache_tokens) == (1, whole.cache_tokens)
