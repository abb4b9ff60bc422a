"""`init` writes the deployment that the user has. tests/real runs the same files on real releases."""

# ruff: noqa: E501  (a sample file stays on one line)

import codecs
import shutil
from pathlib import Path

import numpy as np
import pytest

from fake_engine import BLOCKS, FakeEngine, serving
from kvconform.cases.downloads import TraceAccess
from kvconform.cases.loading import load_cases
from kvconform.cases.workload import load_workload
from kvconform.deployments.files.startup_log import read_startup_log
from kvconform.deployments.serving import ExtraFlags, resolve_deployment
from kvconform.flags.parsing import last_flag
from kvconform.onboarding.gate_time import ServingModel
from kvconform.onboarding.time_window import choose_time_window
from kvconform.traces.trace import Request, build_trace
from samples import TRICKY, write_rows

DEPLOYMENTS = TRICKY / "deployments"
GIB = 2**30
SECRET = "pl4nted5ecret"
LOG = """\
(APIServer pid=1) INFO [utils.py:1] non-default args: {'model_tag': 'qwen30', 'api_key': ['pl4nted5ecret'], \
'tensor_parallel_size': 2, 'kv_events_config': KVEventsConfig(topic='pl4nted5ecret')}
(APIServer pid=1) INFO [model.py:1] Using max model len 16384
(EngineCore pid=2) INFO [core.py:1] Initializing a V1 LLM engine (v0.35.0) with config: hf_token='pl4nted5ecret'
\x1b[0;36m(Worker_TP0 pid=3)\x1b[0;0m INFO [gpu_worker.py:1] Available KV cache memory: 4.61 GiB
(Worker_TP1 pid=4) INFO [gpu_worker.py:1] Available KV cache memory: 4.58 GiB
(EngineCore pid=2) INFO [kv_cache_utils.py:1] GPU KV cache size: 100,032 tokens
"""


