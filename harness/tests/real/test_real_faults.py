"""The gate fails on real vLLM that has been broken, and leaves nothing running. Installs engines."""

import json
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from kvconform.support.waiting import wait_until
from samples import CHAT, profile_with, write_case
from test_servers import is_gone

SMALL = {"num_blocks": 100, "max_model_len": 1024}


@pytest.fixture(autouse=True)
def _faults_on_the_path(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("faults")))


@pytest.mark.parametrize(
    ("fault", "caught", "passing"),
    [
        ("DropsABlock", "test_hits_equal_the_estimate", "test_counters_agree_with_usage"),
        ("NeverResets", "test_reset_empties_the_cache", "test_hits_equal_the_estimate"),
    ],
)
def test_a_fault_in_real_vllm_is_caught(run_suite, tmp_path, fault, caught, passing):
    write_case(tmp_path, "chat", CHAT, engine=SMALL)
    result = run_suite("--vllm=0.36.0", f"--vllm-arg=--scheduler-cls=faulty.{fault}", "-m", "live")
    assert (caught in result.checks("failed"), passing in result.checks("passed")) == (True, True), (
        result.output
    )


@pytest.mark.parametrize(
    ("model", "kind"),
    [
        ("gptoss", "full_attention"),
        ("gptoss", "sliding_window"),
        ("qwen3next", "mamba"),
        ("llama4-scout-text", "chunked_attention"),
        ("deepseek3", "full_attention"),
    ],
)
def test_a_hit_on_another_prefix_is_caught_in_each_kind_of_group(
    run_suite, tmp_path, monkeypatch, model, kind
):
    """All token counts are right, so only the shadow KV can detect the fault."""
    rows = [{"input_length": 2100, "output_length": 2, "hash_ids": [name] * 5} for name in (1, 1, 2, 2)]
    model = profile_with(tmp_path, model) if "-" in model else model
    write_case(tmp_path, "twice", CHAT, model=model, source={"block_size": 512, "requests": rows})
    monkeypatch.setenv("FAULTY_KIND", kind)
    fault = "--vllm-arg=--scheduler-cls=faulty.FindsAnotherPrefix"
    result = run_suite("--vllm=0.36.0", fault, "-k", "twice and (reused_kv or hits_equal)")
    assert result.checks("failed") == {"test_reused_kv_is_that_of_the_prefix"}, result.output
    assert "test_hits_equal_the_estimate" in result.checks("passed")
    messages = " ".join(check["message"] for check in result.record["checks"])
    assert re.findall(r"request (\d) reused", messages) == ["3"]


def test_kv_corrupted_on_its_way_through_the_real_connector_is_caught(run_suite, tmp_path):
    source = CHAT["source"] | {"prefix_tokens": 256}
    write_case(tmp_path, "chat", CHAT, source=source, engine={"prefix_caching": False}, lmcache={})
    pair = ("--vllm=0.32.0", "--lmcache=0.5.7.post1", "--vllm-arg=--scheduler-cls=faulty.CorruptsKv")
    result = run_suite(*pair, "-k", "stored_kv or external_hits")
    assert result.checks("failed") == {"test_loaded_kv_is_the_stored_kv"}, result.output
    assert "test_external_hits_equal_the_estimate" in result.checks("passed")


def test_no_server_is_left_after_pytest_is_killed(tmp_path):
    write_case(tmp_path, "churn", CHAT, source={"generator": "churn", "requests": 5000}, engine=SMALL)
    command = [
        sys.executable,
        "-m",
        "kvconform",
        "test",
        "--vllm=0.36.0",
        "-k",
        "token_counts",
        "--basetemp=temp",
    ]
    with subprocess.Popen(command, cwd=tmp_path) as run:
        assert wait_until(
            lambda: any("started running" in log.read_text() for log in tmp_path.rglob("vllm.log")), 900, 1
        )
        pids = [child.pid for child in psutil.Process(run.pid).children(recursive=True)]
        run.kill()
    assert len(pids) >= 3
    assert wait_until(lambda: all(map(is_gone, pids)), 10)


def test_a_cases_own_config_is_served_and_recorded(run_suite, tmp_path):
    path = write_case(
        tmp_path, "chat", CHAT, engine={"config": "prod.yaml", "args": "-tp 4 --api-key s3cret"}
    )
    config = "kv-cache-dtype: fp8\nmax-num-batched-tokens: 2048\nblock-size: 32\nasync-scheduling: false\n"
    path.with_name("prod.yaml").write_text(f"{config}host: 0.0.0.0\ndownload-dir: {tmp_path}\n")
    result = run_suite("--vllm=0.36.0", "-m", "live", "--no-skips")
    assert result.status == 0, result.output
    served = result.record["cases"]["qwen30-trace-chat"]["deployment"]
    resolved = {"cache.cache_dtype": "fp8", "scheduler.max_num_batched_tokens": 2048, "cache.block_size": 32}
    assert served["settings"].items() >= resolved.items()
    assert {"--kv-cache-dtype=fp8", "--max-num-batched-tokens=2048", "--block-size=32"} <= set(
        served["flags"]
    )
    assert result.record["models"]["qwen30"]["behaviours"]["default_block_size"] == 64
    assert result.record["engine_packages"]["vllm"] == "0.36.0"
    assert not re.search(f"s3cret|{tmp_path}|{Path.home()}", json.dumps(result.record))


def test_tensor_parallelism_in_vllm_arg_runs_and_a_block_size_there_is_no_default(run_suite, tmp_path):
    write_case(tmp_path, "chat", CHAT)
    flags = ("--vllm-arg=--tensor-parallel-size=4", "--vllm-arg=--block-size=32")
    result = run_suite("--vllm=0.36.0", *flags, "-k", "hits_equal")
    assert result.status == 0, result.output
    assert result.record["models"]["qwen30"]["behaviours"]["default_block_size"] is None
