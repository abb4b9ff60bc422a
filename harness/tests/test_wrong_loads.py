"""Each check under load fails on a core that breaks its rule, and on no other."""

import inspect
from functools import partial
from types import SimpleNamespace

import pytest

from kvconform.cases.fault_injection import fault_injection_cases
from kvconform.cases.loading import load_cases
from kvconform.errors import BeyondLimit
from kvconform.measuring.invariants import INVARIANT_BY_LOAD_CHECK
from kvconform.measuring.load_shrinking import shrink_load
from kvconform.measuring.recording import case_record
from kvconform.measuring.shrinking import Deadline
from kvconform.records.record import Unmeasured
from kvconform.weightless.simulation.preemptions import watch_preemptions
from loads import LOAD_CHECKS, failures, inline, violated, write_load
from toy_core import toy_load

ENDS, HITS = "test_every_request_ends_under_load", "test_no_hit_exceeds_what_was_computed"
MINIMUM = "test_hit_rate_under_load_is_at_least_the_minimum"
LOWER_BOUND, WHOLE = "test_a_cache_with_room_hits_under_load", "test_prompts_arrive_whole_under_load"
USAGE = "test_usage_has_the_true_hits_under_load"
PREEMPTS = "test_a_preemption_frees_blocks"
FAULTS = [
    ("crashes", ENDS, "died"),
    ("stalls", ENDS, "computed nothing in 1,000 steps"),
    ("loses", ENDS, "computed nothing"),
    ("mute", ENDS, "computed nothing"),
    ("goes on", ENDS, "went on past its"),
    ("short outputs", ENDS, "ended with"),
    ("overreaches", HITS, "16 tokens whose KV no request had computed"),
    ("no hits", LOWER_BOUND, "were in the prefix cache"),
    ("dies after a hit", LOWER_BOUND, "were in the prefix cache"),
    ("recounts", "test_counters_add_up_under_load", "prefix_cache_queries_total grew by"),
    ("leaks", "test_an_idle_engine_holds_no_block", "20.00% of its blocks"),
    ("foreign kv", "test_kv_stays_true_under_load", "foreign KV"),
]
CONNECTOR_FAULTS = [
    ("keeps a lock", "test_an_idle_tier_holds_no_lock", "1 chunk stays locked"),
    ("subtracts", "test_no_counter_goes_down", "grew by -1"),
]
CAUGHT_UNDER_LOAD = {row[1] for row in FAULTS + CONNECTOR_FAULTS} | {MINIMUM, WHOLE, USAGE, PREEMPTS}


@pytest.mark.parametrize("replies", ["reused", "unused"])
@pytest.mark.parametrize("blocks", [70, 10_000])
def test_a_sound_core_passes_every_check(tmp_path, replies, blocks):
    case = write_load(
        tmp_path, {"users": 6, "replies": replies, "replicas": 2}, engine={"num_blocks": blocks}
    )
    assert failures(toy_load(case, repeats=3)) == {}


@pytest.mark.parametrize(("fault", "check", "cause"), FAULTS)
def test_a_fault_fails_its_own_check_alone_with_the_seed(tmp_path, fault, check, cause):
    found = failures(toy_load(write_load(tmp_path, {"users": 6}, seed=7), faults=(fault,)))
    assert list(found) == [check]
    assert cause in found[check]
    assert "busy, seed 7: " in found[check]


def test_an_engine_that_drops_half_of_every_prompt_fails(tmp_path):
    found = failures(toy_load(write_load(tmp_path, {"users": 6}), faults=("drops half",)))
    assert list(found) == [WHOLE, USAGE, "test_counters_add_up_under_load"]
    assert "reached the model" in found[WHOLE]


def test_a_usage_that_is_too_low_also_misses_the_lower_bound_and_the_counters(tmp_path):
    found = failures(toy_load(write_load(tmp_path, {"users": 6}), faults=("underreports",)))
    assert list(found) == [LOWER_BOUND, USAGE, "test_counters_add_up_under_load"]
    assert "but its usage reports cached_tokens=" in found[USAGE]


def test_a_counter_must_not_go_down_without_a_connector_either(tmp_path):
    found = failures(toy_load(write_load(tmp_path, {"users": 6}), faults=("subtracts",)))
    assert list(found) == ["test_no_counter_goes_down"]


