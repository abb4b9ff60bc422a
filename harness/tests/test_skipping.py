"""The parts of skipping decode steps that need no engine. real/test_real_skipping.py runs it on vLLM."""

from array import array
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace as changed

from kvconform.cases.downloads import TraceAccess
from kvconform.cases.loading import load_cases
from kvconform.cases.prepared import PreparedCase
from kvconform.cases.workload import load_workload
from kvconform.engines.simulator import SimulatedRun, Simulator
from kvconform.engines.unfilled_runs import UnfilledRuns
from kvconform.errors import HarnessFailure
from kvconform.measuring.recording import case_record
from kvconform.measuring.simulated import SimulatedEvidence
from kvconform.weightless.protocol import AttentionTimes, ExpertTimes, KvCacheGroup, StepTimes
from kvconform.weightless.sequences import ScheduledChunk, Sequence
from kvconform.weightless.shadow import ShadowKv
from kvconform.weightless.simulation.boundaries import Boundary, steps_before
from kvconform.weightless.simulation.step_times import StepBatch, step_cost
from loads import AGENTS, write_load
from toy_core import ToySimulator, toy_load, toy_target

LONG = AGENTS | {"sessions": 24, "reply_tokens": 400}
SPEED = StepTimes(
    2.4, 0.013, 0.0071, (AttentionTimes(None, 1.1e-5, 3e-7), AttentionTimes(128, 7e-6, 1e-7)),
    ExpertTimes(3.3, 0.06, 0.003, 0.002),
)  # fmt: skip
positions = st.lists(st.integers(1, 100_000), min_size=1, max_size=20)


@given(positions, st.integers(0, 3), st.integers(1, 3))
def test_steps_timed_in_bulk_cost_exactly_what_they_cost_one_by_one(lengths, speculative, tokens_per_step):
    batch = StepBatch(lengths, [(length, length + speculative) for length in lengths if speculative])
    later = np.arange(0, 200, tokens_per_step)
    one_by_one = [step_cost(SPEED, [batch.later_by(tokens)], 1) for tokens in later.tolist()]
    assert list(zip(*step_cost(SPEED, [batch], 1, later), strict=True)) == one_by_one


