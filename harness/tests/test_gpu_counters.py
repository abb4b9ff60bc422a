"""Compares the estimate with a real GPU server's counters. docs/concepts/validation.md has their source."""

import json

import numpy as np
import pytest

from kvconform import estimate, load_trace


@pytest.fixture(scope="module")
def h100(public_file):
    counters = public_file("counters.json", "the H100's")
    return json.loads(counters.read_text()), load_trace(counters.with_name("trace.jsonl.gz"), block_size=16)


def by_cell(tokens, counters):
    return np.reshape(tokens, (-1, counters["requests_per_cell"])).sum(axis=1).tolist()


def test_the_estimate_equals_an_h100s_counters_in_every_cell(h100):
    counters, trace = h100
    found = estimate(trace, **{key: counters[key] for key in ("vllm", "block_size", "num_blocks")})
    assert (len(counters["hits"]), by_cell(trace.input_lengths, counters)) == (18, counters["queries"])
    assert by_cell(found.per_request, counters) == counters["hits"]
    # The server evicted blocks, so an unbounded cache gives other hits.
    assert by_cell(estimate(trace, block_size=16).per_request, counters) != counters["hits"]
