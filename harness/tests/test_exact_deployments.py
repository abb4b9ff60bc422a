"""Whatever can change the result is read exactly, named as not covered, or refused with a way forward."""

# ruff: noqa: E501  (each sample file stays on one line, next to its expected result)

import codecs
import gzip
import json
import shlex
import shutil
from pathlib import Path

import pytest

from kvconform.cases.loading import load_cases
from kvconform.support.yaml_files import yaml_text
from samples import TRICKY

DEPLOYMENTS = TRICKY / "deployments"
MODEL, IMAGE = "Qwen/Qwen3-30B-A3B", "vllm/vllm-openai:v0.36.0"
FLAGS = ["--block-size=32", "--max-model-len=8192"]
FROM_A_LOG = "kvconform init --startup-log vllm.log --replicas N --routing round_robin"


@pytest.fixture
def init(cli, tmp_path, monkeypatch):
    """Return what `init --json` prints, or its error."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        shutil.rmtree("cases", ignore_errors=True)
        result = cli("init", "--json", *arguments)
        assert result.status in (0, 2), result.err
        return result.err if result.status else json.loads(result.out)

    return run


@pytest.fixture
def init_on(init, tmp_path):
    def run(text, *arguments, name="file.yaml"):
        (tmp_path / name).write_text(text if isinstance(text, str) else yaml_text(text, block=True))
        return init("--config", name, *arguments)

    return run


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("shell/local.sh", {"flags": ["--tensor-parallel-size=4"]}),
        ("shell/break.sh", {"flags": ["--tensor-parallel-size=8"]}),
        ("shell/forbrace2.sh", {"replicas": 4}),
        ("shell/shift.sh", {"flags": ["--tensor-parallel-size=2"]}),
        ("shell/shift-outer.sh", {"flags": ["--max-model-len=8192"]}),
        ("shell/setargs2.sh", {"flags": ["--kv-cache-dtype=fp8"]}),
        ("manifests/hpa.yaml", {"replicas": 4}),
        ("manifests/sticky-dashboard.yaml", {"routing": "round_robin"}),
        ("manifests/small-gpu.yaml", {"hardware": "l4"}),
        ("manifests/not-in.yaml", {"hardware": "h100"}),
        ("manifests/lmcache-via-config.yaml", {"env": {"LMCACHE_MAX_LOCAL_CPU_SIZE": "200"}}),
        ("manifests/stack-pd.yaml", {"flags": [], "not_covered": ["LMCache's P/D disaggregation", "prefill/decode disaggregation"]}),
        ("manifests/override/compose.yaml", {"flags": ["--no-enable-prefix-caching"]}),
        ("fleets/split-pools.yaml", {"replicas": 3, "prefill_replicas": 1, "not_covered": []}),
        ("fleets/external-dp.yaml", {"replicas": 4, "flags": [], "not_covered": []}),
        ("fleets/router-default.yaml", {"routing": "cache_aware", "not_covered": []}),
        ("fleets/shared-lmcache.yaml", {"not_covered": []}),
    ],
)  # fmt: skip
def test_a_file_that_was_misread(init, name, expected):
    found = init("--config", DEPLOYMENTS / name)
    assert {key: found[key] for key in expected} == expected
    load = load_cases([Path.cwd() / "cases/own-load.yaml"])[0].load
    assert (load.replicas, load.prefill_replicas) == (found["replicas"], found["prefill_replicas"])


@pytest.mark.parametrize(
    ("name", "causes"),
    [
        ("shell/seqfor.sh", ["line 2", "--replicas N"]),
        ("shell/cfor.sh", ["line 2", "--replicas N"]),
        ("shell/exportxargs.sh", ["line 2", "`export`"]),
        ("shell/andor.sh", ["line 2", "--set A="]),
        ("shell/three-unknowns.sh", ["--set CARDS=", "--set SEATS=", "--set CONTEXT="]),
        ("manifests/same-name.yaml", ["--service: a/v, b/v"]),
        ("manifests/helm-ray.yaml", ["raySpec", "kubectl get pods -o yaml"]),
        ("manifests/compose-include.yaml", ["more.yaml", "docker inspect"]),
        ("manifests/compose-missing-env-file.yaml", ["nothere.env"]),
        ("manifests/Dockerfile", ["docker inspect"]),
        ("manifests/helpdesk.service", ["journalctl"]),
        ("../limits/doubling-variables.yaml", ["which is the limit"]),
        ("../limits/wide.sh", ["which is the limit"]),
    ],
)
def test_a_refusal_names_its_cause_and_another_way_to_read_the_deployment(init, name, causes):
    error = init("--config", DEPLOYMENTS / name)
    assert [cause for cause in (*causes, FROM_A_LOG) if cause not in error] == []


def test_a_script_of_many_variables_and_commands_is_refused(init_on):
    script = "".join(f"export V{i}=1\n" for i in range(9000)) + "x\n" * 20000 + f"vllm serve {MODEL}"
    assert "which is the limit" in init_on(script, name="s.sh")


@pytest.mark.parametrize(
    ("name", "fix", "replicas"),
    [("shell/seqfor.sh", ["--replicas=4"], 4), ("manifests/same-name.yaml", ["--service=a/v"], 3)],
)
def test_the_option_that_a_refusal_names_works_in_every_case(init, tmp_path, name, fix, replicas):
    assert (
        init("--config", DEPLOYMENTS / name, "-i", DEPLOYMENTS / "rotation.jsonl", *fix)["replicas"]
        == replicas
    )
    assert {case.load.replicas for case in load_cases(sorted(tmp_path.glob("cases/own*"))) if case.load} == {
        replicas
    }


def pod(name, container, owner="helpdesk-6d5f", phase="Running", labels=(), **spec):
    metadata = {
        "name": name,
        "namespace": "ml",
        "uid": name,
        "labels": {"pod-template-hash": "6d5f", **dict(labels)},
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": metadata | {"ownerReferences": [{"kind": "ReplicaSet", "name": owner}]},
        "spec": {"containers": [{"name": "main", **container}], **spec},
        "status": {"phase": phase},
    }


def listed(*items):
    return {"apiVersion": "v1", "kind": "List", "items": list(items)}


SERVER = {"image": IMAGE, "args": [MODEL, *FLAGS]}
OPERATORS = {
    "kubeai": {"image": IMAGE, "command": ["python3", "-m", "vllm.entrypoints.openai.api_server"], "args": [f"--model={MODEL}", "--served-model-name=helpdesk", *FLAGS]},
    "dynamo": {"image": "registry.example/vllm-runtime:1", "command": ["python3", "-m", "dynamo.vllm"], "args": ["--model", MODEL, "--connector", "none", *FLAGS]},
    "kserve": {
        "image": "registry.example/engine:1",
        "command": ["/bin/bash", "-c", f'eval "exec vllm serve {MODEL} --served-model-name helpdesk --port 8000 ${{VLLM_ADDITIONAL_ARGS}} $@"', "--"],
        "env": [{"name": "VLLM_ADDITIONAL_ARGS", "value": "--block-size 32 --max-model-len 8192"}],
    },
    "ray": {"image": "rayproject/ray-llm:2", "command": ["/bin/bash", "-lc", "--"], "args": ["ulimit -n 65536; ray start --address=head:6379 --block"]},
}  # fmt: skip
ENGINE_LINES = f"""\
INFO [core.py:1] Initializing a V1 LLM engine (v0.36.0) with config: model='{MODEL}', speculative_config=None, max_seq_len=8192, tensor_parallel_size=1, kv_cache_dtype=auto, enable_prefix_caching=True, pooler_config=None
INFO [gpu_worker.py:1] Available KV cache memory: 9.00 GiB
INFO [kv_cache_utils.py:1] GPU KV cache size: 98,304 tokens
"""


def log_with(arguments=""):
    return f"INFO [utils.py:1] non-default args: {{'model_tag': '{MODEL}', 'block_size': 32, 'max_model_len': 8192{arguments}}}\n{ENGINE_LINES}"


def follow(init, error, start):
    """Run the `kvconform init` command that `error` suggests and whose arguments begin with `start`."""
    (command,) = (line for line in error.splitlines() if line.startswith(f"  kvconform init {start}"))
    return init(*shlex.split(command.replace(" N ", " 3 "))[2:])


@pytest.mark.parametrize("operator", OPERATORS)
def test_the_suggested_commands_read_an_operators_deployment(init, tmp_path, operator):
    error = init("--config", DEPLOYMENTS / f"manifests/operator-{operator}.yaml")
    assert "  kubectl get pods -o yaml > pods.yaml\n" in error
    pods = [pod(f"helpdesk-6d5f-{number}", OPERATORS[operator]) for number in range(3)]
    (tmp_path / "pods.yaml").write_text(yaml_text(listed(*pods), block=True))
    found = follow(init, error, "--config")
    if operator == "ray":  # Its pods run `ray start`, and its engines do not log their arguments.
        (tmp_path / "vllm.log").write_text(ENGINE_LINES)
        assert "block size" in " ".join(follow(init, found, "--startup-log")["assumed"])
        found = init("--startup-log=vllm.log", "--replicas=3", "--vllm-arg=--block-size=32")
    assert (found["model"], sorted(found["flags"]), found["replicas"]) == (MODEL, FLAGS, 3)


@pytest.mark.parametrize("name", ["Dockerfile", "helpdesk.service"])
def test_the_suggested_command_reads_a_startup_log(init, tmp_path, name):
    (tmp_path / "vllm.log").write_text(log_with())
    found = follow(init, init("--config", DEPLOYMENTS / "manifests" / name), "--startup-log")
    assert (found["release"], found["flags"], found["replicas"]) == ("0.36.0", FLAGS, 3)


def inspected(name, is_running=True):
    return {
        "Name": f"/{name}",
        "Path": "/bin/sh",
        "Args": ["-c", f"vllm serve {MODEL} --block-size 32 --max-model-len $CONTEXT"],
        "State": {"Running": is_running},
        "Config": {"Image": IMAGE, "Env": ["CONTEXT=8192", "HF_TOKEN=pl4nted5ecret", "VLLM_BUILD_COMMIT=ab12cd"], "Labels": None},
    }  # fmt: skip


CONTAINERS = json.dumps([inspected("a"), inspected("b"), inspected("c", is_running=False)], indent=4)
PODS = yaml_text(listed(pod("a", SERVER), pod("b", SERVER), pod("c", SERVER, phase="Failed")), block=True)
SAVED = {
    "as printed": bytes,
    "CRLF": lambda text: text.replace(b"\n", b"\r\n"),
    "byte order mark": lambda text: codecs.BOM_UTF8 + text,
    "empty rows": lambda text: b"\n\n" + text.replace(b"\n", b"\n\n"),
    "packed": gzip.compress,
}


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize(("option", "text"), [("--config", PODS), ("--config", CONTAINERS), ("--startup-log", log_with())], ids=["pods", "containers", "log"])  # fmt: skip
def test_what_runs_is_read_as_people_save_it(init, tmp_path, option, text, how):
    (saved := tmp_path / ("saved.gz" if how == "packed" else "saved")).write_bytes(SAVED[how](text.encode()))
    found = init(option, saved, *(["--replicas=2"] if option == "--startup-log" else []))
    assert (found["flags"], found["replicas"], found["env"], found["not_covered"]) == (FLAGS, 2, {}, [])
    assert "pl4nted5ecret" not in str(found)


def test_the_config_objects_in_a_log_give_its_kv_connector(init, tmp_path):
    transfer = "KVTransferConfig(kv_connector='LMCacheConnectorV1', engine_id='9f', kv_role='kv_both', kv_rank=None, kv_ip='10.0.0.1')"
    lmcache = "LMCache INFO: Creating LMCacheEngine with config: {'chunk_size': 256, 'max_local_cpu_size': 40.0, 'remote_url': 'redis://u:pl4nted5ecret@h'}\n"
    arguments = (
        f", 'kv_transfer_config': {transfer}, 'compilation_config': {{'mode': <CompilationMode.NONE: 0>}}"
    )
    (tmp_path / "vllm.log").write_text(log_with(arguments) + lmcache)
    assert init("--startup-log=vllm.log")["not_covered"] == ["LMCache's remote tier"]
    assert load_cases([tmp_path / "cases/own-load.yaml"])[0].deployment.connector.gib == 40
    assert "pl4nted5ecret" not in (tmp_path / "cases/own-load.yaml").read_text()


def test_a_logged_flag_that_cannot_be_stored_is_asked_for(init, tmp_path):
    (tmp_path / "vllm.log").write_text(log_with(", 'mamba_config': MambaConfig(backend='x')"))
    assert "Add --vllm-arg=--mamba-config=VALUE" in init("--startup-log=vllm.log")
    assert init("--startup-log=vllm.log", "--vllm-arg=--mamba-config={}")["flags"] == [
        *FLAGS,
        "--mamba-config={}",
    ]
    assert "Give it with --startup-log in place of --config" in init("--config=vllm.log")


def workload(kind="Deployment", name="helpdesk", container=SERVER, pod_spec=(), **spec):
    template = {"metadata": {"labels": {"app": name}}, "spec": {"containers": [container], **dict(pod_spec)}}
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "namespace": "ml"}, "spec": {"template": template, **spec}}  # fmt: skip


def around(kind, namespace="ml", **spec):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": "x", "namespace": namespace}, "spec": spec}


def with_flags(*flags):
    return SERVER | {"args": [MODEL, *flags]}


def group(size, leader=None, worker=SERVER):
    templates = {"workerTemplate": worker} | ({"leaderTemplate": leader} if leader else {})
    pods = {key: {"spec": {"containers": [one]}} for key, one in templates.items()}
    return around("LeaderWorkerSet", replicas=2, leaderWorkerTemplate={"size": size, **pods})


def gpus(*names):
    rule = {"key": "nvidia.com/gpu.product", "operator": "In", "values": list(names)}
    required = {
        "requiredDuringSchedulingIgnoredDuringExecution": {
            "nodeSelectorTerms": [{"matchExpressions": [rule]}]
        }
    }
    return {"affinity": {"nodeAffinity": required}}


TARGET = {"kind": "Deployment", "name": "helpdesk"}


@pytest.mark.parametrize(
    ("objects", "expected"),
    [
        ([workload(replicas=5), pod("a", SERVER), pod("b", SERVER)], {"replicas": 2}),
        ([workload(replicas=9), around("HorizontalPodAutoscaler", scaleTargetRef=TARGET, maxReplicas=6)], {"replicas": 6}),
        ([workload(), around("HorizontalPodAutoscaler", "other", scaleTargetRef=TARGET, minReplicas=6)], {"replicas": 1}),
        ([workload("StatefulSet"), around("HorizontalPodAutoscaler", scaleTargetRef=TARGET, minReplicas=6)], {"replicas": 1}),
        ([workload("Job", parallelism=3)], {"replicas": 3}),
        ([workload("DaemonSet")], "--replicas N"),
        ([workload("ServingRuntime")], "operator of a ServingRuntime"),
        ([group(3, SERVER, with_flags("--headless"))], {"replicas": 2}),
        ([group(3, worker=with_flags("--nnodes=3", "--node-rank=$(INDEX)"))], "--replicas N"),
        ([group(2, worker=with_flags("-dp=8", "-dpl=4", "--data-parallel-hybrid-lb"))], {"replicas": 4, "flags": ["--data-parallel-size=4"]}),
        ([workload(replicas=2), around("Service", selector={"app": "helpdesk"}, sessionAffinity="ClientIP")], {"routing": "session"}),
        ([workload(replicas=2), around("Service", "other", selector={"app": "helpdesk"}, sessionAffinity="ClientIP")], {"routing": "round_robin"}),
        ([workload(replicas=2), around("InferencePool", selector={"matchLabels": {"app": "helpdesk"}})], {"routing": "llm_d", "not_covered": []}),
        ([workload(replicas=2), around("InferencePool", selector={"app": "other"})], {"not_covered": []}),
        ([workload(replicas=2), workload(name="front", container={"image": "nginx:1"})], {"not_covered": ["the router `nginx`, for which round_robin stands in"]}),
        ([workload(container=SERVER | {"envFrom": [{"configMapRef": {"name": "tuning"}}]})], {"not_covered": ["the variables of the ConfigMap tuning, which is not in the file"]}),
        ([workload(pod_spec=gpus("NVIDIA-H200"))], {"hardware": "h200"}),
        ([workload(pod_spec=gpus("NVIDIA-H200", "NVIDIA-H100-80GB-HBM3"))], "--hardware"),
        ([workload(pod_spec={"nodeSelector": {"pool": "big-a100"}})], "big-a100, which is not one GPU"),
        ([workload(container=SERVER | {"resources": {"limits": {"amd.com/gpu": 1}}})], "--hardware"),
        ([workload(pod_spec=gpus("Abacus-9"))], "Abacus-9, which is not one GPU that kvconform knows"),
        ([pod("a", SERVER, labels={"llm-d.ai/role": "prefill"}), pod("b", with_flags("-tp=2"), "other")], {"replicas": 1, "prefill_replicas": 1, "not_covered": []}),
    ],
    ids=range(22),
)  # fmt: skip
def test_the_kubernetes_objects_around_the_pods_are_read(init_on, objects, expected):
    found = init_on(listed(*objects))
    if isinstance(expected, str):
        assert expected in found
    else:
        assert {key: found[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (f"for p in 1 2 3; do docker run -d -p 800$p:8000 {IMAGE} {MODEL}; done", {"replicas": 3}),
        (f"vllm serve {MODEL} || vllm serve {MODEL}", {"replicas": 1}),
        (f"while true; do vllm serve {MODEL}; sleep 5; done", {"replicas": 1}),
        (f"export VLLM_BATCH_INVARIANT=1; sudo vllm serve {MODEL}", {"env": {}}),
        (f"source ~/venv/bin/activate; vllm serve {MODEL}", {"replicas": 1}),
        (f"source tuning.sh; vllm serve {MODEL}", "line 1 of the script sources a file (tuning.sh)"),
        (f"docker run --env-file tuning.env {IMAGE} {MODEL}", "tuning.env is not there"),
        (f"srun -n 4 vllm serve {MODEL}", "--replicas N"),
        (f"vllm serve {MODEL} & ssh other 'vllm serve {MODEL}'", "through `ssh`"),
        (f"vllm serve {MODEL} &\nif nvidia-smi -i 1; then vllm serve {MODEL} & fi", "depends on line 2"),
    ],
    ids=range(10),
)
def test_how_a_script_starts_its_servers(init_on, script, expected):
    found = init_on(script, name="s.sh")
    if isinstance(expected, str):
        assert expected in found
    else:
        assert {key: found[key] for key in expected} == expected
