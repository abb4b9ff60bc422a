"""Every conversion from bytes to tokens uses the KV cache dtype that the serve flags give."""

from dataclasses import replace

import pytest

from kvconform.cases.loading import load_cases
from kvconform.deployments.deployment import Deployment
from kvconform.flags.parsing import parse_flags
from kvconform.models.profiles import load_profile
from samples import CHURN


@pytest.mark.parametrize("saved_as", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    ("args", "bytes_per_block"),
    [
        ("", 1_474_560),
        ("--kv-cache-dtype auto --dtype half", 1_474_560),
        ("--kv-cache-dtype fp8", 737_280),
        ("--dtype float32", 2_949_120),
        ("--dtype float", 2_949_120),
        ("--dtype float32 --kv_cache_dtype fp8_e5m2", 737_280),
    ],
)
def test_a_tokens_size_is_vllms(saved_as, args, bytes_per_block):
    """The sizes are what `kvconform layout --vllm 0.35.0` gives for a block of 64 tokens."""
    profile = load_profile("smollm2")
    profile = replace(profile, config=profile.config | {"torch_dtype": saved_as})
    assert Deployment(profile, flags=parse_flags(args.split(), None)).bytes_per_token * 64 == bytes_per_block
    assert profile.kv_bytes_per_token * 64 == 1_474_560


def test_init_sizes_its_caches_for_an_fp8_config(cli, tmp_path):
    """With fp8, the GPU cache needs half the bytes, and a CPU tier of 1 GiB holds twice the tokens."""

    def sizes(dtype):
        (config := tmp_path / "prod.yaml").write_text(f"kv-cache-dtype: {dtype}\nkv-offloading-size: 1\n")
        trace = ("-i", CHURN, "--trace-block-size", 16, "--cache-tokens", 5000)
        assert cli("init", tmp_path / dtype, "--model", "smollm2", "--config", config, *trace).status == 0
        deployment = load_cases([tmp_path / dtype / "own.yaml"])[0].deployment
        (memory,) = (flag for flag in deployment.flags if flag.name == "--kv-cache-memory-bytes")
        return int(memory.values[0]), deployment.connector.num_tokens

    memory, tier_tokens = sizes("auto")
    assert sizes("fp8") == (memory // 2, pytest.approx(2 * tier_tokens, abs=2))
