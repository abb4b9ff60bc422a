"""Checks that take minutes on the Mooncake trace."""

import pytest

import families
from kvconform import estimate, load_trace
from samples import write_case


@pytest.mark.parametrize("family", families.NAMES)
def test_500_requests_are_exact(cli, mooncake, tmp_path, family):
    options = (
        "-n",
        500,
        "--tokenizer",
        families.source(family),
        "--verify",
        "full",
        "-o",
        tmp_path / "dataset",
    )
    result = cli("gen-dataset", "-i", mooncake, *options)
    assert "Re-encoded all 500 requests: each is exact in length and sharing." in result.out


def test_2000_requests_with_evictions_equal_the_estimate_on_real_vllm(run_suite, mooncake, tmp_path):
    spec = {
        "kind": "trace",
        "source": {"file": str(mooncake)},
        "window": {"requests": 2200},
        "over_length": "drop",
    }
    write_case(tmp_path, "mooncake", spec, output_tokens=4, engine={"block_size": 16, "num_blocks": 200_000})
    result = run_suite("--vllm=0.35.0", "--no-skips", "-k", "hits_equal or agree_with_usage")
    assert result.status == 0, result.output
    hits = result.record["cases"]["qwen30-trace-mooncake"]["hits"]["observed"]
    trace = load_trace(mooncake, max_requests=2200)
    unevicted = estimate(
        trace.select((trace.input_lengths + 4 <= 40_960).nonzero()[0]), vllm="0.35.0", block_size=16
    )
    print(
        f"{len(hits)} requests hit {sum(hits)} tokens, and would hit {unevicted.hit_tokens} without eviction"
    )
    assert len(hits) >= 2000
    assert 0 < sum(hits) < unevicted.hit_tokens
