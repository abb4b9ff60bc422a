"""KV sizes from a model's config, the layout file, and running servers of unusual models."""

import json

import msgspec
import pytest

from fake_engine import BLOCK
from kvconform.cases.loading import load_cases
from kvconform.deployments.serving import ExtraFlags, resolve_deployment
from kvconform.layout import Layout
from kvconform.models.describe import describe_config
from kvconform.models.hardware import HARDWARE
from kvconform.models.profiles import load_profile
from kvconform.models.shape import kv_bytes_per_token
from kvconform.models.tokenizer import load_tokenizer
from kvconform.records.layout_file import SCHEMA, LayoutFile
from kvconform.weightless.protocol import KvCacheGroup
from samples import CHAT, CHECKOUT, CONFIGS, write_case, write_rows

WINDOWED = (KvCacheGroup("sliding_window", BLOCK, window=128), KvCacheGroup("full_attention", BLOCK))


def write_layout(folder, groups=WINDOWED, vllm="0.35.0", **more):
    layout = Layout(**{"groups": groups, "block_size": groups[0].block_size, "num_blocks": 1000} | more)
    (path := folder / "layout.json").write_bytes(
        msgspec.json.encode(LayoutFile(SCHEMA, vllm, "m", [], [], layout))
    )
    return path


@pytest.fixture
def endings(tmp_path):
    """Three prompts that share 1,024 tokens, and each end in 512 unique tokens."""
    rows = [{"input_length": 1536, "output_length": 1, "hash_ids": [1, 2, end]} for end in (3, 4, 5)]
    return write_rows(tmp_path / "trace.jsonl", [row | {"timestamp": 0} for row in rows])


@pytest.mark.parametrize(
    ("config", "kib"),
    [("qwen3-30b-a3b", 96), ("qwen3-next-80b", 24), ("qwen3.5-27b", 64), ("granite-4.0-h-small", 16)],
)
def test_only_attention_layers_count_in_a_tokens_size(config, kib):
    assert kv_bytes_per_token(describe_config(CONFIGS / f"{config}.json").config) == kib * 1024


def test_a_nested_config_gives_its_language_models_length():
    assert describe_config(CONFIGS / "qwen3.5-4b.json").max_model_len == 262_144


def test_a_profile_keeps_its_configs_floats():
    """transformers refuses a 7 where it expects a 7.0."""
    assert repr(load_profile("gptoss").config["swiglu_limit"]) == "7.0"


def test_the_schema_names_every_gpu():
    schema = json.loads((CHECKOUT / "schemas/case.schema.json").read_text())
    assert schema["properties"]["engine"]["properties"]["hardware"]["else"]["enum"] == list(HARDWARE)


@pytest.mark.parametrize(
    ("more", "words", "note"),
    [
        ({"tp": 4}, ["--tensor-parallel-size=4"], ""),
        ({"tp": 3}, [], "3 does not divide"),
        ({"tp": 4, "lmcache": {}}, ["--tensor-parallel-size=4"], ""),
    ],
)
def test_a_cases_tp_reaches_the_server_or_gets_a_note(tmp_path, more, words, note):
    (case,) = load_cases([write_case(tmp_path, "c", CHAT, **more)])
    stated = resolve_deployment(case.deployment, ExtraFlags())
    assert [word for flag in stated.flags for word in flag.words] == words
    assert [note in line for line in stated.notes] == [True] * bool(note)


@pytest.mark.parametrize(("interval", "hits"), [(None, [0, 1024, 1024]), (0, [0, 0, 1024])])
def test_estimate_follows_a_layout_file(cli, tmp_path, endings, interval, hits):
    result = cli(
        "estimate", "-i", endings, "--json", "--layout", write_layout(tmp_path, retention_interval=interval)
    )
    assert json.loads(result.out)["estimated_prefix_reuse"]["per_request"] == hits


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        (lambda text: text, ["--vllm=0.32.0"], "0.35.0"),
        (lambda text: text, ["--block-size=32"], "--block-size"),
        (lambda text: text.replace("0.35.0", "0.32.0"), [], "but not on 0.32.0"),
        (lambda text: text.replace("-v1", "-v9"), [], "not a kvconform-layout-v1 file"),
        (lambda text: text.replace('"block_size":16', '"block_size":0'), [], "block_size"),
        (lambda text: text[:50], [], "layout.json"),
    ],
    ids=["other release", "other size", "no rules", "other format", "zero", "cut"],
)
def test_a_layout_that_cannot_be_followed_gets_the_cause(cli, tmp_path, endings, change, options, cause):
    path = write_layout(tmp_path)
    path.write_text(change(path.read_text()))
    result = cli("estimate", "-i", endings, "--layout", path, *options)
    assert (result.status, cause in result.err) == (2, True), result.err


def test_a_running_server_with_sliding_window_attention_has_an_estimate_only_with_its_layout(gate, tmp_path):
    write_case(
        tmp_path,
        "chat",
        CHAT,
        model="gptoss",
        source={
            "block_size": 16,
            "requests": [{"input_length": 48, "output_length": 1, "hash_ids": [1, 2, 3]}] * 2,
        },
    )
    settings = {"names": ("gptoss",), "tokenizer": load_tokenizer("gptoss")}

    unknown = gate("-k", "hits_equal or counters_agree", **settings)
    assert (unknown.status, unknown.checks("skipped")) == (0, {"test_hits_equal_the_estimate"}), (
        unknown.output
    )
    assert "Save the output of `kvconform layout --json`, and give it as --vllm-layout" in unknown.output
    assert sum(unknown.record["cases"]["gptoss-trace-chat"]["hits"]["observed"]) > 0

    known = gate("-k", "hits_equal", "--no-skips", "--vllm-layout", write_layout(tmp_path), **settings)
    assert known.status == 0, known.output
    other = write_layout(tmp_path, (KvCacheGroup("full_attention", 48),))
    mismatched = gate("--vllm-layout", other, **settings)
    assert "it has blocks of 48 tokens, but the server has blocks of 16" in mismatched.output
