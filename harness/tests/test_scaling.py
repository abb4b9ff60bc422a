"""`load.scale`: more users with their own conversations, and the same system prompts."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvconform import estimate, load_trace
from kvconform.cases.downloads import TraceAccess
from kvconform.cases.loading import load_cases
from kvconform.cases.workload import load_workload
from kvconform.errors import InputError
from kvconform.estimates.ideal import shared_tokens
from kvconform.load import Load
from kvconform.measuring.load_shrinking import shrink_load
from kvconform.measuring.recording import case_record
from kvconform.measuring.shrinking import Deadline
from kvconform.records.storage import record_text
from kvconform.support.seeded import RandomStream
from kvconform.traces.generators import agent
from kvconform.traces.paths import TokenTree
from kvconform.traces.scaling import scale_users
from kvconform.traces.trace import Request, RequestTokens, build_token_trace, build_trace
from loads import AGENTS, failures, write_load
from records import record_of
from samples import write_rows
from strategies import workloads
from toy_core import toy_load


def prefixes(trace, index):
    """Return an id for each prefix of a request's prompt."""
    return trace.prefix_ids(index, np.arange(trace.input_lengths[index]))


def common_length(trace, first, second):
    one, other = prefixes(trace, first), prefixes(trace, second)
    length = min(len(one), len(other))
    return int((one[:length] == other[:length]).sum())


def token_trace(prompts, sessions):
    tree = TokenTree()
    tokenized = [
        RequestTokens(tree.add(np.array([*prompt, 7, 7])), 2, at) for at, prompt in enumerate(prompts)
    ]
    requests = [Request(at, len(prompt), 2, (), sessions[at]) for at, prompt in enumerate(prompts)]
    return build_token_trace(requests, tokenized, tree, 4)


@st.composite
def traces(draw):
    """Draw a small trace of blocks or of tokens."""
    if draw(st.booleans()):
        size, requests = draw(workloads(most=8))
        return build_trace([replace(one, session=draw(st.integers(0, 5))) for one in requests], size)
    prompts = draw(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=10), min_size=1, max_size=8))
    return token_trace(prompts, [draw(st.integers(0, 5)) for _ in prompts])


@given(traces(), st.integers(2, 3))
def test_a_copy_shares_within_itself_as_the_source_and_with_others_only_what_many_sessions_use(source, scale):
    scaled = scale_users(source, scale)
    trace, originals, copies = scaled.trace, scaled.originals.tolist(), scaled.copies.tolist()
    assert sorted(zip(copies, originals, strict=True)) == [
        (copy, index) for copy in range(scale) for index in range(len(source))
    ]
    # Blocks are shared whole, so there a session uses a prefix if it has any part of its last block.
    ids = [
        prefixes(source, index) // (1 if source.tokens else source.block_size) for index in range(len(source))
    ]
    needed = 2 if source.sessions.max() < 2 else 3

    def is_common(prefix):
        return len({source.sessions[at] for at, own in enumerate(ids) if prefix in own}) >= needed

    for first in range(len(trace)):
        system_prompt = sum(map(is_common, ids[originals[first]]))
        for second in range(first):
            expected = common_length(source, originals[first], originals[second])
            is_one_copy = copies[first] == copies[second]
            assert common_length(trace, first, second) == (
                expected if is_one_copy else min(expected, system_prompt)
            )
            is_one_session = (
                is_one_copy and source.sessions[originals[first]] == source.sessions[originals[second]]
            )
            assert (trace.sessions[first] == trace.sessions[second]) == is_one_session
            if is_one_session:
                assert originals[second] < originals[first]
                assert trace.arrivals[first] - trace.arrivals[second] == pytest.approx(
                    source.arrivals[originals[first]] - source.arrivals[originals[second]]
                )
            if source.tokens:  # The blocks must state the same sharing, for a case that is shrunk.
                whole = common_length(trace, first, second) // 4 * 4
                assert common_length(trace.without_token_paths(), first, second) // 4 * 4 == whole
    assert (np.diff(trace.arrivals) >= 0).all()
    assert shared_tokens(trace).tolist() == [
        max((common_length(trace, index, earlier) for earlier in range(index)), default=0)
        for index in range(len(trace))
    ]


def one_turn_each(arrivals, ids=lambda index: ()):
    return build_trace([Request(at, 64, 1, ids(index), index) for index, at in enumerate(arrivals)], 16)


