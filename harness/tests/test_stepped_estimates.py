"""The estimate for sliding-window attention, Mamba and speculative decoding, against recordings of vLLM."""

import functools
import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvconform import InputError, load_trace
from kvconform.estimates.coverage import why_not_modelled
from kvconform.estimates.estimate import estimate_layout
from kvconform.estimates.lmcache import lmcache_layout
from kvconform.estimates.steps import scheduler
from kvconform.estimates.steps.requests import requests_of
from kvconform.estimates.steps.rules import STEP_RULES, step_rules
from kvconform.estimates.vllm import vllm_hits
from kvconform.layout import Layout
from kvconform.releases import vllm_rules
from kvconform.support.files import text_lines
from kvconform.traces.generators import chat, churn
from kvconform.traces.trace import Request, build_trace
from kvconform.weightless.protocol import KvCacheGroup, Speculation
from samples import RECORDED

MODELS = RECORDED / "models"
RECORDINGS = [json.loads(line) for path in sorted(MODELS.glob("hits*")) for line in text_lines(path)]
FULL, WINDOW = KvCacheGroup("full_attention", 64), KvCacheGroup("sliding_window", 64, window=128)
MAMBA = KvCacheGroup("mamba", 64)


def layout_of(*groups, **more):
    return Layout(**{"groups": groups, "block_size": 64, "num_blocks": None} | more)


def stepped(requests, layout, vllm):
    return list(
        scheduler.stepped_hits(requests, layout, step_rules(vllm), vllm_rules(vllm).frees_unhashed_to_front)
    )


@functools.cache
def trace_named(name):
    return load_trace(MODELS / "traces" / name)


def echoing(name, layout):
    """In these traces a prompt repeats the engine's own output, which is made of blocks with the id 0."""
    rows = [json.loads(line) for line in text_lines(MODELS / "traces" / name)]
    lengths = [(row["input_length"], row["output_length"]) for row in rows]
    whole = [
        Request(at, prompt + output, 0, row["hash_ids"] + [0] * (output // 16))
        for at, (row, (prompt, output)) in enumerate(zip(rows, lengths, strict=True))
    ]
    named = requests_of(build_trace(whole, 16), layout)
    return [type(one)(*pair, one.names) for one, pair in zip(named, lengths, strict=True)]


@pytest.mark.parametrize("recording", RECORDINGS, ids="{0[vllm]}-{0[name]}".format)
def test_the_estimate_equals_the_recording(recording):
    layout, vllm = msgspec.convert(recording["layout"], Layout), recording["vllm"]
    assert why_not_modelled(layout, vllm) is None
    if recording["trace"].startswith("echo"):
        estimated = stepped(echoing(recording["trace"], layout), layout, vllm)
    else:
        estimated = estimate_layout(trace_named(recording["trace"]), layout, vllm).per_request
    assert estimated == recording["cached_tokens"]


# The longest request that churn can generate needs 45 blocks, and vLLM reserves one more.
@settings(max_examples=25)
@given(st.integers(0, 999), st.integers(46, 200), st.sampled_from(["0.22.1", "0.29.0", "0.35.0"]))
def test_on_full_attention_the_stepped_and_the_plain_estimate_agree(seed, blocks, vllm):
    trace = churn(seed, requests=60)
    layout = layout_of(KvCacheGroup("full_attention", 16), block_size=16, num_blocks=blocks)
    assert (
        stepped(requests_of(trace, layout), layout, vllm)
        == vllm_hits(trace, 16, blocks, vllm_rules(vllm)).tolist()
    )


@settings(max_examples=25)
@given(
    st.integers(0, 999),
    st.sampled_from([WINDOW, KvCacheGroup("sliding_window", 64, window=100), MAMBA]),
    st.sampled_from([None, Speculation("mtp", 3, 1, True)]),
    st.sampled_from(["0.22.1", "0.29.0", "0.35.0"]),
    st.booleans(),
)
def test_skipping_uneventful_steps_changes_no_hit(seed, other, speculation, vllm, is_async):
    trace = chat(seed, reply_tokens=300, turns=3)
    layout = layout_of(other, FULL, num_blocks=64, speculation=speculation, async_scheduling=is_async)
    with_skips = estimate_layout(trace, layout, vllm)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler._Steps, "_skip_uneventful_steps", lambda _: None)
        assert estimate_layout(trace, layout, vllm) == with_skips


@pytest.mark.parametrize(
    ("layout", "vllm", "reason"),
    [
        (layout_of(WINDOW, FULL), "0.32.0", "but not on 0.32.0"),
        (layout_of(FULL, speculation=Speculation("mtp", 1, 0, True)), "0.99.0", "but not on 0.99.0"),
        (layout_of(WINDOW), "0.35.0", "without exactly one group of full attention"),
        (layout_of(WINDOW, MAMBA, FULL), "0.35.0", "several kinds"),
        (layout_of(KvCacheGroup("CircularBuffer", 64), FULL), "0.35.0", "the kind CircularBuffer"),
        (
            layout_of(FULL, speculation=Speculation("dflash", 4, 2, False)),
            "0.35.0",
            "speculative decoding by dflash",
        ),
        (layout_of(MAMBA, FULL, prefill_chunk=32), "0.35.0", "a prefill chunk"),
        (layout_of(FULL, unknowns=("a flag is set",)), "0.35.0", "a flag is set"),
        (
            layout_of(FULL, tiers=(lmcache_layout("0.5.7", 256, None),), unknowns=("another connector",)),
            "0.35.0",
            "another connector",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_without_rules_there_is_a_reason_and_no_estimate(layout, vllm, reason):
    with pytest.raises(InputError, match=reason):
        estimate_layout(chat(), layout, vllm)


def test_a_request_that_does_not_fit_is_named():
    with pytest.raises(InputError, match=r"request \d+ does not fit the cache"):
        estimate_layout(chat(), layout_of(WINDOW, FULL, num_blocks=8), "0.35.0")


def test_the_stepped_estimate_is_frozen_and_gains_no_release():
    assert [release for rules in STEP_RULES for release in rules.releases] == ["0.22", "0.29", "0.35", "0.36"]