def test_the_gate_applies_to_its_seeds_what_each_check_asserts(tmp_path):
    evidence, asserted = toy_load(write_load(tmp_path, {})), {}
    for name in LOAD_CHECKS.keys() - {MINIMUM}:
        fixtures = {"kv_load": evidence, "kv_violation": partial(asserted.__setitem__, name)}
        LOAD_CHECKS[name](*map(fixtures.get, inspect.signature(LOAD_CHECKS[name]).parameters))
    assert asserted == INVARIANT_BY_LOAD_CHECK


def test_a_cache_that_is_full_must_still_hit_what_a_running_request_holds(tmp_path):
    rows = [(0, 0, 400, 50, [1, 2, 3, 4]), *((at, at, 80, 1, [1, 2, 3, 4, at]) for at in (1, 2))]
    keys = {"source": inline(*rows), "engine": {"num_blocks": 30}}
    case = write_load(tmp_path, {"speed": {"step_ms": 100}}, **keys)
    broken = toy_load(case, faults=("dies after a hit",))
    assert broken.observations[0].engines[0].may_evict_from_s < broken.observations[0].requests[2].sent_s
    assert ("request 2 reused only 0" in failures(broken)[LOWER_BOUND], failures(toy_load(case))) == (
        True,
        {},
    )


@pytest.mark.parametrize(("connector", "fails"), [("offload", False), ("lmcache_in_process", True)])
def test_only_a_connector_that_is_known_to_may_count_the_last_token(tmp_path, connector, fails):
    source = inline((0, 0, 33, 1, [1, 2, 3]), (1, 9, 33, 1, [1, 2, 3]))
    evidence = toy_load(
        write_load(tmp_path, {}, source=source, **{connector: {"gib": 1}}), faults=("counts the last token",)
    )
    assert [(row.hit, row.reported_hit) for row in evidence.observations[0].requests] == [(0, 0), (32, 33)]
    assert ("test_usage_has_the_true_hits_under_load" in failures(evidence)) == fails


def with_fault_injection(tmp_path, **toy):
    path = write_load(tmp_path, {}, offload={"gib": 8})
    (case,) = fault_injection_cases(load_cases([path]))
    return toy_load(case, **toy)


def test_fault_injection_aborts_requests_and_repeats_exactly(tmp_path):
    first, again = with_fault_injection(tmp_path, repeats=2), with_fault_injection(tmp_path, repeats=2)
    aborted = [[row.index for row in run.requests if row.cut_short_by] for run in first.observations]
    assert (all(aborted), aborted[0] == aborted[1]) == (True, False)
    assert (failures(first), first.runs) == ({}, again.runs)


@pytest.mark.parametrize(("fault", "check", "cause"), CONNECTOR_FAULTS)
def test_a_connectors_fault_fails_its_own_check_under_fault_injection(tmp_path, fault, check, cause):
    found = failures(with_fault_injection(tmp_path, faults=(fault,)))
    assert (list(found), cause in found[check]) == ([check], True)


def test_a_crash_under_fault_injection_hides_no_other_fault(tmp_path):
    found = failures(with_fault_injection(tmp_path, faults=("crashes at an abort", "leaks")))
    assert set(found) == {ENDS, "test_an_idle_engine_holds_no_block"}
    assert "without aborts: " in found["test_an_idle_engine_holds_no_block"]


@pytest.mark.parametrize(("least", "failed"), [(0.5, []), (0.99, [MINIMUM])])
def test_the_minimum_hit_rate_holds_under_load(tmp_path, least, failed):
    case = write_load(tmp_path, {"users": 2}, expect={"min_hit_rate": least})
    assert list(failures(toy_load(case))) == failed


def test_a_step_that_cannot_be_timed_is_kvconforms_failure_and_not_a_free_step(tmp_path, monkeypatch):
    noted = []
    monkeypatch.setattr("kvconform.weightless.failures._write_note", lambda *note: noted.append(note))
    toy_load(write_load(tmp_path, {}), faults=("copies its steps",))
    assert [(is_kvconform_fault, "cannot time" in reason) for _, is_kvconform_fault, reason in noted] == [
        (True, True)
    ]


def test_two_requests_of_one_step_cannot_vouch_for_each_other(tmp_path):
    rows = [(0, 0, 40, 1, [1, 2]), (1, 9, 80, 1, [1, 2, 3, 4]), (2, 9, 80, 1, [1, 2, 3, 4])]
    evidence = toy_load(write_load(tmp_path, {}, source=inline(*rows)), faults=("overreaches",))
    assert [row.excess_hit_tokens for row in evidence.observations[0].requests] == [0, 16, 0]


