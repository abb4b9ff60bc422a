"""Compares the estimate with a real GPU server's counters. docs/concepts/validation.md has their source."""

import json
from pathlib import Path

import numpy as np
import pytest

from kvconform import estimate, load_trace


@pytest.fixture(scope="module")
def h100(pytestconfig):
    for folder in map(Path, pytestconfig.option.trace_dir):
        if (folder / "counters.json").exists():
            return json.loads((folder / "counters.json").read_text()), load_trace(
                folder / "trace.jsonl.gz", block_size=16
            )
    pytest.skip("the H100's trace and counters are not on this machine. Give --trace-dir with their folder.")


def by_cell(tokens, counters):
    return np.reshape(tokens, (-1, counters["requests_per_cell"])).sum(axis=1).tolist()


def test_the_estimate_equals_an_h100s_counters_in_every_cell(h100):
    counters, trace = h100
    found = estimate(trace, **{key: counters[key] for key in ("vllm", "block_size", "num_blocks")})
    assert (len(counters["hits"]), by_cell(trace.input_lengths, counters)) == (18, counters["queries"])
    assert by_cell(found.per_request, counters) == counters["hits"]
    # The server evicted blocks, so an unbounded cache gives other hits.
    assert by_cell(estimate(trace, block_size=16).per_request, counters) != counters["hits"]
