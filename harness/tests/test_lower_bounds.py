"""The lower bound on cache hits: every working release meets it, and a cache that never hits does not."""

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvconform.connectors.base import CONNECTOR_KINDS
from kvconform.estimates.estimate import estimate_layout
from kvconform.estimates.lmcache import lmcache_layout
from kvconform.estimates.lower_bounds import describe_shortfalls, local_lower_bound, tier_lower_bound
from kvconform.layout import Layout, TierLayout
from kvconform.measuring.observation import Observation
from kvconform.measuring.residency import resident_in_the_gpu, resident_in_the_tier
from kvconform.traces.generators import churn
from kvconform.weightless.protocol import EngineTotals, RequestResult, Speculation
from samples import trace_of
from test_stepped_estimates import FULL, MAMBA, RECORDINGS, layout_of, trace_named


def test_every_recorded_release_meets_the_lower_bound_and_half_of_the_bound_does_not():
    for recording in RECORDINGS:
        trace, layout = trace_named(recording["trace"]), msgspec.convert(recording["layout"], Layout)
        assert not list(describe_shortfalls("", trace, recording["cached_tokens"], layout)), recording["name"]
        assert list(describe_shortfalls("", trace, local_lower_bound(trace, layout) // 2, layout)), recording[
            "name"
        ]


@settings(max_examples=40)
@given(st.integers(0, 999), st.integers(14, 90), st.sampled_from(["0.22.1", "0.36.0"]), st.booleans())
def test_with_full_attention_no_request_is_under_the_lower_bound(seed, blocks, vllm, is_lmcache):
    trace = churn(seed=seed, requests=40, documents=4, blocks=8, block_size=64)
    tier = (
        lmcache_layout("0.5.7", 64, 3 * blocks) if is_lmcache else TierLayout("offload", vllm, 64, 3 * blocks)
    )
    layout = layout_of(FULL, num_blocks=blocks, tiers=(tier,))
    expected = estimate_layout(trace, layout, vllm, CONNECTOR_KINDS[tier.kind].rules)
    assert (local_lower_bound(trace, layout) <= expected.local).all()
    assert not list(describe_shortfalls("", trace, expected.per_request, layout))


def test_mamba_must_hit_a_repeated_prompt_the_second_time_and_a_shared_prefix_the_third_time():
    trace = trace_of(64, *[(257, [1, 2, end, end, end]) for end in (3, 4, 5, 5)])
    mtp = Speculation("mtp", 2, 1, has_draft_layers=True)
    assert local_lower_bound(trace, layout_of(FULL)).tolist() == [0, 128, 128, 256]
    assert local_lower_bound(trace, layout_of(FULL, MAMBA)).tolist() == [0, 0, 128, 256]
    assert local_lower_bound(trace, layout_of(FULL, MAMBA, speculation=mtp)).tolist() == [0, 0, 64, 192]


@pytest.mark.parametrize(("num_blocks", "bound"), [(9, 0), (10, 128)])
def test_a_repeat_must_hit_only_if_everything_since_its_first_use_fits_in_the_cache(num_blocks, bound):
    trace = trace_of(64, *[(129, [name] * 3) for name in (1, 2, 1)])
    assert local_lower_bound(trace, layout_of(FULL, num_blocks=num_blocks)).tolist() == [0, 0, bound]


def test_a_dead_tier_does_not_hide_behind_a_working_cache():
    trace = churn(seed=1, requests=60, documents=8, blocks=8, block_size=64)
    layout = layout_of(FULL, num_blocks=16, tiers=(TierLayout("offload", "0.36.0", 64, 1000),))
    alone = np.array(estimate_layout(trace, layout, "0.36.0").local)
    assert (tier_lower_bound(trace, layout) > alone).any()
    shortfalls = describe_shortfalls("", trace, alone, layout)
    assert ["only the second cache tier" in message for message in shortfalls] == [True]


def resident(cache, trace, layout, hits=None, gap_s=1, **totals):
    """Return each request's resident tokens. Each takes half a second, and they come `gap_s` apart."""
    requests = [
        RequestResult(
            index=index,
            engine=0,
            sent_s=index * gap_s,
            first_token_s=index * gap_s + 0.4,
            end_s=index * gap_s + 0.5,
            reported_prompt_tokens=prompt,
            output_tokens=output,
            reported_hit=hits[index] if hits else 0,
        )
        for index, (prompt, output) in enumerate(trace.token_counts)
    ]
    observed = Observation(
        layout=layout,
        requests=requests,
        engines=[EngineTotals(may_evict_from_s=0, **totals)],
        per_request=[],
        sent_trace=trace,
        is_sequential=not totals,
    )
    return [tokens for _, tokens in cache(observed, 0, requests)]


def test_no_recorded_request_misses_a_resident_prefix_but_for_the_known_bug_with_whole_blocks():
    covered = 0
    for recording in RECORDINGS:
        trace, layout = trace_named(recording["trace"]), msgspec.convert(recording["layout"], Layout)
        hits = recording["cached_tokens"]
        bounds = np.array(resident(resident_in_the_gpu, trace, layout, hits) or [0] * len(hits))
        has_the_bug = recording["vllm"] == "0.22.1" and layout.has_mamba_state
        is_excused = has_the_bug & (trace.input_lengths % layout.block_size == 0)
        assert ((hits >= bounds) | is_excused).all(), recording["name"]
        covered += bounds.sum()
    assert covered > 0.4 * sum(sum(recording["cached_tokens"]) for recording in RECORDINGS)


@settings(max_examples=40)
@given(st.integers(0, 999), st.integers(14, 90), st.sampled_from(["0.22.1", "0.36.0"]), st.booleans())
def test_no_estimated_request_misses_a_prefix_that_is_resident_in_either_cache(
    seed, blocks, vllm, is_lmcache
):
    trace = churn(seed=seed, requests=40, documents=4, blocks=8, block_size=64)
    tier = (
        lmcache_layout("0.5.7", 64, 3 * blocks) if is_lmcache else TierLayout("offload", vllm, 64, 3 * blocks)
    )
    layout = layout_of(FULL, num_blocks=blocks, tiers=(tier,))
    expected = estimate_layout(trace, layout, vllm, CONNECTOR_KINDS[tier.kind].rules)
    assert (np.array(resident(resident_in_the_gpu, trace, layout, expected.local)) <= expected.local).all()
    hits = expected.per_request
    assert (np.array(resident(resident_in_the_tier, trace, layout, hits)) <= hits).all()


def test_one_lost_repeat_shows_among_many_that_hit():
    trace = trace_of(64, *[(129, [1, 2, 3])] * 50, *[(6401, [9] * 101)] * 2)
    assert resident(resident_in_the_gpu, trace, layout_of(FULL, MAMBA))[-1] == 6400


def test_a_mamba_state_is_resident_only_at_a_prompts_end_and_until_a_longer_prompt_has_passed_it():
    short, longer, other = (129, [1, 2, 3]), (257, [1, 2, 4, 5, 6]), (257, [1, 2, 4, 7, 8])
    trace = trace_of(64, short, short, longer, other, short, longer)
    assert resident(resident_in_the_gpu, trace, layout_of(FULL, MAMBA)) == [0, 128, 128, 0, 0, 256]


@pytest.mark.parametrize(("third_block", "tokens"), [(3, 64), (4, 0)])
def test_with_draft_layers_a_prompts_end_is_resident_only_for_the_same_next_token(third_block, tokens):
    trace = trace_of(64, (140, [1, 2, 3]), (200, [1, 2, third_block, 5]))
    layout = layout_of(FULL, MAMBA, speculation=Speculation("mtp", 2, 1, has_draft_layers=True))
    assert resident(resident_in_the_gpu, trace, layout) == [0, tokens]


@pytest.mark.parametrize(("gap_s", "copy_s", "tokens"), [(1, 0.1, 128), (1, 5, 0), (0.01, 0.1, 0)])
def test_under_load_a_tier_counts_only_once_its_copies_must_have_ended(gap_s, copy_s, tokens):
    trace = trace_of(64, *[(129, [name] * 3) for name in (1, 2, 3, 1)])
    layout = layout_of(FULL, num_blocks=4, tiers=(TierLayout("offload", "0.36.0", 64, 100),))
    assert resident(resident_in_the_tier, trace, layout, None, gap_s, longest_copy_s=copy_s)[-1] == tokens


@pytest.mark.parametrize(
    ("changes", "tokens"),
    [({}, [128]), ({"evicts_by_other_rule": True}, []), ({"selective_setting": "lazy_offload"}, [])],
)
def test_a_tier_that_need_not_keep_a_recent_prompt_gets_no_bound(changes, tokens):
    trace = trace_of(64, *[(129, [name] * 3) for name in (*range(10), 9)])
    layout = layout_of(FULL, num_blocks=4, tiers=(TierLayout("offload", "0.36.0", 64, 20, **changes),))
    assert list(filter(None, resident(resident_in_the_tier, trace, layout))) == tokens