def test_each_tenants_system_prompt_is_shared_and_a_retried_conversation_is_not():
    def ids(index):
        return [f"tenant {index % 50}", "retried" if index in range(0, 500, 50) else index]

    scaled = scale_users(one_turn_each(range(1000), ids), 2)
    assert scaled.shared_share == 0.25
    assert shared_tokens(scaled.trace).sum() == 16 * (2000 - 50) + 2 * 16 * 9


def test_copies_do_not_come_in_lockstep_and_a_peak_stays_a_peak():
    quiet = np.sort(RandomStream("test", 0).below(3_600_000, 2000)) / 1000
    source = one_turn_each(np.sort([*quiet, *np.linspace(1800, 1801, 500)]))
    arrivals = scale_users(source, 8).trace.arrivals
    per_second = np.bincount(arrivals.astype(int))
    assert per_second[1800:1802].sum() == pytest.approx(8 * 500, rel=0.05)
    # Independent arrivals have a variance equal to their mean. In lockstep it would be 8 times the mean.
    assert per_second[:1700].var() < 1.5 * per_second[:1700].mean()
    assert 0 <= arrivals[0] <= arrivals[-1] <= 1.01 * 3600


def test_sessions_that_all_start_at_once_do_not_stay_in_lockstep_with_their_copies():
    requests = [Request(turn * (5 + user / 7), 64, 1, (), user) for user in range(200) for turn in range(3)]
    scaled = scale_users(build_trace(sorted(requests, key=lambda one: one.arrival), 16), 2)
    times = np.zeros((2, 600))
    times[scaled.copies, scaled.originals] = scaled.trace.arrivals
    assert (times[0, 200:] == times[1, 200:]).mean() < 0.02


@pytest.mark.parametrize(("scale", "sessions"), [(0.25, 10), (0.5, 20), (1.5, 60), (2.75, 110)])
def test_a_fraction_takes_whole_conversations(scale, sessions):
    trace = scale_users(agent(sessions=40, turns=4, prefix_tokens=64), scale).trace
    assert np.bincount(trace.sessions).tolist() == [4] * sessions


@pytest.mark.parametrize(
    ("sessions", "scale", "cause"),
    [
        (1, 1.5, "only 1 separate conversation"),
        (4, 0.01, "whole conversations give 0"),
        (4, 1e6, "over the limit"),
    ],
)
def test_a_scale_that_cannot_be_met_is_refused(sessions, scale, cause):
    with pytest.raises(InputError, match=cause):
        scale_users(agent(sessions=sessions, turns=4, prefix_tokens=64), scale)


def test_the_same_scale_always_gives_the_same_requests(tmp_path):
    digests = [
        case_record(toy_load(write_load(tmp_path, load))).dataset.sha256[:16]
        for load in ({}, {"scale": 1}, {"scale": 1.5})
    ]
    assert digests == ["d7059f08442ccfd1", "d7059f08442ccfd1", "de87bda3247db1ec"]
    assert Load(users=2).as_document() == Load(users=2, scale=1.0).as_document()
    assert ("scale" in Load().as_document(), Load(scale=2).as_document()["scale"]) == (False, 2)


def test_users_warmup_and_max_requests_are_scaled_and_the_window_is_taken_first(tmp_path):
    load = {"users": 3, "warmup": 4, "max_requests": 12, "replies": "reused", "scale": 2}
    evidence = toy_load(write_load(tmp_path, load, window={"sessions": 6}))
    record = case_record(evidence)
    (run,) = record.load.runs
    assert (record.dataset.requests, run.users, run.requests) == (2 * 6 * 4, 6, 2 * (12 - 4))
    assert len(set(record.load.sent.origins)) == run.requests
    assert evidence.trace.tokens.replies.astype(bool).sum() == 2 * 6 * 3
    assert not failures(evidence)
    assert "share system prompts, which are" in " ".join(record.deployment.notes)


def test_twice_the_users_lose_hits_that_twice_the_speed_keeps(simulate, tmp_path):
    rows = [
        {"timestamp": 1000 * (user + 8 * turn), "input_length": 160, "output_length": 1}
        | {"hash_ids": [0, *[user + 1] * 9], "session_id": user}
        for user in range(100)
        for turn in range(2)
    ]
    write_load(tmp_path, {}, source={"block_size": 16, "requests": rows}, engine={"num_blocks": 190})
    plain, faster, more, _ = json.loads(simulate("--json", "--vary=scale=1,2", "--vary=speedup=1,2").out)
    assert plain["hit_tokens"] == faster["hit_tokens"] > 0.45 * plain["prompt_tokens"]
    assert 0.09 < more["hit_tokens"] / more["prompt_tokens"] < 0.2
    assert more["offered_requests_per_s"] == pytest.approx(faster["offered_requests_per_s"], rel=0.02)


