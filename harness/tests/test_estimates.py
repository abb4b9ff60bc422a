import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvconform import InputError, estimate, load_trace
from kvconform.layout import Layout, full_attention_groups
from kvconform.measuring.invariants import cached_prefixes_hit, no_hit_exceeds_what_was_computed
from kvconform.measuring.observation import Observation
from kvconform.measuring.violations import find_problems
from kvconform.releases import unknown_release_notes, vllm_rules
from kvconform.traces.trace import Request, build_trace
from kvconform.weightless.protocol import EngineTotals, RequestResult
from reference import BlockPool
from samples import CHURN, RECORDED, TRICKY, common_prefix, trace_of
from strategies import symbolic_prompts, workloads

LOOKUPS = RECORDED / "lmcache"


def per_request(result):
    assert result.status == 0, result.err
    return json.loads(result.out)["estimated_prefix_reuse"]["per_request"]


@pytest.mark.parametrize("version", ["0.22.1", "0.35.0"])
def test_vllm_estimate_equals_the_recording(cli, version):
    recorded = json.loads((RECORDED / f"vllm/churn.cached_tokens.{version}.json").read_text())
    geometry = ("--trace-block-size", 16, "--block-size", 16, "--num-blocks", 200)
    assert len(recorded) == 600
    assert per_request(cli("estimate", "-i", CHURN, *geometry, "--vllm", version, "--json")) == recorded


@pytest.mark.parametrize("version", ["0.4.7", "0.5.7.post1"])
@pytest.mark.parametrize(
    ("recording", "capacity"),
    [
        ("unbounded", ()),
        ("32-chunks", ("--num-chunks", 32)),
        ("32-chunks", ("--tp=1", "--lmcache-gib", 32 * 16384 / 2**30)),
    ],
)
def test_lmcache_estimate_equals_the_recording(cli, version, recording, capacity):
    recorded = json.loads((LOOKUPS / f"hit_tokens.{recording}.json").read_text())
    assert len(recorded) == 190
    assert per_request(cli("estimate", "-i", LOOKUPS, "--lmcache", version, *capacity, "--json")) == recorded


@pytest.mark.parametrize(
    ("name", "hits"),
    [
        ("partial-then-full", [0, 16, 32]),
        ("same-id-other-parent", [0, 0, 0, 16]),
        ("wide-ids", [0, 0, 0, 16]),
        ("one-token", [0, 0, 0]),
        ("lookup_hashes_seed-collision", [0, 0]),
    ],
)
def test_tricky_traces(cli, name, hits):
    assert (
        per_request(cli("estimate", "-i", TRICKY / f"{name}.jsonl", "--trace-block-size", 16, "--json"))
        == hits
    )


