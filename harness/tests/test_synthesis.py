import json
from collections import OrderedDict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ks_2samp

from kvconform import InputError, estimate, load_trace, synthesize
from kvconform.traces.analysis import hit_rate, ks_distance, measure_reuse
from kvconform.traces.generators import chat
from kvconform.traces.trace import Request, build_trace
from kvconform.traces.writer import write_mooncake
from samples import CHURN, contents, trace_of
from strategies import workloads

SOURCE = chat(sessions=60)
COUNT = 2 * len(SOURCE)
PAIR = trace_of(16, (64 + 40, "aaaa"), (64 + 20, "aaaa"))  # 64 tokens shared, then 40 and 20 unique tokens


def test_seeds_differ_and_repeat():
    first, again, other = (contents(synthesize(SOURCE, 100, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other


def test_a_whole_round_has_the_sources_requests_and_hits():
    made = synthesize(SOURCE, len(SOURCE), seed=3)
    assert sorted(made.input_lengths) == sorted(SOURCE.input_lengths)
    assert estimate(made).hit_tokens == estimate(SOURCE).hit_tokens


def test_only_the_core_is_shared_between_rounds():
    assert estimate(synthesize(SOURCE, COUNT)).hit_tokens == 2 * estimate(SOURCE).hit_tokens + 96


def test_speedup_divides_the_gaps():
    assert synthesize(SOURCE, COUNT, speedup_ratio=2.5).arrivals == pytest.approx(
        synthesize(SOURCE, COUNT).arrivals / 2.5, abs=1e-6
    )


def test_roots_split_the_tree_and_keep_sessions_whole():
    made = synthesize(SOURCE, COUNT, prefix_root_multiplier=4)
    roots = made.nodes[made.offsets[:-1]]
    assert len(set(roots)) == 4
    assert len(set(zip(made.sessions, roots, strict=True))) == len(set(made.sessions))


@pytest.mark.parametrize(("multiplier", "shared"), [(4, 256), (1.5, 96), (0.5, 32)])
def test_the_prefix_multiplier_scales_the_shared_part_and_it_stays_shared(multiplier, shared):
    made = synthesize(PAIR, 2, prefix_len_multiplier=multiplier)
    assert (made.input_lengths.tolist(), estimate(made).per_request) == (
        [shared + 40, shared + 20],
        [0, shared],
    )


@pytest.mark.parametrize(("multiplier", "lengths"), [(3, [184, 124]), (0.5, [84, 74]), (0.001, [65, 65])])
def test_the_prompt_multiplier_scales_only_the_unshared_part(multiplier, lengths):
    made = synthesize(PAIR, 2, prompt_len_multiplier=multiplier)
    assert (made.input_lengths.tolist(), estimate(made, block_size=1).per_request) == (lengths, [0, 64])


def test_the_output_multiplier_scales_outputs_down_to_one_token():
    source = build_trace([Request(0, 9, 10), Request(0, 9, 1)], 16)
    assert [sorted(synthesize(source, 2, output_len_multiplier=x).output_lengths) for x in (0.3, 2)] == [
        [1, 3],
        [2, 20],
    ]


def test_the_filter_applies_to_scaled_lengths_and_the_count_is_still_delivered():
    made = synthesize(PAIR, 1000, prefix_len_multiplier=2, input_len_filter=148)
    assert made.input_lengths.tolist() == [148] * 1000
    with pytest.raises(InputError, match="no prompt is within 147 tokens: the shortest has 148"):
        synthesize(PAIR, 1, prefix_len_multiplier=2, input_len_filter=147)


@pytest.mark.parametrize(
    "knob",
    [{"speedup_ratio": 0}, {"prompt_len_multiplier": float("nan")}, {"prefix_len_multiplier": 1e6}],
    ids=str,
)
def test_impossible_knobs_are_refused(knob):
    with pytest.raises(InputError, match="limit"):
        synthesize(PAIR, 2, **knob)


@given(
    workloads(),
    st.integers(1, 60),
    st.sampled_from([0.3, 1, 1.5, 4]),
    st.sampled_from([0.5, 1, 2]),
    st.integers(1, 3),
)
def test_any_synthesis_is_a_valid_mooncake_trace(tmp_path_factory, workload, count, prefix, prompt, roots):
    knobs = {
        "prefix_len_multiplier": prefix,
        "prompt_len_multiplier": prompt,
        "prefix_root_multiplier": roots,
    }
    made, path = (
        synthesize(build_trace(workload[1], workload[0]), count, **knobs),
        tmp_path_factory.getbasetemp() / "made.jsonl",
    )
    write_mooncake(path, made)
    again = load_trace(path)
    assert (len(again), again.nodes.tolist()) == (count, made.nodes.tolist())
    assert again.arrivals == pytest.approx(made.arrivals)


@pytest.mark.parametrize(("count", "seed"), [(12_031, 1), (12_031, 2), (12_031, 3), (120_000, 4)])
def test_mooncake_keeps_its_shape_and_the_timing_of_its_reuse(mooncake, count, seed):
    source = load_trace(mooncake)
    made = synthesize(source, count, seed=seed)
    before, after = measure_reuse(source), measure_reuse(made)
    for blocks in (np.inf, 10_000):
        assert hit_rate(made, after, blocks) == pytest.approx(hit_rate(source, before, blocks), abs=0.02)
    assert ks_2samp(made.input_lengths, source.input_lengths).statistic <= 0.03
    assert ks_2samp(made.output_lengths, source.output_lengths).statistic <= 0.03
    assert count / np.ptp(made.arrivals) == pytest.approx(len(source) / np.ptp(source.arrivals), rel=0.05)
    assert np.median(after.gaps_s) == pytest.approx(np.median(before.gaps_s), rel=0.2)


@given(workloads(), st.integers(1, 20))
def test_the_one_pass_curve_equals_a_plain_lru(workload, capacity):
    trace, held, hits = build_trace(workload[1], workload[0]), OrderedDict(), 0
    for index in range(len(trace)):
        blocks = trace.block_keys(index, trace.block_size).tolist()
        hits += sum(block in held for block in blocks)
        for block in reversed(blocks):
            held[block] = held.pop(block, None)
        while len(held) > capacity:
            held.popitem(last=False)
    assert (
        hit_rate(trace, measure_reuse(trace), capacity) == hits * trace.block_size / trace.input_lengths.sum()
    )


def test_ks_distance_agrees_with_scipy():
    one, other = SOURCE.input_lengths, chat(seed=5).input_lengths
    assert ks_distance(one, other) == pytest.approx(ks_2samp(one, other).statistic)


def test_analyze_shows_a_source_beside_its_synthesis(cli, tmp_path):
    source, made = ("-i", CHURN, "--trace-block-size", 16), tmp_path / "made.jsonl"
    assert (
        cli("synthesize", *source, "-o", made, "--num-requests", 900, "--output-len-multiplier", 100).status
        == 0
    )
    both = json.loads(cli("analyze", *source, "--synthesis", made, "--profile", "qwen30", "--json").out)
    assert (
        both["source"]["requests"],
        both["synthesis"]["requests"],
        both["ks_distance"]["output_tokens"],
    ) == (600, 900, 1)
    ideal = estimate(load_trace(CHURN, block_size=16))
    curve = both["source"]["hit_rate_by_cache_size"]
    assert curve[-1]["hit_rate"] == both["source"]["ideal_hit_rate"] == ideal.hit_tokens / ideal.prompt_tokens
    assert curve[0]["gib"] == 16 * 96 / 2**20
    assert f"{ideal.hit_tokens / ideal.prompt_tokens:.1%}" in cli("analyze", *source).out
