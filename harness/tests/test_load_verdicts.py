"""The verdict on two records of a case under load: what decides it, and how it treats noise."""

import json
from statistics import fmean

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace as changed
from scipy import stats

from kvconform.measuring.recording import case_record
from kvconform.records.compare import compare
from kvconform.records.metric_changes import metric_change_between
from kvconform.records.policy import Policy
from kvconform.records.storage import record_text
from loads import write_load
from records import record_of
from toy_core import toy_load

CASE = "qwen30-trace-busy"
STEADY = [100] * 4
OK, BLOCKED, INCONCLUSIVE = 0, 1, 2


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    return case_record(toy_load(write_load(tmp_path_factory.mktemp("load"), {"users": 4})))


def side(measured, prefill, ttft=None, overloaded=None, **by_seed):
    """A record with a run for each value of `prefill`, which is in thousands of tokens."""
    by_seed |= {"prefill_tokens": [round(1000 * one) for one in prefill]}
    by_seed |= {
        "first_token_p90_s": ttft or [1] * len(prefill),
        "is_overloaded": overloaded or [False] * len(prefill),
    }
    runs = [
        changed(measured.load.runs[0], seed=seed, **{key: values[seed] for key, values in by_seed.items()})
        for seed in range(len(prefill))
    ]
    return record_of({CASE: changed(measured, load=changed(measured.load, runs=runs))})


@pytest.fixture
def verdict(cli, tmp_path, measured):
    def run(old, new, *arguments, **policy):
        (tmp_path / "policy.yaml").write_text(json.dumps({"version": 1} | policy))
        for name, keys in (("old", old), ("new", new)):
            record = side(measured, **keys) if isinstance(keys, dict) else side(measured, keys)
            (tmp_path / name).write_text(record_text(record))
        result = cli(
            "compare", tmp_path / "old", tmp_path / "new", "--policy", tmp_path / "policy.yaml", *arguments
        )
        return result.status, result.out + result.err

    return run


def steady(**keys):
    return {"prefill": STEADY} | keys


ALWAYS, ONCE = [True] * 4, [True, False, False, False]


@pytest.mark.parametrize(
    ("old", "new", "status", "told"),
    [
        ([100], [100], OK, "exactly as many tokens"),
        (STEADY, [101] * 4, OK, "at most 1.0% more tokens"),
        (STEADY, [102] * 4, BLOCKED, f"prefills 2.0% more tokens than the old one on {CASE}.\n"),
        (STEADY, [90] * 4, OK, "prefills 10% fewer tokens"),
        ([80, 120, 90, 110], [82, 122, 92, 112], BLOCKED, "+2.0% (4 seeds)"),
        (STEADY, [110, 134, 115, 129], BLOCKED, "22% more"),
        (STEADY, [92, 152, 97, 147], INCONCLUSIVE, "too noisy to compare with the limit of 1%"),
        (STEADY, [97, 103, 99, 101], OK, "it is at most 3.0%"),
        (STEADY, [90, 110, 95, 105], INCONCLUSIVE, "--seed-budget"),
        (STEADY, [100, 104, 101, 103], INCONCLUSIVE, "+2.0% ("),
        (STEADY[:3], [97, 103, 99], INCONCLUSIVE, "3 seeds"),
        ([100], [110], INCONCLUSIVE, "+10% (1 seed)"),
        ([100], [99], INCONCLUSIVE, "1 seed"),
        ([100], [150, 151, 149, 150], BLOCKED, "50% more"),
        (STEADY, steady(ttft=[1.09] * 4), OK, "+9.0%"),
        (STEADY, steady(ttft=[1.2] * 4), BLOCKED, "20% higher modelled TTFT p90"),
        (STEADY, steady(ttft=[1.05] * 4, overloaded=ALWAYS), BLOCKED, "unlike the old one, is overloaded"),
        (steady(overloaded=ONCE), steady(ttft=[9] * 4, overloaded=ONCE), BLOCKED, "higher modelled TTFT"),
        (steady(overloaded=ALWAYS), steady(ttft=[9] * 4, overloaded=ALWAYS), OK, "overloaded on both sides"),
        (
            steady(overloaded=ALWAYS, seconds=[10] * 4),
            steady(overloaded=ALWAYS, seconds=[20] * 4),
            BLOCKED,
            "takes 100% longer",
        ),
        (steady(gpu_seconds=[1] * 4), steady(gpu_seconds=[2] * 4), OK, "Preemptions"),
    ],
)
def test_prefill_and_ttft_decide_by_their_confidence_intervals(verdict, old, new, status, told):
    found, text = verdict(old, new)
    assert (found, told in text) == (status, True), text


