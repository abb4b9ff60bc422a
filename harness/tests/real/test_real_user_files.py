"""A user's deployment files, flags and builds, on real releases. Installs engines."""

import json
import shutil

import pytest
from serve_flags import flags_of

from kvconform.cases.loading import load_cases
from kvconform.deployments.deployment import Deployment
from kvconform.engines.choice import EngineChoice
from kvconform.engines.vllm.launch import standalone_server
from kvconform.models.profiles import load_profile
from kvconform.support.directories import FIXTURES
from kvconform.support.documents import read_json
from samples import CHAT, CONFIGS, TRICKY, write_case

VLLM = "0.36.0"
DEPLOYMENTS = TRICKY / "deployments"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def simulate(cli):
    def run(*arguments):
        assert cli("init", *arguments).status == 0
        result = cli("simulate", f"--vllm={VLLM}", "--json")
        assert result.status == 0, result.err
        return json.loads(result.out)

    return run


def test_kvconform_knows_every_flag_of_the_newest_release():
    known = read_json(FIXTURES / "serve-flags.json")
    for spelling, (name, kind) in flags_of(VLLM).items():
        assert (known["aliases"].get(spelling, spelling), name in known[kind]) == (name, True)


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("compose.yaml", [131_072]),
        ("kubernetes.yaml", [524_288]),
        ("helm-values.yaml", [1_692_736, 2_173_376]),
        ("start.sh", [131_072]),
    ],
)
def test_what_init_wrote_runs_in_the_cache_that_it_printed(simulate, name, tokens):
    assert [run["cache_tokens"] for run in simulate("--config", DEPLOYMENTS / name)] == tokens


def test_a_small_cache_at_tp_4_is_that_small_under_load(simulate):
    (run,) = simulate(
        "--config", DEPLOYMENTS / "tp4.yaml", "-i", DEPLOYMENTS / "rotation.jsonl", "--cache-tokens=4096"
    )
    assert (run["cache_tokens"], run["hit_tokens"], run["requests"]) == (4096, 0, 36)


@pytest.mark.parametrize("model", ["qwen30", "gptoss", "qwen3next"])
def test_a_servers_metrics_give_its_cache_back_to_the_block(cli, tmp_path, model):
    deployment = Deployment(load_profile(model), num_blocks=777, max_model_len=8192)
    with standalone_server(EngineChoice(VLLM), deployment, None) as server:
        assert cli("init", "--vllm-url", server.client.url, "--model", model).status == 0
    (case,) = load_cases([tmp_path / "cases/own-load.yaml"])
    with standalone_server(EngineChoice(VLLM), case.deployment, None) as again:
        assert (again.layout.num_blocks, again.layout.capacity_tokens) == (777, server.layout.capacity_tokens)


@pytest.mark.parametrize(
    ("vllm", "model", "changes", "options", "block_size", "token_bytes"),
    [
        (VLLM, "qwen3-30b-a3b", {}, "--hardware=b200 --vllm-arg=--kv-cache-dtype=nvfp4", 64, 48 * 4 * 144),
        (
            VLLM,
            "qwen3-30b-a3b",
            {"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_quant_algo": "FP8"},
            "",
            64,
            49_152,
        ),
        ("0.22.1", "deepseek-v3", {}, "", 16, 70_272),
        ("0.22.1", "deepseek-v3", {}, "--vllm-arg=--kv-cache-dtype=fp8", 64, 35_136),
        ("0.22.1", "deepseek-v3", {}, "--vllm-arg=--attention-backend=FLASHMLA", 64, 70_272),
        ("0.22.1", "deepseek-v3", {}, "--hardware=b200", 32, 70_272),
        ("0.22.1", "deepseek-v3", {}, "--hardware=a100", 16, 70_272),
        (VLLM, "deepseek-v3", {}, "--hardware=b200", 64, 70_272),
        (VLLM, "deepseek-v3", {}, "--vllm-arg=--kv-cache-dtype=fp8", 64, 35_136),
    ],
)
def test_blocks_are_those_of_the_gpus_own_backend(
    cli, tmp_path, vllm, model, changes, options, block_size, token_bytes
):
    config = read_json(CONFIGS / f"{model}.json") | ({"quantization_config": changes} if changes else {})
    (tmp_path / "config.json").write_text(json.dumps(config))
    result = cli(
        "layout", f"--vllm={vllm}", "--profile=config.json", "--json", "--kv-gib=40", *options.split()
    )
    assert result.status == 0, result.err
    (group,) = json.loads(result.out)["layout"]["groups"]
    assert (group["block_size"], group["bytes_per_block"]) == (block_size, block_size * token_bytes)


def test_pasted_flags_and_variables_start_a_server_and_are_recorded(run_suite, tmp_path):
    args = (
        "--enable-prefix-caching org/m --kv-cache-memory 6G --reasoning-parser qwen3 -dpa 127.0.0.2 -dpb ray"
    )
    args += " --grpc-port 1 --enable-extensible-kv-cache -O3 --api-key pl4nted"
    args += (
        """ -sc '{"method": "ngram", "num_speculative_tokens": 2, "enable_adaptive_verification": true}'"""
    )
    env = {"VLLM_BATCH_INVARIANT": 1, "VLLM_API_KEY": "pl4nted"}
    write_case(tmp_path, "c", CHAT, engine={"args": args, "env": env}, snapshot=False)
    result = run_suite(f"--vllm={VLLM}", "-k", "hits_equal")
    assert result.status == 0, result.output
    case = result.record["cases"]["qwen30-trace-c"]
    assert (case["layout"]["capacity_tokens"], case["deployment"]["env"]) == (
        65_536,
        {"VLLM_BATCH_INVARIANT": "1"},
    )
    assert "pl4nted" not in result.output + json.dumps(result.record)


@pytest.fixture
def checkout(public_file, tmp_path):
    shutil.unpack_archive(public_file(f"vllm-{VLLM}.tar.gz", "vLLM's sdist"), tmp_path, filter="data")
    return tmp_path / f"vllm-{VLLM}"


def test_a_checkout_gates_as_its_wheel_and_blocks_with_a_fault(cli, checkout):
    cases = (
        "-k",
        "(qwen30 and (churn or chat-tp1)) or qwen3next-trace-endings",
        "--remedy-budget=0",
        "--shrink-budget=0",
    )
    result = cli("gate", f"vllm/vllm-openai:v{VLLM}", checkout, *cases)
    assert (result.status, "exactly as many tokens" in result.out.splitlines()[0]) == (0, True), result.out
    manager = checkout / "vllm/v1/core/kv_cache_manager.py"
    bound = "request.get_max_cache_hit_length(max_cache_hit_length)"
    manager.write_text(manager.read_text().replace(bound, f"{bound} // 2"))
    result = cli("gate", VLLM, checkout, *cases)
    assert (result.status, "more tokens" in result.out.splitlines()[0]) == (1, True), result.out
