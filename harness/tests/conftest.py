import importlib.util
import json
import re
import shutil
from collections import namedtuple

import pytest
from cachetools import cached
from msgspec.structs import replace

import warm
from fake_engine import FakeEngine, serving
from kvconform.cli import main
from kvconform.gating.runs import SideRunner
from kvconform.measuring.recording import case_record
from kvconform.models.tokenizer import load_tokenizer
from kvconform.reports import page
from kvconform.support.documents import read_json
from records import record_of, run_record
from toy_core import toy_load

HAS_DEV_EXTRA = all(importlib.util.find_spec(name) for name in ("hypothesis", "scipy", "playwright"))
collect_ignore_glob = [] if HAS_DEV_EXTRA else ["test_*"]
# These waits are not needed for the fake engine: it has no balancer, and does no work after it has answered.
WITHOUT_WAITS = {
    "kvconform.measuring.passes._ANY_BALANCER_HEARS_S": 0,
    "kvconform.measuring.passes._STEADY_FOR_S": 0,
    "kvconform.engines.target._BUSY_FOR_S": 1,
    "kvconform.connectors.lmcache._BLIND_WAIT_S": 0,
}
Result = namedtuple("Result", "status out err")

if HAS_DEV_EXTRA:
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
    settings.load_profile("seeded")


def pytest_terminal_summary(terminalreporter):
    if not HAS_DEV_EXTRA:
        terminalreporter.line("Left out the harness's own tests: pip install -e '.[dev]' includes them.")


@pytest.fixture(scope="session", autouse=True)
def _with_bytecode():
    """Allow bytecode caching, so that the processes that tests start do not each recompile every module."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def _with_each_chart_drawn_once():
    """Cache the charts. Most tests compare the same sample records, and drawing is their slowest part."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(page, "_image", cached({}, key=lambda chart, width: repr((chart, width)))(page._image))
        yield


@pytest.fixture
def cli(capsys):
    """Run a kvconform command in this process."""

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return Result(status, *capsys.readouterr())

    return run


class SuiteRun:
    def __init__(self, status, output, record):
        self.status, self.output = status, output
        self.record = read_json(record) if record.exists() else None

    @property
    def verdicts(self):
        """The exit status, the verdict in the banner and the verdict in the record."""
        banner = re.search(r"= kvconform =+\n(\w+) on ", self.output)
        return self.status, banner and banner[1], self.record and self.record["verdict"]

    def checks(self, outcome):
        assert self.record, self.output
        return {check["check"] for check in self.record["checks"] if check["outcome"] == outcome}


@pytest.fixture
def run_suite(tmp_path, tmp_path_factory):
    """Run `kvconform test` in tmp_path, as a process of its own."""

    def run(*arguments, patches=None):
        record = tmp_path / "record.json"
        record.unlink(missing_ok=True)
        output = tmp_path_factory.mktemp("run") / "output"
        status = warm.run_checks(["--run-record", record, *arguments], tmp_path, output, patches or {})
        return SuiteRun(status, output.read_text(), record)

    return run


@pytest.fixture
def gate(qwen, tmp_path, run_suite):
    """Run the live checks of the cases in tmp_path against a fake engine."""
    # A running server cannot be restarted, and does not show its lookup log.
    reachable = "live and not restart and not lookup_log"

    def run(*arguments, faults=(), log=True, overrides=(), tokenizer=qwen, **settings):
        fake = FakeEngine(tokenizer, tmp_path / "fake.log", faults, **settings)
        fake.overrides.update(overrides)
        with serving(fake) as url:
            options = ["--vllm-url", f"{url}/v1/", "-k", reachable, "--shrink-budget", 0]
            options += ["--lmcache", "0.5.7.post1", "--lmcache-url", url] if fake.lmcache else []
            options += ["--vllm-log", fake.log] if log else []
            result = run_suite(*options, *arguments, patches=WITHOUT_WAITS)
        result.fake, result.url = fake, url
        return result

    return run


@pytest.fixture(scope="session")
def qwen():
    return load_tokenizer("qwen30")


@pytest.fixture(scope="session")
def public_file(pytestconfig):
    """A function that finds a file of public data in the --trace-dir folders, or skips the test."""

    def find(name, owner):
        for folder in pytestconfig.option.trace_dir:
            if (path := pytestconfig.invocation_params.dir / folder / name).exists():
                return path
        pytest.skip(f"{owner} {name} is not on this machine. Give --trace-dir with its folder.")

    return find


@pytest.fixture(scope="session")
def mooncake(public_file):
    return public_file("conversation_trace.jsonl", "Mooncake's")


@pytest.fixture
def compare_with(cli, tmp_path):
    """Compare the sample record with a copy in which each path has a new value."""

    def run(changes, *arguments):
        new = run_record()
        for (*parents, key), value in changes.items():
            place = new
            for parent in parents:
                place = place[parent]
            place[key] = value
        for name, record in (("old", run_record()), ("new", new)):
            (tmp_path / name).write_text(json.dumps(record))
        return cli("compare", tmp_path / "old", tmp_path / "new", *arguments)

    return run


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH. Install it to test the HTML pages.")
    from playwright.sync_api import sync_playwright  # Only the dev extra has it.

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])


@pytest.fixture
def toy_simulate(cli, tmp_path, monkeypatch):
    """Return a function that runs `simulate`, with the toy core in place of a run of the checks."""

    def records(runner, engine):
        suite = runner.suite(engine)
        loads = {case.id: toy_load(case, suite.repeats_of(case)) for case in suite.cases if case.load}
        record = record_of({name: case_record(evidence) for name, evidence in loads.items()})
        return [replace(record, versions=replace(record.versions, vllm=engine.vllm))]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(SideRunner, "records", records)
    return lambda *arguments: cli("simulate", *arguments)


@pytest.fixture
def simulate(toy_simulate):
    """`toy_simulate` with a release."""
    return lambda *arguments: toy_simulate("--vllm=0.36.0", *arguments)
