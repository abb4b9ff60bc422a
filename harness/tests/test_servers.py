"""Server lifetimes and engine environments, with plain Python processes in place of the servers."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace

import msgspec
import psutil
import pytest

from kvconform import InputError
from kvconform.checks import test_latency as latency_checks
from kvconform.clients.http import base_url
from kvconform.clients.metrics import Metrics
from kvconform.connectors.base import ConnectorConfig, ConnectorSite
from kvconform.connectors.lmcache import LmcacheServer
from kvconform.engines import pool
from kvconform.engines.replies import Reply, TimedReply
from kvconform.errors import EngineError, Unsupported
from kvconform.installation import environments
from kvconform.layout import SLIDING_WINDOW, Layout, full_attention_groups
from kvconform.measuring.latency import LatencyReplay, latency_metrics
from kvconform.processes.forks import WarmParent
from kvconform.processes.process import SupervisedProcess
from kvconform.processes.runtime import Runtime
from kvconform.support.waiting import wait_until
from kvconform.weightless.protocol import Job, KvCacheGroup, Serve

# A server and a child of it, which both ignore SIGTERM.
STUBBORN = (
    "import os, signal, time; signal.signal(15, signal.SIG_IGN); os.fork(); os.write(1, "
    "b'%d ' % os.getpid()); time.sleep(99)"
)


def start(tmp_path, code, **more):
    return SupervisedProcess("the server", [sys.executable, "-c", code], os.environ, tmp_path / "log", **more)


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
        "import os, pathlib, signal, sys, time\n"
        "from kvconform.processes.process import SupervisedProcess\n"
        "signal.signal(2, signal.default_int_handler)\n"
        f"server = SupervisedProcess('s', [sys.executable, '-c', {STUBBORN!r}], os.environ, "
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


@pytest.mark.parametrize(
    ("ending", "first_line"),
    [
        (
            "exit(3)",
            "the server died at start, with status 3: it exited with an error. "
            "Look for the cause in the end of its log, which is printed in the terminal.",
        ),
        (
            "os.kill(os.getpid(), signal.SIGKILL)",
            "the server died at start, with status 137: it was killed by SIGKILL, which usually comes from "
            "the out-of-memory killer. "
            "Free some memory or raise the container's memory limit, and run again.",
        ),
        (
            "os.kill(os.getpid(), signal.SIGTERM)",
            "the server died at start, with status 143: it was killed by SIGTERM. "
            "Find out what sent that signal, such as a job's time limit, and run again.",
        ),
    ],
    ids=["error", "SIGKILL", "SIGTERM"],
)
def test_a_death_at_start_gives_the_status_in_words_and_then_the_last_error(tmp_path, ending, first_line):
    """Records store the first line, so it must not quote the log."""
    log = "OSError: earlier\nValueError: too small\nRuntimeError: see the root cause above\nshutting down"
    server = start(tmp_path, f"import os, signal; print({log!r}, flush=True); {ending}")
    with pytest.raises(EngineError) as death:
        server.wait_ready(lambda: False, 60)
    server.stop()
    assert str(death.value).splitlines()[:2] == [
        first_line,
        "The last error in its log: ValueError: too small",
    ]


def test_a_worker_that_dies_at_start_is_reported_although_its_server_keeps_running(tmp_path):
    server = start(tmp_path, "import time; print('WorkerProc failed to start.', flush=True); time.sleep(99)")
    with pytest.raises(EngineError, match=r"(?s)died at start, in its worker.*WorkerProc"):
        server.wait_ready(lambda: False, 90)
    server.stop()


FORKING = (
    "import sys; from kvconform.weightless import forks\n"
    "if job := forks.serve(int(sys.argv[1]), id): exec(job.arguments[0])"
)


def job(code, log):
    return Job(task=Serve(False), arguments=[code], environment={"GIVEN": "3"}, log=str(log), grace_s=0.1)


def warm_parent(tmp_path, code=FORKING):
    return WarmParent([sys.executable, "-c", code], os.environ, tmp_path / "parent.log")


def test_forks_get_their_own_log_variables_and_status_and_stop_apart(tmp_path):
    parent = warm_parent(tmp_path)
    stubborn = parent.fork("one", job(STUBBORN, tmp_path / "one.log"))
    failing = parent.fork(
        "two", job("import os; print('why'); exit(int(os.environ['GIVEN']))", tmp_path / "two.log")
    )
    with pytest.raises(EngineError, match=r"(?s)two died at start, with status 3.*\nwhy$"):
        failing.wait_ready(lambda: False, 60)
    failing.stop()
    pids = pids_in(stubborn.log)
    assert (stubborn.status(), any(map(is_gone, pids))) == (None, False)
    stubborn.stop()
    assert wait_until(lambda: all(map(is_gone, pids)), 30)
    parent.stop()


def test_a_parent_that_cannot_import_gives_its_own_log(tmp_path):
    parent = warm_parent(tmp_path, "import absent_module")
    for name in ("queued", "late"):
        with pytest.raises(EngineError, match=r"(?s)died at start.*absent_module"):
            parent.fork(name, job("", tmp_path / f"{name}.log")).wait_ready(lambda: False, 60)
    parent.stop()


@pytest.mark.parametrize("killed", ["starter", "parent"])
def test_a_fork_outlives_neither_its_starter_nor_its_parent(tmp_path, killed):
    code = (
        "import os, pathlib, sys, time; from kvconform.processes.forks import WarmParent\n"
        "from kvconform.weightless.protocol import Job, Serve\n"
        f"parent = WarmParent([sys.executable, '-c', {FORKING!r}], os.environ, pathlib.Path.cwd() / 'p')\n"
        f"server = parent.fork('s', {job(STUBBORN, tmp_path / 'log')!r}); time.sleep(99)"
    )
    with psutil.Popen([sys.executable, "-c", code], cwd=tmp_path) as starter:
        pids_in(tmp_path / "log")
        (supervisor,) = starter.children()
        pids = [one.pid for one in starter.children(recursive=True)]
        (starter if killed == "starter" else supervisor.children()[0]).kill()
        assert wait_until(lambda: all(map(is_gone, pids)), 30)
        starter.kill()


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

    engines = pool.TargetPool(starter, "abcd")
    assert [engines.target("a"), engines.target("a")] == ["a", "a"]
    for _ in range(2):
        with pytest.raises(EngineError, match="died"):
            engines.target("b")
    assert [engines.target("c"), engines.target("d")] == ["c", "d"]
    engines.close()
    assert " ".join(events) == "+a +b -b -a +c +d -c -d"


@pytest.mark.parametrize(
    ("lmcache", "mode", "is_supported"),
    [("0.5.0", None, True), ("0.5.0", "engine_driven", False), ("0.4.7", None, False)],
)
def test_sliding_window_attention_is_skipped_in_a_mode_that_cannot_copy_it(
    tmp_path, lmcache, mode, is_supported
):
    plain = Layout(groups=full_attention_groups(16), block_size=16, num_blocks=None)
    sliding_window = msgspec.structs.replace(
        plain, groups=(*plain.groups, KvCacheGroup(SLIDING_WINDOW, 16, window=128))
    )
    runtime = Runtime(Path(shutil.which("true")), "0.32.0", lmcache, tmp_path, 1)
    site = ConnectorSite(
        ConnectorConfig(LmcacheServer, transfer_mode=mode),
        None,
        None,
        1,
        False,
        runtime,
        tmp_path,
        tmp_path,
        (),
    )
    with LmcacheServer.start(site) as connector:
        connector.require_fit(plain)
        with nullcontext() if is_supported else pytest.raises(Unsupported, match="lmcache_driven"):
            connector.require_fit(sliding_window)


@pytest.fixture
def fake_uv(tmp_path, monkeypatch):
    """Replace uv with a script that makes an empty environment, and fails to resolve any LMCache."""
    (uv := tmp_path / "uv").write_text(
        f"""#!{sys.executable}
