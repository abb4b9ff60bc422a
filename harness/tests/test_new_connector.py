"""One class adds a KV connector: a case can then ask for it, and the connector checks run on it."""

from pathlib import Path

import pytest

from fake_engine import FakeEngine, serving
from samples import write_case
from test_wrong_engines import ALIVE, CACHED, EXTERNAL, TIERS

KV, SALTS = "test_loaded_kv_is_the_stored_kv", "test_salts_isolate_in_every_cache"
RESET = "test_a_full_reset_empties_the_cpu_tier"
CONNECTOR_CHECKS = {
    ALIVE,
    CACHED,
    EXTERNAL,
    KV,
    RESET,
    SALTS,
    "test_local_hits_equal_the_estimate",
    "test_vllm_counters_agree_with_both_tiers",
}


@pytest.fixture
def with_a_toy(qwen, run_suite, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    write_case(tmp_path, "toy", {"kind": "trace", "source": TIERS["source"], "toy": {}})

    def run(*arguments, faults=(), has_connector=True):
        fake = FakeEngine(qwen, tmp_path / "fake.log", faults, lmcache=has_connector)
        with serving(fake) as url:
            options = ["--vllm-url", url, "--vllm-log", fake.log, "--allow-reset", "-k", "live and trace"]
            return run_suite(*options, *arguments)

    return run


@pytest.mark.parametrize(
    ("fault", "failed"),
    [
        (None, set()),
        ("corrupted kv", {KV}),
        ("no external hits", {ALIVE, CACHED, EXTERNAL, "test_the_tier_hits_at_every_boundary"}),
        ("ignored salt", {SALTS}),
    ],
)
def test_the_connector_checks_run_on_a_new_connector(with_a_toy, fault, failed):
    result = with_a_toy("-p", "toy_connector", faults=[fault])
    case = result.record["cases"]["qwen30-trace-toy"]
    assert (result.status, result.checks("failed")) == (bool(failed), failed), result.output
    assert (case["layout"]["tiers"][0]["kind"], ", the toy tier" in result.output) == ("toy", True)
    assert fault or result.checks("passed") >= CONNECTOR_CHECKS


def test_a_server_without_the_connector_is_inconclusive_and_its_key_is_unknown_without_the_class(with_a_toy):
    lacking, unknown = with_a_toy("-p", "toy_connector", has_connector=False), with_a_toy()
    assert (lacking.status, "does not use the toy tier" in lacking.output) == (2, True), lacking.output
    assert (unknown.status, "unknown key 'toy'" in unknown.output) == (2, True)
