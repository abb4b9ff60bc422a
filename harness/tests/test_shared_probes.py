"""Cases on one server share the probe that sends prompts twice, as long as it passes."""

from dataclasses import replace

import pytest

from fake_engine import FakeEngine, serving
from kvconform.checks import test_liveness as liveness_checks
from kvconform.engines.choice import choose
from kvconform.engines.vllm.connect import connect
from kvconform.measuring.served import ServedEvidence
from kvconform.measuring.suite import Suite
from kvconform.options import Options
from samples import CHAT, write_case

PROBE_REQUESTS = 4
HASH_IDS = {"repeats": [[1, 2, 3]] * 2, "unique": [[1, 2, 3], [4, 5, 6]]}


@pytest.fixture
def server(qwen, tmp_path):
    """A fake engine's target, and a function that runs the check and counts the probes that it sent."""
    for name, prompts in HASH_IDS.items():
        rows = [{"input_length": 33, "output_length": 1, "hash_ids": ids} for ids in prompts]
        write_case(tmp_path, name, CHAT, source={"block_size": 16, "requests": rows})
    suite, fake = Suite(Options(), tmp_path), FakeEngine(qwen, tmp_path / "fake.log")
    cases = {case.path.stem: suite.prepared(case, tmp_path) for case in suite.cases}
    with serving(fake) as url:
        target = connect(choose(None, None, url, None, None, 30), suite.cases[0].profile, 30)
        target = replace(target, restart_engine=fake.reset)

        def check(name, fault_in_probe=None):
            observed = ServedEvidence(cases[name], target).observed()
            sent = len(fake.bodies)
            fake.faults |= {fault_in_probe}
            try:
                liveness_checks.test_repeats_that_have_room_hit(cases[name].case, target, observed)
            finally:
                fake.faults -= {fault_in_probe}
            return (len(fake.bodies) - sent) / PROBE_REQUESTS

        yield target, check


def test_the_probe_is_repeated_only_for_a_case_without_hits_and_after_a_restart(server):
    target, check = server
    assert [check(name) for name in ("repeats", "repeats", "unique", "repeats")] == [1, 0, 1, 0]
    target.restart()
    assert check("repeats") == 1


def test_a_probe_that_fails_does_so_for_every_case_even_if_it_once_passed(server):
    _, check = server
    check("repeats")
    for name in ("unique", "repeats", "repeats"):
        with pytest.raises(AssertionError, match=f"{name}, in a probe"):
            check(name, "no hits")