import pathlib, sys
words = sys.argv[1:]
print(*words, file=open(sys.argv[0] + ".calls", "a"))
if words[0] == "venv":
    pathlib.Path(words[-1], "bin").mkdir(parents=True)
    pathlib.Path(words[-1], "bin/python").touch()
if words[1] == "compile":
    wanted = open(words[-1]).read()
    if "lmcache" in wanted:
        sys.exit("error: No solution: needs api>=2")
    others = [("flashinfer-cubin", "1"), ("torchcodec", "0.14"), ("torch", "2")]
    pins = [wanted.split("=="), *others * ("--no-deps" not in words)]
    table = '[[packages]]\\nname = "%s"\\nversion = "%s"\\n'
    table += "wheels = [{{upload-time = 2026-07-14T08:00:00Z}}]\\n"
    pathlib.Path(words[words.index("-o") + 1]).write_text("".join(table % tuple(pin) for pin in pins))
"""
    )
    uv.chmod(0o755)
    monkeypatch.setenv("KVCONFORM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(environments, "find_uv_bin", lambda: str(uv))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50e9))
    return tmp_path / "uv.calls"


def test_environments_are_installed_once_listed_and_removed(cli, fake_uv):
    assert environments.install("0.35.0") == environments.install("v0.35.0")
    venv, _, resolve, install = (line.split() for line in fake_uv.read_text().splitlines())
    assert (venv[0], resolve[1], install[-2:]) == ("venv", "compile", ["vllm==0.35.0", "torch==2"])
    assert resolve[resolve.index("--exclude-newer") + 1] == "2026-07-15T08:00:00+00:00"
    with pytest.raises(
        EngineError, match=r"vllm==0\.35\.0 with lmcache==1\nerror: No solution: needs api>=2"
    ):
        environments.install("0.35.0", "1")
    assert cli("engines", "list").out == "vllm-0.35.0  0.0 GB\n"
    assert [cli("engines", "remove", name).status for name in ("..", "vllm-0.35.0")] == [2, 0]
    assert cli("engines", "list").out == "None installed.\n"


def test_too_little_disk_space_is_reported_before_any_download(fake_uv, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=3e9))
    with pytest.raises(EngineError, match=r"needs 8 GB, .* has 3\.0 GB free"):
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
def test_latency_metrics_and_a_late_client_fails_any_budget(late, fell_behind):
    timings = [TimedReply(at - late, at, at + 0.1, at + 0.5, at + 1, Reply(9, 5, 0)) for at in (1, 2)]
    metrics = latency_metrics(timings, 1, False)
    assert [metrics.percentiles(name).p99 for name in ("ttft_ms", "tpot_ms", "e2e_ms")] == [100, 100, 1000]
    assert (metrics.requests_per_s, metrics.output_tokens_per_s) == (1, 5)
    case = SimpleNamespace(id="c", latency=SimpleNamespace(budgets={"e2e_ms": {"p99": 9999}}))
    with pytest.raises(AssertionError, match="fell behind") if fell_behind else nullcontext():
        latency_checks.test_latency_is_within_budget(
            case, LatencyReplay(SimpleNamespace(had_other_traffic=False), metrics)
        )
