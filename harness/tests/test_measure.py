"""Measuring a case on a server directly, without a pytest run around it."""

import subprocess
import sys
from contextlib import ExitStack, closing

import pytest

from fake_engine import FakeEngine, serving
from kvconform.errors import BeyondLimit, EngineError, Inconclusive, NoEstimate, Unsupported
from kvconform.measuring.recording import case_record
from kvconform.measuring.served import ServedEvidence
from kvconform.measuring.servers import ServerManager
from kvconform.measuring.shrinking import Deadline, OutOfTime, Shrinker
from kvconform.measuring.suite import Suite
from kvconform.options import Options
from samples import CHAT, write_case
from test_wrong_engines import CHURN

COMPLETIONS = "/v1/completions"


@pytest.fixture
def measured(qwen, tmp_path, tmp_path_factory):
    """Return a function that gives a case's evidence and its fake engine. Setup calls are not counted."""
    with ExitStack() as stack:

        def run(spec=CHAT, faults=(), ranks=1, **options):
            write_case(tmp_path, "c", spec)
            fake = FakeEngine(qwen, tmp_path / "fake.log", ranks=ranks)
            suite = Suite(Options(vllm_url=stack.enter_context(serving(fake))), tmp_path)
            target = stack.enter_context(closing(ServerManager(suite, tmp_path))).target_for(suite.cases[0])
            fake.faults.update(faults)
            fake.calls.clear()
            fake.reset()
            return ServedEvidence(
                suite.prepared(suite.cases[0], tmp_path_factory.mktemp("made")), target, **options
            ), fake

        yield run


def test_nothing_is_sent_until_it_is_asked_for_and_nothing_twice(measured):
    evidence, fake = measured()
    assert (evidence.expected().hit_tokens > 0, case_record(evidence).hits, fake.calls) == (True, None, {})
    assert (
        evidence.observed().per_request
        == evidence.sequential_pass().per_request
        == evidence.expected().per_request
    )
    assert case_record(evidence).hits.observed == evidence.expected().per_request
    assert (fake.calls[COMPLETIONS], evidence.failure) == (len(evidence.prepared.trace), None)


@pytest.mark.parametrize(
    ("spec", "faults", "part", "reason"),
    [
        (CHAT | {"dp": 2}, [], "expected", NoEstimate),
        (CHAT | {"concurrency": 2}, [], "concurrent_pass", BeyondLimit),
        (CHAT, [], "event_pass", Unsupported),
        (CHAT, ["dies"], "sequential_pass", EngineError),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_measured_keeps_its_reason_and_is_not_tried_again(
    measured, spec, faults, part, reason
):
    evidence, fake = measured(spec, faults, ranks=spec.get("dp", 1))
    sent = []
    for _ in range(2):
        with pytest.raises(reason) as raised:
            getattr(evidence, part)()
        sent.append((raised.value, fake.calls[COMPLETIONS]))
    assert (type(sent[0][0]), sent[0]) == (reason, sent[1])


@pytest.mark.parametrize(
    ("faults", "reason"),
    [(["null details"], Unsupported), (["other traffic", "evicted by others"], Inconclusive)],
)
def test_hits_that_may_not_be_the_engines_are_not_handed_out(measured, faults, reason):
    with pytest.raises(reason):
        measured(faults=faults)[0].observed()


def test_a_server_that_is_not_what_the_case_asks_for_is_refused(measured):
    with pytest.raises(Unsupported, match="block_size is 16"):
        measured(CHAT | {"engine": {"block_size": 32}})


def test_a_pass_and_shrinking_stop_when_their_time_runs_out(measured, tmp_path):
    evidence, fake = measured(pace=Deadline.after(0).pace)
    with pytest.raises(OutOfTime):
        evidence.sequential_pass()
    assert fake.calls[COMPLETIONS] == 0
    evidence, _ = measured(CHURN, ["old freeing rule"])
    assert Shrinker(0, None, tmp_path).shrink(evidence) == "the time allowed by --shrink-budget ran out"


def test_the_gate_and_the_corpus_load_without_pytest():
    code = "import sys, kvconform.cli.gates, kvconform.cli.regressions; sys.exit('pytest' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