@pytest.fixture
def init(cli, tmp_path, monkeypatch):
    """Return a function that runs `init`, and returns its output and the cases with a load that it wrote."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "server.log").write_text(LOG)

    def run(*arguments):
        shutil.rmtree("cases", ignore_errors=True)
        result = cli("init", *arguments)
        assert result.status == 0, result.err
        return result.out + result.err, load_cases([tmp_path / "cases/own-load.yaml"])

    return run


def served(case, *flags):
    return resolve_deployment(case.deployment, ExtraFlags.parse(flags, Path()))


def memory(case, *flags):
    return int(last_flag(served(case, *flags).flags, "--kv-cache-memory-bytes").values[0])


@pytest.mark.parametrize(
    ("name", "told", "replicas", "routing", "gpus", "kv_type", "length", "tokens"),
    [
        ("compose.yaml", "gate 0.35.0 NEW", 1, None, 2, "auto", 32_000, 6 * GIB // 49_152),
        ("kubernetes.yaml", "a CPU tier of 100 GiB\n", 3, None, 4, "auto", 40_960, 12 * GIB // 24_576),
        ("helm-values.yaml", "LMCache in process of 30 GiB", 2, "session", 2, "fp8", 24_576, 1_692_783),
        ("start.sh", "the simple CPU tier of 40 GiB", 1, None, 2, "fp8", 40_960, 3 * GIB // 24_576),
    ],
)
def test_each_kind_of_file_gives_its_deployment(
    init, name, told, replicas, routing, gpus, kv_type, length, tokens
):
    printed, (case, *_) = init("--config", DEPLOYMENTS / name)
    found = served(case)
    assert (case.load.replicas, case.load.routing, found.gpus, found.kv_type) == (
        replicas,
        routing,
        gpus,
        kv_type,
    )
    assert (found.longest_request, found.cache_tokens, told in printed) == (length, tokens, True), printed


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.yaml", f"model: qwen30\napi-key: {SECRET}\nhf-token: {SECRET}\nmiddleware: {SECRET}\nadditional-config: {{a: {SECRET}}}"),
        ("s.sh", f"export HF_TOKEN={SECRET} VLLM_API_KEY={SECRET} VLLM_ODD={SECRET}\nvllm serve qwen30 --api-key ${{K:-{SECRET}}}"),
        ("c.yaml", f"services: {{a: {{image: {SECRET}.example/vllm-openai, command: qwen30 --api-key={SECRET}, environment: [LMCACHE_REMOTE_URL=redis://u:{SECRET}@h]}}}}"),
        ("k.yaml", f"{{apiVersion: v1, kind: Secret, stringData: {{k: {SECRET}}}}}\n---\n{{apiVersion: v1, kind: Pod, spec: {{containers: [{{image: vllm/vllm-openai, args: [qwen30, --api-key, $(K)], env: [{{name: K, value: {SECRET}}}]}}]}}}}"),
        ("v.yaml", f"servingEngineSpec: {{vllmApiKey: {SECRET}, modelSpec: [{{modelURL: qwen30, hf_token: {SECRET}, env: [{{name: VLLM_S3_SECRET_ACCESS_KEY, value: {SECRET}}}]}}]}}"),
    ],
    ids=["config", "script", "compose", "Kubernetes", "Helm"],
)  # fmt: skip
def test_no_secret_is_written_or_printed(init, tmp_path, monkeypatch, name, text):
    monkeypatch.setenv("VLLM_API_KEY", SECRET + "2")
    (tmp_path / name).write_text(text)
    log = (
        "-i",
        DEPLOYMENTS / "rotation.jsonl",
        "--set",
        f"HF_TOKEN={SECRET}",
        f"--vllm-arg=--api-key={SECRET}",
    )
    printed, _ = init("--config", name, *log)
    assert SECRET not in printed + "".join(path.read_text() for path in tmp_path.glob("cases/**/*.*"))


@pytest.mark.parametrize(
    ("text", "more"),
    [
        (f"services: {{a: {{environment: {{K: {SECRET}, K: {SECRET}}}}}}}", []),
        (f"services: {{a: {{image: vllm/vllm-openai, command: m --api-key=a {SECRET}}}}}", []),
        (f"services: {{a: {{image: vllm/vllm-openai, command: 's3://u:{SECRET}@h/m'}}}}", []),
        (
            "services: {a: {image: vllm/vllm-openai, command: qwen30 --x $HF_TOKEN}}",
            ["--set", f"HF_TOKEN={SECRET}"],
        ),
        ("services: {a: {image: vllm/vllm-openai, command: qwen30 $A}}", ["--set", f"A=--api-key {SECRET}"]),
    ],
    ids=["twice", "stray", "model", "named", "among flags"],
)
def test_no_refusal_holds_a_secret(cli, tmp_path, text, more):
    (tmp_path / "c.yaml").write_text(text)
    result = cli("init", tmp_path / "cases", "--config", tmp_path / "c.yaml", *more)
    assert (result.status, SECRET in result.err, (tmp_path / "cases").exists()) == (2, False, False), (
        result.err
    )


def test_what_the_user_gives_is_kept_with_the_cases(init, tmp_path):
    (tmp_path / "s.sh").write_text("vllm serve other\nvllm serve /models/m -tp $TP --max-model-len $(cat n)")
    given = (
        "--service=2",
        "--set=TP=4",
        "--vllm-arg=--max-model-len=8k",
        "--model=qwen30",
        "--hardware=h200",
    )
    _, (case, _) = init("--config", "s.sh", *given)
    assert (served(case).gpus, case.deployment.max_model_len, case.deployment.hardware) == (4, 8000, "h200")


def test_a_deployment_file_may_lie_among_its_cases(init, tmp_path):
    init("--config", shutil.copy(DEPLOYMENTS / "kubernetes.yaml", tmp_path))
    shutil.move(tmp_path / "kubernetes.yaml", tmp_path / "cases")
    for path in tmp_path.glob("cases/*.yaml"):
        path.write_text(path.read_text().replace("../kubernetes", "kubernetes"))
    assert len(load_cases([tmp_path / "cases"])) == 4


def test_a_startup_log_alone_gives_the_server_to_the_token(init, tmp_path):
    printed, (case,) = init("--startup-log", "server.log")
    assert (served(case).cache_tokens, served(case).gpus, served(case).longest_request) == (
        100_032,
        2,
        16_384,
    )
    assert ("gate 0.35.0" in printed, "--kv-events-config" in printed, "warning" in printed) == (
        True,
        True,
        False,
    )
    assert SECRET not in printed + case.path.read_text()


def test_the_public_h100s_log_gives_its_capacity(init, public_file):
    printed, (case,) = init("--startup-log", public_file("startup.log", "the H100's"), "--model=qwen30")
    on_its_release = resolve_deployment(case.deployment, ExtraFlags(), "0.23.0")
    assert (on_its_release.cache_tokens, "another model" in printed) == (38_272, True)


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + LOG.replace("\n", "\r\n").encode(),
        b"\xff\xfe 50%\r" + LOG.replace("100,032", "7").replace("4.58", "0.01").encode() + LOG.encode(),
        (LOG + LOG.partition("Available")[0]).encode(),
        "".join(f"2026-01-01T00:00:00Z stdout F {line}\n" for line in LOG.splitlines()).encode(),
    ],
    ids=["Windows", "restarted", "restarting", "with times"],
)
def test_a_startup_log_as_people_save_it(tmp_path, saved):
    (tmp_path / "clean").write_text(LOG)
    (tmp_path / "saved").write_bytes(saved)
    assert read_startup_log(tmp_path / "saved") == read_startup_log(tmp_path / "clean")


def test_a_hybrid_models_cache_is_the_logs_memory(init):
    _, (case,) = init("--startup-log", "server.log", "--model=qwen3next")
    assert memory(case) == int(4.58 * GIB)


def test_a_stated_size_wins_over_the_log_and_the_option_over_both(init):
    files = ("--config", DEPLOYMENTS / "compose.yaml")
    assert served(init(*files, "--startup-log", "server.log")[1][0]).cache_tokens == 131_072
    assert served(init(*files, "--cache-tokens", 50_000)[1][0]).cache_tokens == 50_000


def test_a_running_server_reports_its_cache_size(init, qwen, tmp_path):
    with serving(FakeEngine(qwen, tmp_path / "fake.log")) as url:
        printed, (case,) = init("--vllm-url", url, "--model=qwen30")
    assert (served(case).cache_tokens, url in printed + case.path.read_text()) == (
        BLOCKS * 16,
        False,
    )


def test_a_measured_cache_follows_a_change_of_the_flags(init):
    _, (case,) = init("--startup-log", "server.log")
    # The log is of 0.35.0, whose default is 1.
    lost = memory(case) - memory(case, "--gpu-memory-utilization=0.975")
    assert lost == pytest.approx(0.025 * 79.18 * GIB, abs=2)
    assert "moved by a guess" in served(case, "-tp=4").cache_origin


def test_weights_that_do_not_fit_are_refused(cli, tmp_path):
    result = cli("init", tmp_path / "cases", "--model=qwen30", "--hardware=l40s")
    assert (result.status, "leave no memory for the KV cache" in result.err) == (2, True)


def test_a_short_log_is_the_main_case_whole_and_a_long_one_in_part(init):
    files = (
        "--config",
        DEPLOYMENTS / "tp4.yaml",
        "-i",
        DEPLOYMENTS / "rotation.jsonl",
        "--cache-tokens=4096",
    )
    printed, (case,) = init(*files)
    assert ("all 36 requests, at their original arrival times" in printed, case.load.warmup) == (True, 0)
    printed, (case,) = init(*files, "--minutes=0.001")
    indices = load_workload(case, TraceAccess()).source_indices
    assert f"requests {indices[0] + 1} to {indices[-1] + 1} of 36" in printed
    assert (np.diff(indices).max(), 0 < case.load.warmup <= len(indices) / 2 < 18) == (1, True)


def test_a_log_without_times_gets_users(init, tmp_path):
    log = write_rows(tmp_path / "log.jsonl", [{"input_length": 9, "output_length": 2, "hash_ids": [1]}] * 3)
    printed, (case, _) = init("-i", log)
    assert (case.load.users, "The log has no times" in printed) == (16, True)


def test_the_time_window_is_the_busiest_and_its_warmup_fills_the_cache():
    gaps = [10] * 400 + [0.1] * 200 + [10] * 400
    trace = build_trace([Request(time, 900, 100) for time in np.cumsum(gaps)], 16)
    window = choose_time_window(trace, ServingModel(1, 0.01, None, 4096, 20_000), budget_s=0.4)
    assert (399 <= window.skip < window.skip + window.requests <= 601, window.warmup) == (True, 20)


def test_a_secret_is_never_asked_for(cli, tmp_path):
    (script := tmp_path / "s.sh").write_text('vllm serve qwen30 --env "TOKEN=$HF_TOKEN"')
    result = cli("init", tmp_path / "cases", "--config", script)
    assert (result.status, "reads no secrets" in result.err, "--set" in result.err) == (2, True, False)


def test_the_served_sample_decodes_little_and_the_load_keeps_its_outputs(cli, tmp_path):
    rows = [
        {"timestamp": at, "input_length": 600, "output_length": 300, "hash_ids": [1, at]} for at in range(9)
    ]
    result = cli(
        "init", tmp_path / "cases", "-i", write_rows(tmp_path / "log.jsonl", rows), "--cache-tokens=9000"
    )
    cases = [case for case in load_cases([tmp_path / "cases"]) if "own" in case.id and not case.is_derived]
    outputs = {case.id: set(load_workload(case, TraceAccess()).trace.output_lengths) for case in cases}
    assert outputs == {"qwen30-trace-own": {16}, "qwen30-trace-own-load": {300}}
    assert "Each of its outputs has 16 tokens." in result.out
