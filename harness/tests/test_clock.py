"""The virtual clock: when requests are sent, where they go, what they contain and how long steps take."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvconform.cases.loading import load_cases
from kvconform.deployments.step_times import default_step_times
from kvconform.estimates.ideal import shared_tokens
from kvconform.measuring.load_metrics import keeps_growing
from kvconform.measuring.recording import case_record
from kvconform.models.profiles import load_profile
from kvconform.models.shape import layers_by_window
from kvconform.traces.generators import agent, churn
from kvconform.traces.replies import with_token_paths
from kvconform.traces.trace import Request, build_trace
from kvconform.weightless.simulation.step_times import StepBatch, step_cost
from loads import AGENTS, inline, write_load
from toy_core import toy_load

SECOND_STEPS = {"step_ms": 1000, "decode_ms": 0, "prefill_ms": 0}
THREE_SESSIONS = inline((0, 0, 20, 2, [1]), (1, 1, 20, 3, [2]), (0, 10, 40, 1, [1]), (2, 20, 20, 1, [3]))


def rows_of(tmp_path, load, source=THREE_SESSIONS, **keys):
    evidence = toy_load(write_load(tmp_path, {"speed": SECOND_STEPS} | load, source=source, **keys))
    return sorted(evidence.observations[0].requests, key=lambda row: row.index)


@pytest.mark.parametrize(
    ("load", "sent"),
    [
        ({}, [0, 1, 10, 20]),
        ({"speedup": 20}, [0, 0.05, 0.5, 1]),
        ({"think_s": 3}, [0, 1, 5, 20]),
        ({"users": 1}, [0, 13, 12, 16]),
        ({"users": 1, "think_s": 0}, [0, 3, 2, 6]),
        ({"users": 2, "speedup": 2}, [0, 0, 7, 3]),
        ({"users": 99, "think_s": 1}, [0, 0, 3, 0]),
        ({"users": 1, "max_requests": 2}, [0, 12]),
        ({"speedup": 20, "replies": "reused"}, [0, 0.05, 2, 1]),
    ],
)
def test_when_requests_are_sent(tmp_path, load, sent):
    assert [row.sent_s for row in rows_of(tmp_path, load)] == pytest.approx(sent)


def test_a_traces_delay_is_the_default_pause(tmp_path):
    row = {"session_id": "a", "input_length": 9, "output_length": 2, "hash_ids": [1]}
    (trace := tmp_path / "t.jsonl").write_text(
        f"{json.dumps(row | {'timestamp': 0})}\n{json.dumps(row | {'delay': 2500})}"
    )
    assert [row.sent_s for row in rows_of(tmp_path, {"users": 1}, {"file": str(trace)})] == [0, 4.5]


def test_stated_step_times_are_all_that_counts(tmp_path):
    speed = {"step_ms": 10, "decode_ms": 2, "prefill_ms": 0.5}
    (row,) = rows_of(tmp_path, {"speed": speed}, inline((0, 0, 100, 4, [])))
    assert (row.first_token_s, row.end_s) == pytest.approx((0.06, 0.06 + 3 * 0.012))


@pytest.mark.parametrize(("replies", "hit"), [("reused", 64), ("unused", 32)])
def test_a_reply_goes_into_the_next_prompt_even_where_its_last_block_has_another_id(tmp_path, replies, hit):
    source = inline((0, 0, 40, 30, [1, 2, 3]), (0, 1, 100, 1, [1, 2, 4, 5, 6]))
    assert [row.hit for row in rows_of(tmp_path, {"users": 1, "replies": replies}, source)] == [0, hit]


def test_no_reply_goes_into_a_prompt_that_does_not_continue():
    requests = [Request(0, 40, 30, [1, 2, 3], 0), Request(1, 100, 1, [1, 9], 0), Request(2, 50, 1, [1, 9], 0)]
    assert with_token_paths(build_trace(requests, 16), True).tokens.replies.tolist() == [0, 0, 0]


@given(st.sampled_from([agent, churn]), st.integers(0, 30), st.booleans())
def test_token_paths_keep_the_sharing_between_prompts(generator, seed, reuses_replies):
    trace = generator(seed, 3 if generator is agent else 30)
    assert (shared_tokens(with_token_paths(trace, reuses_replies)) >= shared_tokens(trace)).all()
    assert (shared_tokens(with_token_paths(trace, False), True) == shared_tokens(trace)).all()


def test_a_chat_log_says_itself_that_its_replies_are_reused(tmp_path):
    source = {"generator": "tools", "sessions": 2, "turns": 3}
    evidence = toy_load(write_load(tmp_path, {"users": 1}, model="qwen3chat", source=source, api="chat"))
    record = case_record(evidence)
    assert sum(record.hits.observed) == record.ideal_hit_tokens
    assert record.ideal_hit_tokens > (shared_tokens(evidence.trace) // 16 * 16).sum()


def engines_chosen(tmp_path, routing, *rows, **keys):
    return [
        row.engine for row in rows_of(tmp_path, {"replicas": 2, "routing": routing}, inline(*rows), **keys)
    ]


def test_each_router(tmp_path):
    rows = [(0, 0, 64, 50, [1] * 4), (1, 1, 64, 1, [2] * 4), (1, 5, 64, 1, [1] * 4), (2, 9, 64, 1, [2] * 4)]
    assert engines_chosen(tmp_path, "round_robin", *rows) == [0, 1, 0, 1]
    assert engines_chosen(tmp_path, "least_loaded", *rows) == [0, 1, 1, 1]
    assert engines_chosen(tmp_path, "session", *rows) == [0, 1, 1, 0]
    assert engines_chosen(tmp_path, "prefix", *rows[:3], (2, 9, 64, 1, [1] * 4)) == [0, 1, 0, 0]


def test_a_router_does_not_see_an_end_before_its_time(tmp_path):
    rows = [(0, 0, 9, 9, []), (1, 0, 9, 1, []), (2, 0.5, 9, 9, [])]
    assert engines_chosen(tmp_path, "least_loaded", *rows) == [0, 1, 0]


def test_one_hot_prefix_does_not_all_go_to_one_replica(tmp_path):
    assert sum(engines_chosen(tmp_path, "prefix", *[(at, 0, 64, 9, [1] * 4) for at in range(40)])) >= 12


def test_ranks_follow_the_routing_of_the_case_or_of_a_load_with_one_replica(tmp_path):
    assert [row.engine for row in rows_of(tmp_path, {}, dp=2, routing="pinned")] == [0, 1, 0, 0]
    assert [row.engine for row in rows_of(tmp_path, {"routing": "round_robin"}, dp=2)] == [0, 1, 0, 1]


@pytest.mark.parametrize(("model", "first_s"), [("qwen30", 0.9), ("smollm2", 0.1)])
def test_only_ranks_that_share_experts_wait_for_each_other(tmp_path, model, first_s):
    source, speed = inline((0, 0, 90, 1, []), (1, 0, 890, 1, [])), {"step_ms": 10, "prefill_ms": 1}
    rows = rows_of(tmp_path, {"speed": speed}, source, dp=2, routing="pinned", model=model)
    assert rows[0].first_token_s == pytest.approx(first_s)


def test_one_seed_gives_one_result_and_each_repeat_has_the_next_seed(tmp_path):
    first = toy_load(write_load(tmp_path, {"users": 6}), repeats=3).runs
    again = toy_load(write_load(tmp_path, {"users": 6}, seed=2)).runs
    assert again[0].result.samples == first[2].result.samples != first[1].result.samples


@pytest.mark.parametrize(("speedup", "is_overloaded"), [(0.01, False), (1, True)])
def test_a_growing_queue_is_an_overload(tmp_path, speedup, is_overloaded):
    load = {"speedup": speedup, "speed": {"step_ms": 100}}
    record = case_record(toy_load(write_load(tmp_path, load, source=AGENTS | {"sessions": 20})))
    assert record.load.runs[0].is_overloaded == is_overloaded


@pytest.mark.parametrize(
    ("quarters", "grows"),
    [((1, 30, 60, 90), True), ((1, 1, 1, 50), True), ((1, 50, 90, 2), False), ((0.1, 0.2, 0.3, 0.4), False)],
)
def test_a_peak_that_drains_is_no_overload(quarters, grows):
    assert keeps_growing(np.arange(400.0), np.repeat(quarters, 100)) == grows


def test_only_attention_layers_look_back():
    assert layers_by_window(load_profile("gptoss").config) == {128: 12, None: 12}
    assert layers_by_window(load_profile("qwen3next").config) == {None: 12}


@pytest.mark.parametrize(
    "engine", [{"hardware": "b200"}, {"args": "-tp 2"}, {"args": "--kv-cache-dtype fp8"}, {"args": "-q fp8"}]
)
def test_what_makes_a_real_step_faster_makes_a_modelled_one_faster(tmp_path, engine):
    def seconds(engine):
        speed = toy_load(write_load(tmp_path, {"max_requests": 1}, engine=engine)).runs[0].request.pool.speed
        return step_cost(speed, [StepBatch([8000] * 64)], 1)[0]

    assert seconds(engine) < 0.9 * seconds({})


def test_a_lone_request_reads_only_its_own_experts(tmp_path):
    (case,) = load_cases([write_load(tmp_path, {})])
    speed = default_step_times(case.deployment)
    # 3.3 billion weights of 2 bytes take 2 ms at an H100's 3.35 TB/s, and all 30 billion would take 18.
    assert 0.002 < step_cost(speed, [StepBatch([100])], 1)[0] < 0.006
