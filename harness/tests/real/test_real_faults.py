"""The gate fails on real vLLM that has been broken, and leaves nothing running. Installs engines."""

import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from kvconform.engines.process import wait_until
from samples import CHAT, write_case
from test_servers import is_gone

SMALL = {"num_blocks": 100, "max_model_len": 1024}


@pytest.fixture(autouse=True)
def _faults_on_the_path(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("faults")))


@pytest.mark.parametrize(
    ("fault", "caught", "sound"),
    [
        ("DropsABlock", "test_hits_equal_the_estimate", "test_counters_agree_with_usage"),
        ("NeverResets", "test_reset_empties_the_cache", "test_hits_equal_the_estimate"),
    ],
)
def test_a_fault_in_real_vllm_is_caught(run_suite, tmp_path, fault, caught, sound):
    write_case(tmp_path, "chat", CHAT, engine=SMALL)
    result = run_suite("--vllm=0.35.0", f"--vllm-arg=--scheduler-cls=faulty.{fault}", "-m", "live")
    assert (caught in result.checks("failed"), sound in result.checks("passed")) == (True, True), (
        result.output
    )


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
        "--vllm=0.35.0",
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
