"""Each injected fault fails the same invariants on a fake server and on a toy core.

tests/real/test_real_drivers.py has such a table for real vLLM.
"""

import pytest

import fake_engine
from conftest import WITHOUT_WAITS
from fake_engine import FakeEngine, serving
from kvconform.engines.vllm.connect import connect
from kvconform.measuring.served import ServedEvidence
from kvconform.measuring.suite import Suite
from kvconform.options import Options
from loads import GROWING, TAKING_TURNS, violated, write_load
from toy_core import toy_load

FAULTS = {
    None: set(),
    "drops half": {"prompts_arrive_whole", "usage_is_true", "counters_add_up", "cached_prefixes_hit"},
    "short outputs": {"every_request_ends"},
    "no hits": {"cached_prefixes_hit"},
    "dies after a hit": {"cached_prefixes_hit"},
    "overreaches": {"no_hit_exceeds_what_was_computed"},
    "underreports": {"usage_is_true", "counters_add_up", "cached_prefixes_hit"},
    "recounts": {"counters_add_up"},
    "foreign kv": {"kv_is_true"},
}
CONNECTOR_FAULTS = {
    None: set(),
    "counts external as local": {"counters_add_up"},
    "subtracts": {"counters_add_up", "no_counter_goes_down"},
}
ROWS = [
    *((fault, False, expected) for fault, expected in FAULTS.items()),
    *((fault, True, expected) for fault, expected in CONNECTOR_FAULTS.items()),
]


def served(tmp_path, tokenizer, source, fault, has_connector):
    path = write_load(tmp_path, None, source=source, **({"lmcache": {}} if has_connector else {}))
    fake = FakeEngine(tokenizer, tmp_path / "fake.log", lmcache=has_connector)
    with serving(fake) as url:
        pair = {"lmcache": "0.5.7.post1", "lmcache_url": url} if has_connector else {}
        suite = Suite(Options(cases=(str(path),), vllm_url=url, **pair), tmp_path)
        target = connect(suite.choice, suite.cases[0].profile, 30, log=fake.log)
        fake.faults, fake.has_hit = {fault}, False
        return ServedEvidence(suite.prepared(suite.cases[0], tmp_path), target).sequential_pass()


def simulated(tmp_path, _, source, fault, has_connector):
    keys = {"source": source, "engine": {"num_blocks": fake_engine.BLOCKS}}
    return toy_load(
        write_load(tmp_path, {"users": 1}, **keys), faults=(fault,), has_tier=has_connector
    ).observations[0]


@pytest.mark.parametrize("driver", [served, simulated])
@pytest.mark.parametrize(("fault", "has_connector", "expected"), ROWS)
def test_a_fault_fails_the_same_invariants(
    tmp_path, qwen, monkeypatch, driver, fault, has_connector, expected
):
    for name, value in WITHOUT_WAITS.items():
        monkeypatch.setattr(name, value)
    source = TAKING_TURNS if has_connector else GROWING
    observed = driver(tmp_path, qwen, source, fault, has_connector)
    assert violated(observed).keys() == expected, violated(observed)
    assert any(request.external_hit for request in observed.requests) == has_connector