@given(positions, st.sampled_from([16, 64, 544]), st.integers(-140, 5), st.integers(0, 9), st.integers(1, 3))
def test_no_skipped_step_is_on_a_boundary_and_the_next_one_is(starts, unit, low, margin, tokens_per_step):
    high = low + tokens_per_step + margin

    def is_on_it(step):
        reached = (start + step * tokens_per_step for start in starts)
        return any((position + low) // unit != (position + high) // unit for position in reached)

    steps = steps_before(Boundary(unit, low, high), starts, tokens_per_step)
    assert [is_on_it(step) for step in range(steps + 1)] == [False] * steps + [True]


@pytest.mark.parametrize("skips_steps", [False, True])
@pytest.mark.parametrize("overwritten_at", [None, 40, 120, 137])
def test_the_shadow_kv_finds_kv_that_is_overwritten_at_any_time_of_a_decode(skips_steps, overwritten_at):
    wrong = []
    observer = SimpleNamespace(skips_steps=skips_steps, on_kv_checked=lambda *report: wrong.append(report[2]))
    shadow = ShadowKv([KvCacheGroup("full_attention", 32)], 9, 0, observer)
    sequence = Sequence("0", array("i", range(1, 40)), 100, [[1, 2, 3, 4, 5]], 0, 39)
    while not sequence.has_all_output:
        start, end = sequence.computed, sequence.length
        if start == overwritten_at:
            shadow.slots[1, :3] = 7
        chunk = ScheduledChunk(sequence, start, end, 0, 1, start == 0, sequence.skipped)
        sequence.computed, sequence.length, sequence.skipped = end, end + 1, 0
        shadow.run(None, [chunk])
    assert max(wrong) == (3 if overwritten_at else 0)


@dataclass(frozen=True)
class ScriptedSimulator(ToySimulator):
    """The toy core behind the real decision to skip. `alter` changes the runs that were to skip steps."""

    alter: object = None
    sent: list = field(default_factory=list)
    run = Simulator.run

    def run_as_given(self, trace, request, on_progress):
        self.sent.append(("trial" if request.shrinks_cache else "load", request.skips_steps))
        plain = changed(request, skips_steps=False, shrinks_cache=False, reports_cache=False)
        result = ToySimulator.run_as_given(self, trace, plain, on_progress).result
        return SimulatedRun(request, self.alter(request, result) if request.skips_steps else result)


def prepare(folder, load, **keys):
    (case,) = load_cases([write_load(folder, load, **keys)])
    return PreparedCase(case, load_workload(case, TraceAccess((), False)), None, None)


def run_scripted(folder, alter, load=None, source=LONG):
    """Run two seeds, and return the runs that the engine got and the record's note on skipping."""
    prepared = prepare(folder, load or {"users": 8}, source=source, engine={"num_blocks": 9000})
    toy = toy_target(prepared.case.deployment, prepared.case.load)
    target = ScriptedSimulator(**vars(toy), alter=alter)
    evidence = SimulatedEvidence(prepared, target)
    evidence.observe(2)
    assert not any(run.fault or any(one.wrong_kv for one in run.result.requests) for run in evidence.runs)
    return target.sent, " ".join(note for note in case_record(evidence).deployment.notes if "step" in note)


def unchanged(request, result):
    return result


def with_request(**changes):
    return lambda _, result: changed(
        result, requests=[changed(result.requests[0], **changes), *result.requests[1:]]
    )


def raise_failure(request, result):
    raise HarnessFailure("the scheduler has no such attribute")


TRIAL = [("trial", False), ("trial", True)]


def test_one_trial_lets_every_seed_skip(tmp_path):
    assert run_scripted(tmp_path, unchanged) == ([*TRIAL, ("load", True), ("load", True)], "")


@pytest.mark.parametrize(
    ("load", "source"), [({"users": 8}, AGENTS), ({"users": 8, "hostile": ["aborts"]}, LONG)]
)
def test_a_short_load_and_fault_injection_run_every_step(tmp_path, load, source):
    assert run_scripted(tmp_path, unchanged, load, source) == ([("load", False)] * 2, "")


@pytest.mark.parametrize(
    ("alter", "reason"),
    [
        (with_request(hit=1), "changed the hits"),
        (with_request(first_token_s=99.0), "changed the requests' times"),
        (lambda _, result: changed(result, cache_digests=["other"]), "changed the contents of the cache"),
        (lambda _, result: changed(result, samples=[]), "changed the engine's counters or cache usage"),
        (lambda _, result: changed(result, stall="stuck"), "did not finish when decode steps were skipped"),
        (raise_failure, "did not finish when decode steps were skipped"),
    ],
)
def test_any_difference_in_the_trial_falls_back_with_a_note(tmp_path, alter, reason):
    sent, note = run_scripted(tmp_path, alter)
    assert (sent, reason in note) == ([*TRIAL, ("load", False), ("load", False)], True), note


@pytest.mark.parametrize(
    "alter", [with_request(wrong_kv=16), lambda _, result: changed(result, stall="stuck"), raise_failure]
)
def test_vllm_is_not_blamed_for_a_failure_that_needs_skipping(tmp_path, alter):
    def after_the_trial(request, result):
        return result if request.shrinks_cache else alter(request, result)

    sent, note = run_scripted(tmp_path, after_the_trial)
    assert sent == [*TRIAL, ("load", True), ("load", False), ("load", False)]
    assert "a run failed only when decode steps were skipped" in note


@pytest.mark.parametrize(
    ("low_blocks", "high_keys", "is_shared"),
    [
        (9000, {}, True),
        (60, {}, False),
        (30_000, {}, False),
        (9000, {"seed": 1}, False),
        (9000, {"source": AGENTS | {"seed": 1}}, False),
    ],
)
def test_a_larger_cache_takes_the_results_of_one_that_never_filled(
    tmp_path, low_blocks, high_keys, is_shared
):
    unfilled = UnfilledRuns()
    for blocks, keys in ((low_blocks, {}), (20_000, high_keys)):
        prepared = prepare(tmp_path, {"users": 4}, engine={"num_blocks": blocks}, **keys)
        evidence = SimulatedEvidence(
            prepared, toy_target(prepared.case.deployment, prepared.case.load), unfilled=unfilled
        )
        evidence.observe()
    record, alone = case_record(evidence), case_record(toy_load(prepared.case))
    assert any("was not run again" in note for note in record.deployment.notes) == is_shared
    assert (record.hits, record.load.runs) == (alone.hits, alone.load.runs)
