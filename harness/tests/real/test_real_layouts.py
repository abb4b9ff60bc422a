"""`kvconform layout` against known numbers. Installs engines."""

import json
from collections import Counter

import pytest

from samples import CONFIGS

CACHING = "--vllm-arg=--enable-prefix-caching"
# With 40 GiB of KV: the groups besides full attention, then the block size and blocks on 0.22.1 and 0.35.0.
TABLE = {
    "qwen3-30b-a3b": ({}, (16, 27_306), (64, 6_826)),
    "gpt-oss-20b": ({"sliding_window": 1}, (16, 109_226), (64, 27_306)),
    "gemma3-27b-text": ({"sliding_window": 6}, (16, 32_768), (64, 8_192)),
    "qwen3-next-80b": ({"mamba": 3}, (544, 3_212), (576, 3_034)),
    "qwen3.5-27b": ({"mamba": 3}, (784, 835), (832, 787)),
    "granite-4.0-h-small": ({"mamba": 9}, (768, 3_413), (576, 4_551)),
    "deepseek-v3": ({}, (16, 38_199), (64, 9_549)),
    "llama4-scout-text": ({"chunked_attention": 3}, (16, 54_613), (64, 13_653)),
}


@pytest.fixture
def layout(cli):
    def of(vllm, config, *options):
        result = cli("layout", f"--vllm={vllm}", "--profile", config, "--json", *options)
        assert result.status == 0, result.err
        return json.loads(result.out)["layout"]

    return of


def flags(line):
    return [f"--vllm-arg={word}" for word in line.split()]


@pytest.mark.parametrize("model", TABLE)
@pytest.mark.parametrize("vllm", ["0.22.1", "0.35.0"])
def test_groups_and_capacity(layout, vllm, model):
    others, *sizes = TABLE[model]
    found = layout(vllm, CONFIGS / f"{model}.json", "--kv-gib=40", CACHING, *flags("--max-model-len=32768"))
    assert Counter(group["kind"] for group in found["groups"]) == others | {"full_attention": 1}
    assert (found["block_size"], found["num_blocks"]) == sizes[vllm == "0.35.0"]


@pytest.mark.parametrize(
    ("vllm", "model", "options", "logged"),
    [
        (
            "0.22.1",
            "qwen3.6-35b-a3b",
            [
                *("--kv-gib=71.15", CACHING),
                *flags("--max-model-len=200000 --max-num-batched-tokens=32768 --max-num-seqs=8"),
                *flags('--speculative-config={"method":"mtp","num_speculative_tokens":3}'),
            ],
            (1072, 3_131_683),
        ),
        ("0.22.1", "qwen3.5-4b", ["--kv-gib=11.11", *flags("--max-model-len=1024")], (528, 141_107)),
    ],
    ids=["qwen3.6", "qwen3.5"],
)
def test_the_numbers_equal_a_gpu_log(layout, vllm, model, options, logged):
    found = layout(vllm, CONFIGS / f"{model}.json", *options)
    assert (found["block_size"], found["capacity_tokens"]) == logged


def test_the_numbers_equal_a_gpu_log_of_a_full_attention_model(layout, tmp_path):
    """The model is Qwen3-14B. The log rounds its memory to 3.85 GiB."""
    shape = {"num_hidden_layers": 40, "num_attention_heads": 40, "num_key_value_heads": 8, "head_dim": 128}
    model = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "hidden_size": 5120,
        "dtype": "float16",
    }
    (tmp_path / "config.json").write_text(json.dumps(model | shape))
    found = layout("0.31.0", tmp_path, "--kv-gib=3.851", *flags("--max-model-len=8192"))
    assert found["capacity_tokens"] == 25_232


@pytest.mark.parametrize(
    ("hardware", "block_size", "prefill_chunk"),
    [("h100", 64, 8192), ("l40s", 64, 2048), ("mi300x", 16, 16384)],
)
def test_the_gpu_picks_the_defaults(layout, hardware, block_size, prefill_chunk):
    found = layout("0.35.0", "qwen30", f"--hardware={hardware}")
    assert (found["hardware"], found["block_size"], found["prefill_chunk"]) == (
        hardware,
        block_size,
        prefill_chunk,
    )


def test_a_layout_is_one_ranks_share(layout):
    assert layout("0.22.1", "qwen3next", "--tp=4", CACHING)["block_size"] == 272


@pytest.mark.parametrize(
    ("hardware", "saves"), [("h100", True), ("b200", True), ("a100", False), ("mi300x", False)]
)
def test_the_gpus_own_kernel_decides_whether_mamba_state_is_saved_within_a_step(cli, hardware, saves):
    printed = cli("layout", "--vllm=0.34.0", "--profile=qwen3next", f"--hardware={hardware}", "--json")
    assert json.loads(printed.out)["layout"]["groups"][0].get("saves_in_step", False) == saves