def test_the_policy_sets_each_limit_and_gpu_time_has_none_without_it(verdict):
    costlier = steady(gpu_work_seconds=[1] * 4), steady(gpu_work_seconds=[1.04] * 4)
    assert [verdict(*costlier, **policy)[0] for policy in ({}, {"max_gpu_time_percent": 3})] == [OK, BLOCKED]
    assert (
        verdict(*costlier, tolerances=[{"case": "*busy", "max_gpu_time_percent": 5}], max_gpu_time_percent=1)[
            0
        ]
        == OK
    )
    sides = STEADY, {"prefill": [104] * 4, "ttft": [1.3] * 4}
    assert verdict(*sides, max_prefill_percent=5)[0] == BLOCKED
    assert verdict(*sides, max_first_token_percent=50)[0] == BLOCKED
    assert verdict(*sides, max_prefill_percent=5, max_first_token_percent=50)[0] == OK


def test_an_acceptance_needs_a_limit_and_noise_does_not_widen_it(verdict):
    entry = {"change": "hits:*", "reason": "known", "vllm": ">=0.1"}
    assert "max_prefill_percent" in verdict(STEADY, [104] * 4, accepted=[entry])[1]
    statuses = [
        verdict(STEADY, new, accepted=[entry | {"max_prefill_percent": most}])[0]
        for new, most in (([104] * 4, 3), ([104] * 4, 5), ([102, 110, 104, 108], 5))
    ]
    assert statuses == [BLOCKED, OK, INCONCLUSIVE]
    assert verdict(STEADY, [90, 150, 90, 150], "--accept", f"hits:{CASE}")[0] == OK


def test_a_load_is_never_compared_with_a_sequential_run(cli, tmp_path, measured):
    for name, case in (("loaded", measured), ("served", changed(measured, load=None))):
        (tmp_path / name).write_text(record_text(record_of({CASE: case})))
    assert cli("compare", tmp_path / "served", tmp_path / "loaded").status == INCONCLUSIVE
    assert cli("compare", tmp_path / "loaded", tmp_path / "served").status == BLOCKED


def test_with_many_seeds_the_interval_is_students():
    new = [100 + (seed * 7) % 11 for seed in range(30)]
    expected = stats.ttest_rel(new, [100] * 30).confidence_interval(0.95)
    assert metric_change_between([100] * 30, new).interval() == pytest.approx(tuple(expected), abs=1e-3)


@st.composite
def pairs_of_sides(draw):
    """Draw each metric's values for an old side, a new side, and a side that is worse or noisier."""
    seeds = draw(st.integers(2, 9))

    def values(low, high):
        return draw(st.lists(st.integers(low, high), min_size=seeds, max_size=seeds))

    def metric(scale):
        old = [100 + one / 10 for one in values(-200, 200)]
        spread, bias = draw(st.sampled_from([5, 30, 100])), draw(st.integers(-30, 30))
        differences = [scale * (bias + one) / 10 for one in values(-spread, spread)]
        mean, wider = fmean(differences), draw(st.sampled_from([1, 1, 1.5, 3]))
        losses = values(0, draw(st.sampled_from([0, 10, 100])))
        worse = [
            mean + wider * (one - mean) + scale * loss / 10
            for one, loss in zip(differences, losses, strict=True)
        ]
        # A seed in which the new side did very well widens an interval as much as a bad one.
        differences[0] -= draw(st.sampled_from([0, 0, 10, 40]))
        return old, *(
            [was + one for was, one in zip(old, part, strict=True)] for part in (differences, worse)
        )

    was_overloaded, is_overloaded, more = ([one == -20 for one in values(-20, 0)] for _ in range(3))
    overloads = was_overloaded, is_overloaded, [a or b for a, b in zip(is_overloaded, more, strict=True)]
    return list(zip(metric(1), metric(2), overloads, strict=True))


@settings(max_examples=400)
@given(sides=pairs_of_sides())
def test_a_worse_or_noisier_new_side_never_turns_a_verdict_into_ok(measured, sides):
    old, new, worse = (side(measured, *one) for one in sides)
    assume(min(min(one) for side in sides for one in side[:2]) > 0)
    before, after = (compare(old, one, [], Policy()).verdict for one in (new, worse))
    assert after != "OK" or before == "OK"
