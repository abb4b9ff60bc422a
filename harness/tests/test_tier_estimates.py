"""The estimates for vLLM's own CPU tier, and for several ranks."""

import gzip
import json

import numpy as np
import pytest

from kvconform import InputError
from kvconform.connectors.in_engine import Offloading
from kvconform.errors import NoEstimate
from kvconform.estimates.estimate import estimate_layout, estimate_ranks
from kvconform.layout import Layout, TierLayout, full_attention_groups
from kvconform.traces.trace import Request, build_trace
from samples import RECORDED, trace_of

RUNS = [
    json.loads(line) for line in gzip.decompress((RECORDED / "vllm/offload.jsonl.gz").read_bytes()).split()
]


def layout_of(vllm, num_blocks, cpu_blocks, **more):
    tiers = (TierLayout("offload", vllm, 16, cpu_blocks),) if cpu_blocks else ()
    return Layout(groups=full_attention_groups(16), block_size=16, num_blocks=num_blocks, tiers=tiers, **more)


@pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run['vllm']}-{run['seed']}")
def test_the_offload_estimate_equals_real_vllm(run):
    """The recordings have what the scheduler reused: the local hit, and what the CPU tier added."""
    trace = build_trace([Request(at, *row) for at, row in enumerate(run["requests"])], 16)
    found = estimate_layout(
        trace, layout_of(run["vllm"], run["num_blocks"], run["cpu_blocks"]), run["vllm"], Offloading.rules
    )
    added = np.minimum(found.external, trace.input_lengths - 1) - found.local
    assert [list(pair) for pair in zip(found.local, added.tolist(), strict=True)] == run["hits"]
    assert added.any()


def test_the_usage_counts_a_whole_offloaded_prompt():
    trace = trace_of(16, (32, "ab"), (32, "ab"))
    assert estimate_layout(trace, layout_of("0.35.0", 10, 10), "0.35.0", Offloading.rules).per_request == [
        0,
        32,
    ]


def test_a_request_that_is_larger_than_the_cpu_tier_is_refused():
    with pytest.raises(InputError, match="request 1 has 65 tokens, and the CPU tier holds only 48"):
        estimate_layout(
            trace_of(16, (16, "a"), (64, "abcd")), layout_of("0.35.0", 10, 3), "0.35.0", Offloading.rules
        )


@pytest.mark.parametrize(
    ("vllm", "more", "cause"),
    [
        ("0.28.0", {}, "but not on 0.28.0"),
        ("0.22.1", {"async_scheduling": False}, "without async scheduling"),
    ],
)
def test_no_release_borrows_the_cpu_tiers_rules(vllm, more, cause):
    with pytest.raises(NoEstimate, match=cause):
        estimate_layout(trace_of(16, (16, "a")), layout_of(vllm, 10, 10, **more), vllm, Offloading.rules)


@pytest.mark.parametrize("cpu_blocks", [None, 10])
def test_each_rank_hits_only_what_it_was_sent(cpu_blocks):
    trace, ranks = trace_of(16, *[(17, "a")] * 5), np.array([2, 2, 0, 2, 0])
    found = estimate_ranks(
        trace, ranks, layout_of("0.35.0", 10, cpu_blocks, ranks=3), "0.35.0", cpu_blocks and Offloading.rules
    )
    assert (found.per_request, found.prompt_tokens) == ([0, 16, 0, 16, 16], 85)
    assert found.external == (found.per_request if cpu_blocks else None)