def test_a_scaled_load_is_compared_with_the_logs_prompts_and_not_with_its_hits():
    source = build_trace([Request(at, 64, 1, (), at, 64, 16) for at in range(4)], 16)
    logged = scale_users(source, 2).trace.logged
    assert (sorted(logged.lengths), set(logged.hits)) == ([-1] * 4 + [64] * 4, {-1})


def test_a_chat_source_is_scaled_with_its_replies(tmp_path):
    keys = {"model": "qwen3chat", "source": {"generator": "tools", "sessions": 4, "turns": 3}}
    once, twice = (
        load_workload(*load_cases([write_load(tmp_path, {"scale": scale}, **keys)]), TraceAccess())
        for scale in (1, 2)
    )
    reused = shared_tokens(twice.trace, with_replies=True)
    _, first_turns = np.unique(twice.trace.sessions, return_index=True)
    later = np.delete(np.arange(len(reused)), first_turns)
    expected = shared_tokens(once.trace, with_replies=True)[np.array(twice.source_indices)]
    assert (len(later), reused[later].tolist()) == (40, expected[later].tolist())
    assert 0 < np.sort(reused[first_turns])[1] <= reused[first_turns].max() < reused[later].min()


def test_expect_describes_the_source_at_any_scale(run_suite, tmp_path):
    write_load(tmp_path, {"scale": 2}, expect={"requests": 4 * AGENTS["sessions"]})
    assert "1 passed" in run_suite("-k", "test_expected_figures").output


def test_half_of_mooncake_scaled_by_two_hits_as_the_whole_does(public_file):
    whole = load_trace([public_file("conversation_trace.jsonl", "Mooncake's")])

    def rates(trace):
        found = (estimate(trace, vllm="0.36.0", block_size=512, num_blocks=n) for n in (5000, 10_000, 40_000))
        return [round(100 * one.hit_tokens / one.prompt_tokens, 1) for one in found]

    restored = scale_users(scale_users(whole, 0.5).trace, 2).trace
    print(rates(whole), rates(restored), rates(scale_users(whole, 2).trace))
    assert rates(restored) == pytest.approx(rates(whole), abs=2)
    assert (round(rates(whole)[1]), round(rates(scale_users(whole, 2).trace)[1])) == (22, 12)


def test_a_shrunk_case_has_the_scaled_requests_and_is_not_scaled_again(tmp_path):
    evidence, written = toy_load(write_load(tmp_path, {"users": 3, "scale": 2}), faults=("crashes",)), []

    def smallest(run, rule):
        written.append(shrink_load(evidence, run, rule, Deadline.after(60), tmp_path))
        return ""

    failed = failures(evidence, smallest)
    again = toy_load(written[0].path, faults=("crashes",))
    assert (again.prepared.case.load.scale, again.load.users, len(again.trace)) == (1, 6, written[0].requests)
    assert list(failures(again)) == list(failed)


def test_a_verdict_names_the_scale_and_the_copy_that_lost_hits(cli, tmp_path):
    rows = [
        {"timestamp": 1000 * at, "input_length": 1100, "output_length": 2, "hash_ids": [at % 3, 9, 9]}
        for at in range(30)
    ]
    source = {"file": str(write_rows(tmp_path / "log.jsonl", rows))}
    for side, blocks in (("old", 9000), ("new", 80)):
        path = write_load(tmp_path, {"scale": 2, "warmup": 2}, source=source, engine={"num_blocks": blocks})
        record = record_of({"qwen30-trace-busy": case_record(toy_load(path, repeats=4))})
        (tmp_path / side).write_text(record_text(record))
    result = cli("compare", tmp_path / "old", tmp_path / "new", "--html", tmp_path / "page.html")
    assert result.status == 1, result.out
    assert "Traffic: your whole log, scaled to 2 times the users, at their original" in result.out
    assert "The first 4 are a warm-up" in result.out
    assert " (copy 1)</td>" in (tmp_path / "page.html").read_text()