def test_a_prefix_of_another_replica_is_no_excuse(tmp_path):
    rows = [(0, 0, 80, 1, [1, 2, 3]), (1, 1, 20, 1, [1]), (2, 2, 9, 1, []), (3, 3, 80, 1, [1, 2, 3])]
    case = write_load(tmp_path, {"replicas": 2}, source=inline(*rows))
    found = failures(toy_load(case, faults=("overreaches",)))
    assert "request 3 got a false cache hit: it reused 16 tokens" in found[HITS]


@pytest.mark.parametrize(("fault", "check", "requests"), [("crashes", ENDS, 3), ("overreaches", HITS, 2)])
def test_the_smallest_load_is_written_and_fails_alone(tmp_path, fault, check, requests):
    evidence, written = toy_load(write_load(tmp_path, {"users": 6}, seed=3), faults=(fault,)), []

    def smallest(run, rule):
        written.append(shrink_load(evidence, run, rule, Deadline.after(60), tmp_path))
        return ""

    failures(evidence, smallest)
    again = toy_load(written[0].path, faults=(fault,))
    assert (written[0].requests, again.prepared.case.seed) == (requests, 3)
    assert (list(failures(again)), failures(toy_load(written[0].path))) == ([check], {})


def test_the_record_of_a_crashed_load_has_the_crash_in_place_of_hits(tmp_path):
    record = case_record(toy_load(write_load(tmp_path, {"users": 6}), faults=("crashes",)))
    assert (record.hits, record.unmeasured) == (None, Unmeasured("release", "seed 0: vLLM died"))


def test_an_external_hit_above_the_whole_hit_is_a_violation_and_can_be_recorded(tmp_path):
    (observed,) = toy_load(write_load(tmp_path, {"users": 1}), has_tier=True).observations
    first = observed.requests[0]
    first.external_hit = first.reported_hit + 16
    assert (observed.local[0], "counters_add_up" in violated(observed)) == (0, True)


@pytest.mark.parametrize(("references", "freed", "is_futile"), [(1, 1, False), (1, 0, True), (2, 0, False)])
def test_a_preemption_is_futile_only_if_the_request_had_blocks_to_free(references, freed, is_futile):
    free, futile = [], []
    blocks = [[SimpleNamespace(ref_cnt=1, is_null=True), SimpleNamespace(ref_cnt=references, is_null=False)]]
    scheduler = SimpleNamespace(
        _preempt_request=lambda request: free.extend([request] * freed),
        kv_cache_manager=SimpleNamespace(
            get_blocks=lambda _: SimpleNamespace(blocks=blocks),
            block_pool=SimpleNamespace(get_num_free_blocks=lambda: len(free)),
        ),
    )
    assert watch_preemptions(scheduler, futile.append)
    scheduler._preempt_request(SimpleNamespace(request_id="7"))
    assert futile == (["7"] if is_futile else [])


def test_a_futile_preemption_fails_its_own_check(tmp_path):
    evidence = toy_load(write_load(tmp_path, {"users": 6}))
    evidence.observations[0].requests[4].futile_preemptions = 2
    found = failures(evidence)
    assert (list(found), "2 preemptions freed no block" in found[PREEMPTS]) == ([PREEMPTS], True)


def test_preemptions_that_cannot_be_watched_are_not_passed(tmp_path):
    evidence = toy_load(write_load(tmp_path, {"users": 6}))
    evidence.runs[0].result.requests[4].starts = 2
    with pytest.raises(BeyondLimit, match="cannot watch the preemptions"):
        list(INVARIANT_BY_LOAD_CHECK[PREEMPTS](evidence.observation_of(evidence.runs[0])))


@pytest.mark.parametrize(("fault", "failed"), [(None, []), ("tier misses long prompts", [LOWER_BOUND])])
def test_a_tier_must_supply_what_it_holds_under_load(tmp_path, fault, failed):
    case = write_load(tmp_path, {"users": 8, "think_s": 1}, engine={"num_blocks": 60}, offload={"gib": 8})
    found = failures(toy_load(case, has_tier=True, faults=(fault,)))
    assert list(found) == failed
    assert all("of its prompt were in the tier" in message for message in found.values())
