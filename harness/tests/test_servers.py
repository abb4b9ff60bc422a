"""Lifetimes and environments, with plain Python processes as the servers."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from kvconform import InputError
from kvconform.engines import environments, pool
from kvconform.engines.client import Reply, base_url
from kvconform.engines.latency import budget_problems, latency_figures
from kvconform.engines.metrics import Metrics
from kvconform.engines.process import ServerProcess, wait_until
from kvconform.engines.replay import Timed
from kvconform.engines.setup import refuse_misrepresented
from kvconform.errors import EngineError
from kvconform.models.profiles import load_profile

# A server and a child of it, both deaf to SIGTERM.
STUBBORN = (
    "import os, signal, time; signal.signal(15, signal.SIG_IGN); os.fork(); os.write(1, "
    "b'%d ' % os.getpid()); time.sleep(99)"
)


def start(tmp_path, code, **more):
    return ServerProcess("the server", [sys.executable, "-c", code], os.environ, tmp_path / "log", **more)


def pids_in(log):
    assert wait_until(lambda: log.exists() and len(log.read_text().split()) == 2, 60)
    return [int(word) for word in log.read_text().split()]


def is_gone(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def test_stopping_ends_the_whole_group(tmp_path):
    server = start(tmp_path, STUBBORN)
    pids = pids_in(server.log)
    server.stop()
    assert wait_until(lambda: all(map(is_gone, pids)), 30)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_server_does_not_outlive_its_starter(tmp_path, how):
    code = (
        "import os, pathlib, signal, sys, time; from kvconform.engines.process import ServerProcess\n"
        "signal.signal(2, signal.default_int_handler)\n"
        f"server = ServerProcess('s', [sys.executable, '-c', {STUBBORN!r}], os.environ, "
        "pathlib.Path('log').absolute())\n"
        "time.sleep(99)"
    )
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, stderr=subprocess.DEVNULL) as starter:
        pids = pids_in(tmp_path / "log")
        starter.send_signal(how)
    assert wait_until(lambda: all(map(is_gone, pids)), 30)


def test_a_workers_server_does_not_outlive_the_controller(tmp_path):
    with subprocess.Popen(["sleep", "99"]) as controller:
        server = start(tmp_path, STUBBORN, owner_pid=controller.pid)
        pids = pids_in(server.log)
        controller.kill()
        assert wait_until(lambda: all(map(is_gone, pids)), 30)
    server.stop()


@pytest.mark.parametrize(
    ("ending", "limit", "cause"),
    [("exit(3)", 60, "died at start, with status 3"), ("time.sleep(99)", 0.1, "not ready within")],
)
def test_a_failed_start_gives_the_end_of_the_log_and_the_cause_above_it(tmp_path, ending, limit, cause):
    server = start(
        tmp_path, f"import time; print('ValueError: too small', *range(100), sep='\\n', flush=True); {ending}"
    )
    assert wait_until(lambda: "99" in server.log.read_text(), 60)
    with pytest.raises(EngineError, match=rf"(?s){cause}.*ValueError: too small.*\n99$"):
        server.wait_ready(lambda: False, limit)
    server.stop()


def test_the_pool_starts_each_server_once_and_some_ahead(monkeypatch):
    events = []
    monkeypatch.setattr(pool, "_MOST_AT_ONCE", 2)

    @contextmanager
    def starter(name):
        def ready():
            if name == "b":
                raise EngineError("died\nits log")
            return name

        events.append(f"+{name}")
        yield ready
        events.append(f"-{name}")

    engines = pool.EnginePool(starter, "abcd")
    assert [engines.engine("a"), engines.engine("a")] == ["a", "a"]
    for message in ("died\nits log$", "died$"):
        with pytest.raises(EngineError, match=message):
            engines.engine("b")
    assert [engines.engine("c"), engines.engine("d")] == ["c", "d"]
    engines.close()
    assert " ".join(events) == "+a +b -b -a +c +d -c -d"


@pytest.mark.parametrize(
    ("config", "kind"),
    [
        ({"sliding_window": 4096}, "sliding-window"),
        ({"text_config": {"layer_types": ["sliding_attention", "full_attention"]}}, "sliding-window"),
        ({"attention_chunk_size": 8192}, "sliding-window"),
        ({"layer_types": ["linear_attention", "full_attention"]}, "hybrid"),
        ({"mamba_d_state": 16}, "hybrid"),
        ({"kv_lora_rank": 512}, "MLA"),
    ],
)
def test_a_model_that_the_worker_would_misrepresent_is_refused(config, kind):
    profile = load_profile("qwen30")
    refuse_misrepresented(
        replace(profile, config=profile.config | {"sliding_window": 4096, "use_sliding_window": False})
    )
    with pytest.raises(InputError, match=f"{kind}.*--vllm-url"):
        refuse_misrepresented(replace(profile, config=profile.config | config))


@pytest.fixture
def fake_uv(tmp_path, monkeypatch):
    """Makes an empty environment, and cannot resolve any LMCache."""
    (uv := tmp_path / "uv").write_text(
        '#!/bin/sh\necho "$1" >> "$0.calls"\n[ "$1" = venv ] && mkdir -p "$5/bin" && touch "$5/bin/python"\n'
        'case "$*" in *lmcache==*) echo "error: No solution: needs api>=2" >&2; exit 1;; esac\n'
    )
    uv.chmod(0o755)
    monkeypatch.setenv("KVCONFORM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(environments, "find_uv_bin", lambda: str(uv))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50e9))
    return tmp_path / "uv.calls"


def test_environments_are_installed_once_listed_and_removed(cli, fake_uv):
    assert environments.install("0.35.0") == environments.install("v0.35.0")
    assert fake_uv.read_text().split() == ["venv", "pip"]
    with pytest.raises(
        EngineError, match=r"vllm==0\.35\.0 with lmcache==1: error: No solution: needs api>=2"
    ):
        environments.install("0.35.0", "1")
    assert cli("engines", "list").out == "vllm-0.35.0  0.0 GB\n"
    assert [cli("engines", "remove", name).status for name in ("..", "vllm-0.35.0")] == [2, 0]
    assert cli("engines", "list").out == "None installed.\n"


def test_a_short_disk_is_told_before_anything_is_fetched(fake_uv, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=3e9))
    with pytest.raises(EngineError, match=r"needs 12 GB, .* has 3\.0 free"):
        environments.install("0.35.0")
    assert not fake_uv.exists()


def test_a_counter_under_two_names_is_not_added_up():
    old = 'vllm:gpu_prefix_cache_hits_total{engine="0"} 7\n'
    assert [Metrics.parse(page).counter("hits") for page in ("", old, old + old.replace("gpu_", ""))] == [
        None,
        7,
        7,
    ]


def test_urls_as_people_write_them():
    assert {base_url(url) for url in ("localhost:8", "http://localhost:8/", "http://localhost:8/v1")} == {
        "http://localhost:8"
    }
    for url in ("http://me:secret@localhost", "ftp://localhost", "http://localhost:port", ""):
        with pytest.raises(InputError) as refusal:
            base_url(url)
        assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(("late", "fell_behind"), [(0.001, False), (0.1, True)])
def test_latency_figures_and_a_late_client_fails_any_budget(late, fell_behind):
    timings = [Timed(at - late, at, at + 0.1, at + 0.5, at + 1, Reply(9, 5, 0)) for at in (1, 2)]
    figures = latency_figures(timings, 1, False)
    assert [figures[name]["p99"] for name in ("ttft_ms", "tpot_ms", "e2e_ms")] == [100, 100, 1000]
    assert (figures["requests_per_s"], figures["output_tokens_per_s"]) == (1, 5)
    assert (
        any("fell behind" in problem for problem in budget_problems(figures, {"e2e_ms": {"p99": 9999}}))
        == fell_behind
    )