@given(workloads(), st.integers(1, 9), st.integers(1, 12), st.booleans())
def test_vllm_estimate_equals_a_plain_block_model(workload, block, spare, to_front):
    size, requests = workload
    blocks = max(-(-(one.input_length + one.output_length - 1) // block) for one in requests) + spare
    pool = BlockPool(block, blocks, to_front)
    pairs = zip(symbolic_prompts(*workload), requests, strict=True)
    expected = [pool.serve(prompt, one.output_length) for prompt, one in pairs]
    version = "0.35.0" if to_front else "0.22.1"
    assert (
        estimate(build_trace(requests, size), vllm=version, block_size=block, num_blocks=blocks).per_request
        == expected
    )


@given(workloads(), st.integers(1, 9))
def test_ideal_hit_is_the_longest_earlier_prefix_in_whole_blocks(workload, block):
    prompts = symbolic_prompts(*workload)
    longest = [
        max((common_prefix(one, earlier) for earlier in prompts[:at]), default=0)
        for at, one in enumerate(prompts)
    ]
    trace = build_trace(workload[1], workload[0])
    assert estimate(trace, block_size=block).per_request == [tokens // block * block for tokens in longest]


@given(workloads(most=8), st.integers(1, 4), st.data())
def test_bounds_hold_in_any_order_and_any_cache(workload, block, data):
    size, requests = workload
    prompts, trace = symbolic_prompts(*workload), build_trace(requests, size)
    blocks = max(map(len, prompts)) // block + data.draw(st.integers(2, 30))
    layout = Layout(groups=full_attention_groups(block), block_size=block, num_blocks=blocks)
    pool = BlockPool(block, blocks, True)
    hits = {at: pool.serve(prompts[at], 1) for at in [0, *data.draw(st.permutations(range(1, len(prompts))))]}
    # The first request runs alone and the others run concurrently. The cache may be full from the start.
    results = [
        RequestResult(
            index=at, engine=0, sent_s=2 * bool(at), first_token_s=3 if at else 1, reported_hit=hits[at]
        )
        for at in range(len(prompts))
    ]
    observed = Observation(
        layout=layout,
        requests=results,
        engines=[EngineTotals(may_evict_from_s=0)],
        per_request=[],
        sent_trace=trace,
    )
    assert find_problems(observed, no_hit_exceeds_what_was_computed, cached_prefixes_hit) == ([], None)


def test_mooncakes_ideal_hit_tokens(mooncake):
    assert estimate(load_trace(mooncake), block_size=512).hit_tokens == 54_063_104
    start = load_trace(mooncake, max_requests=500)
    assert [estimate(start, block_size=size).hit_tokens for size in (16, 512)] == [1_167_552, 1_166_336]


def test_in_process_mode_evicts_a_new_prompts_head_first_and_the_server_its_tail():
    trace = trace_of(256, (768, "aaa"), (512, "bb"), (768, "aaa"))
    assert estimate(trace, lmcache="0.4.7", num_chunks=4, lmcache_mode="in-process").per_request == [0, 0, 0]
    assert estimate(trace, lmcache="0.4.7", num_chunks=6).per_request == [0, 0, 512]


def test_in_process_mode_keeps_what_was_hit():
    trace = trace_of(256, (512, "aa"), (256, "b"), (512, "aa"), (256, "c"), (512, "aa"), (256, "b"))
    assert estimate(trace, lmcache="0.4.7", num_chunks=3, lmcache_mode="in-process").per_request == [
        0,
        0,
        512,
        0,
        512,
        0,
    ]


def test_two_tiers_give_the_larger_hit_short_of_the_last_token():
    trace = trace_of(256, (512, "aa"), (512, "aa"), (600, "bbb"), (600, "bbb"))
    both = estimate(trace, vllm="0.32.0", lmcache="0.5.7.post1")
    assert (both.local, both.external, both.per_request) == (
        [0, 496, 0, 592],
        [0, 512, 0, 512],
        [0, 511, 0, 592],
    )
    assert estimate(trace, vllm="0.32.0", prefix_caching=False, lmcache="0.5.7.post1").per_request == [
        0,
        511,
        0,
        512,
    ]


def test_new_connectors_report_what_vllm_has_even_where_the_server_evicted_it():
    trace = trace_of(256, (513, "aaa"), (513, "bbb"), (513, "ccc"), (513, "aaa"))
    hits = {
        v: estimate(trace, vllm="0.32.0", lmcache=v, num_chunks=5).external[-1] for v in ("0.5.6", "0.5.7")
    }
    assert hits == {"0.5.6": 0, "0.5.7": 512}


def test_old_connectors_fill_the_cache_with_output():
    trace = build_trace([Request(0, 257, 1, "a"), Request(1, 257, 600, "b"), Request(2, 257, 1, "a")], 256)
    settings = {"vllm": "0.32.0", "prefix_caching": False, "num_chunks": 4}
    assert [estimate(trace, lmcache=v, **settings).external[-1] for v in ("0.5.5", "0.5.6")] == [0, 256]


def test_capacity_in_gib_follows_the_profile(cli):
    result = cli(
        "estimate",
        "-i",
        LOOKUPS,
        "--lmcache",
        "0.4.7",
        "--lmcache-gib",
        0.75,
        "--profile",
        "qwen30",
        "--json",
    )
    assert json.loads(result.out)["num_chunks"] == 32  # 96 KiB a token


@pytest.mark.parametrize(
    ("version", "to_front", "block"),
    [
        ("0.9.0", False, 16),
        ("0.23.0", False, 16),
        ("0.24.0rc1", True, 16),
        ("0.33.0", True, 16),
        ("0.34.0", True, 64),
        ("1.2.dev3+gabc", True, 64),
    ],
)
def test_an_unknown_release_gets_the_nearest_rules_and_a_note(version, to_front, block):
    rules = vllm_rules(version)
    assert (rules.frees_unhashed_to_front, rules.default_block_size) == (to_front, block)
    assert "nearest known rules" in unknown_release_notes(version)[0]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"vllm": "0.35.0", "block_size": 16, "num_blocks": 3}, "request 0 needs 3 blocks"),
        ({"num_blocks": 9}, "name its release"),
        ({"num_chunks": 9}, "name its release"),
        ({"vllm": "latest"}, "not a release number"),
        ({"block_size": 0}, "at least 1"),
    ],
)
def test_impossible_estimates_are_refused(settings, cause):
    with pytest.raises(InputError, match=cause):
        estimate(trace_of(16, (48, "abc")), **settings)
