"""The rules of the routers, and the index that they build from KV events."""

import pytest

from kvconform.cases.downloads import TraceAccess
from kvconform.cases.loading import load_cases
from kvconform.cases.workload import load_workload
from kvconform.weightless.sequences import Sequence, _accept
from kvconform.weightless.simulation.kv_events import EventIndex
from kvconform.weightless.simulation.plan import block_keys
from kvconform.weightless.simulation.step_times import Pipeline
from loads import inline, write_load
from routed_traffic import BLOCK, AllBlocksCleared, BlockRemoved, BlockStored, plan_of, router_for
from toy_core import toy_load

WEIGHTS = {"GPU": 1, "CPU": 0.8}
PROMPT = block_keys([7, 7, 8])


@pytest.fixture
def plan(tmp_path):
    def build(*prompts):
        """Each prompt is a list of the ids of its blocks of 64 tokens."""
        rows = ((at, at, 64 * len(ids), 1, ids) for at, ids in enumerate(prompts))
        (case,) = load_cases([write_load(tmp_path, {}, source=inline(*rows, block_size=64))])
        return plan_of(load_workload(case, TraceAccess((), False)).trace, tmp_path)

    return build


def stored(hashes, parent, last_tokens, **fields):
    return BlockStored(hashes, parent, [token for token in last_tokens for _ in range(BLOCK)], **fields)


@pytest.mark.parametrize(
    ("events", "blocks"),
    [
        ([], 3),
        ([BlockRemoved([2])], 1),
        ([AllBlocksCleared()], 0),
        ([stored([2], 1, [7]), BlockRemoved([2])], 3),
        ([stored([2], 1, [7]), BlockRemoved([2, 2])], 1),
        ([BlockRemoved([2], group_idx=1), BlockRemoved([2], medium="CPU")], 3),
        ([BlockStored([2, 3], None, [], 0, "CPU"), BlockRemoved([3, 2])], 1 + 2 * 0.8),
        ([BlockRemoved([3]), stored([3], 99, [8])], 2),
        ([BlockRemoved([3]), stored([3], 2, [9])], 2),
        ([BlockRemoved([3]), stored([3], 2, [8], block_size=32)], 2),
    ],
)
def test_the_index_holds_what_the_events_say_once_they_are_published(events, blocks):
    index = EventIndex(BLOCK, 0)
    index.receive([stored([1, 2], None, [7, 7]), stored([3], 2, [8])], 1)
    index.receive(events, 2)
    assert [index.matched_blocks(PROMPT, WEIGHTS, now) for now in (0.9, 1.9, 2)] == [0, 3, blocks]


def choices(router, count):
    return [router.route(index, index) for index in range(count)]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, [0, 0, 1]), ({"cache_threshold": 0.2}, [0, 0, 0]), ({"balance_abs_threshold": 0}, [0, 1, 2])],
)
def test_cache_aware_follows_a_long_match_while_the_load_is_balanced(plan, settings, expected):
    router, _ = router_for("cache_aware", plan([1, 2, 3, 4], [1, 2, 5, 6], [1, 7, 8, 9]), **settings)
    assert choices(router, 3) == expected


def test_prefixaware_sends_everything_with_a_common_start_to_one_replica(plan):
    router, _ = router_for("prefixaware", plan(*([1, *[2 + at] * 9] for at in range(20))))
    assert len(set(choices(router, 20))) == 1


def test_a_random_choice_spreads_equal_prompts(plan):
    router, _ = router_for("random", plan(*[[1]] * 40))
    in_order = choices(router, 40)
    assert set(in_order) == {0, 1, 2, 3}
    # Otherwise a release that answers a little sooner would get other routes, and make a gate noisy.
    assert [router.route(index, 0) for index in reversed(range(40))] == in_order[::-1]


@pytest.mark.parametrize(
    ("waiting", "usage", "settings", "stays"),
    [(0, 0.7, {}, True), (0, 0.8, {}, False), (1, 0, {}, False), (1, 0, {"queue_weight": 1}, True)],
)
def test_llm_d_weighs_half_a_prompt_against_the_queue_and_the_cache(plan, waiting, usage, settings, stays):
    router, targets = router_for("llm_d", plan([1, 2], [1, 3]), **settings)
    first = router.route(0, 0)
    targets[first].waiting_requests, targets[first].cache_usage = waiting, usage
    assert (router.route(1, 1) == first) == stays


def test_llm_d_acts_on_metrics_that_are_up_to_50_ms_old(plan):
    router, targets = router_for("llm_d", plan([1, 2], [1, 3], [1, 4]))
    first = router.route(0, 0)
    targets[first].waiting_requests = 9
    assert [router.route(index, now) == first for index, now in ((1, 0.04), (2, 0.06))] == [True, False]


@pytest.mark.parametrize(("entries", "stays"), [(4, True), (2, False)])
def test_llm_ds_approximate_index_forgets_what_it_sent_longest_ago(plan, entries, stays):
    router, targets = router_for("llm_d", plan([1, 2], [3, 4], [1, 2]), count=2, cache_blocks=entries)
    targets[1].cache_usage = 0.5
    assert choices(router, 2) == [0, 0]
    targets[0].cache_usage = 0.6
    assert (router.route(2, 2) == 0) == stays


@pytest.mark.parametrize("name", ["llm_d_precise", "dynamo"])
def test_a_router_that_follows_events_goes_where_they_say(plan, name):
    traffic = plan([1, 2])
    for holder in range(4):
        router, targets = router_for(name, traffic)
        targets[holder].index.receive([BlockStored([*range(8)], None, traffic.prompt(0))], 0)
        assert router.route(0, 1) == holder


def test_a_prefix_that_another_replica_is_still_computing_is_not_lost_to_routing(tmp_path):
    source = inline(*((at, time, 65, 1, [1, 2 + at]) for at, time in enumerate((0, 0, 9))), block_size=64)
    requests = toy_load(write_load(tmp_path, {"replicas": 3}, source=source)).observations[0].requests
    assert [request.computed_anywhere for request in requests] == [0, 0, 64]


def test_a_pipeline_overlaps_its_steps_but_makes_none_faster():
    pipeline = Pipeline(2)
    assert [pipeline.end_s(0, 4) for _ in range(4)] == [4, 6, 8, 10]
    assert pipeline.end_s(20, 4) == 24


@pytest.mark.parametrize(
    ("drafts", "rate", "total"), [(1, None, 0), (3, None, 100), (1, 0.75, 75), (3, 0.5, 150), (2, 1, 200)]
)
def test_drafts_are_accepted_at_the_cases_rate(drafts, rate, total):
    sequence = Sequence("0", [], 1, [], 0, 0)
    accepted = [_accept(sequence, drafts, rate) for _ in range(100)]
    assert (sum(accepted), max(accepted) <= drafts) == (total, True)
