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
from kvconform.traces.generators import churn
from kvconform.weightless.protocol import Speculation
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
