import hashlib
import itertools
import json
import string
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given

import families
from kvconform import InputError, generate_prompts, load_trace
from kvconform.datasets import writing
from kvconform.models.tokenizer import load_tokenizer
from kvconform.prompt_generation.structure import SharingCheck
from kvconform.prompt_generation.text import PromptWriter
from kvconform.prompt_generation.vocabulary import WordVocabulary, safe_vocabulary
from kvconform.traces.generators import chat
from kvconform.traces.trace import build_trace
from samples import RECORDED, TRICKY, common_prefix, trace_of
from strategies import symbolic_prompts, workloads

LETTERS = WordVocabulary([f" {letter}" for letter in string.ascii_letters] + [" long", " longer"], 52, True)
SMALL_DATASET = (
    "gen-dataset",
    "-i",
    TRICKY / "partial-then-full.jsonl",
    "--trace-block-size",
    16,
    "--tokenizer",
    "qwen30",
)
GOOD_TRICKY = sorted(
    set(TRICKY.glob("*.jsonl")) - {TRICKY / "negative-id.jsonl", TRICKY / "wrong-block-count.jsonl"}
)


def words(trace, vocabulary=LETTERS, **options):
    writer = PromptWriter(trace, vocabulary, **options)
    return [writer.text(index).split() for index in range(len(trace))]


def sharing(prompts):
    return [common_prefix(*pair) for pair in itertools.combinations_with_replacement(prompts, 2)]


def stated_sharing(trace):
    paths = [
        np.repeat(trace.path(at), trace.block_size)[:length] for at, length in enumerate(trace.input_lengths)
    ]
    return sharing(paths)


@given(workloads())
def test_every_pair_shares_exactly_what_the_trace_says(workload):
    assert sharing(words(build_trace(workload[1], workload[0]))) == sharing(symbolic_prompts(*workload))


@given(workloads())
def test_earlier_prompts_do_not_depend_on_later_ones(workload):
    size, requests = workload
    half = len(requests) // 2 + 1
    assert words(build_trace(requests[:half], size)) == words(build_trace(requests, size))[:half]


def test_siblings_that_outnumber_the_vocabulary_share_as_little_as_possible():
    vocabulary = WordVocabulary([" a", " b", " c", " four"], 3, True)
    trace = trace_of(8, *[(8, [sibling]) for sibling in range(64)])
    prompts = words(trace, vocabulary)
    for tokens, count in ((1, 4), (2, 16), (3, 64)):
        assert len({tuple(prompt[:tokens]) for prompt in prompts[:count]}) == count
    check, ids = SharingCheck(trace, 4, False), [word.strip().encode() for word in vocabulary.words]
    assert not any(
        check.problem(at, np.array([ids.index(word) for word in prompt])) for at, prompt in enumerate(prompts)
    )


def test_siblings_that_cannot_differ_are_refused():
    with pytest.raises(
        InputError, match="55 different blocks after one prefix, and they cannot all differ within 1 token"
    ):
        words(trace_of(1, *[(1, [sibling]) for sibling in range(55)]))


def test_the_same_seed_gives_the_released_bytes_and_another_gives_others():
    digests = [
        hashlib.sha256("\n".join(generate_prompts(chat(), "qwen30", seed=seed)).encode()).hexdigest()[:16]
        for seed in (0, 1)
    ]
    assert digests == ["5e42ab69c82160e3", "fd5ef3426327cc6d"]


def test_the_vocabulary_has_the_measured_size(qwen):
    assert len(safe_vocabulary(qwen).words) == 41_547


@pytest.mark.parametrize("family", families.NAMES)
def test_prompts_are_exact_by_transformers_own_encoding(family):
    from transformers import AutoTokenizer

    source = families.source(family)
    real = AutoTokenizer.from_pretrained(load_tokenizer(source).folder)
    for trace in [chat(sessions=4), *(load_trace(path, block_size=16) for path in GOOD_TRICKY)]:
        encoded = [real.encode(text, add_special_tokens=False) for text in generate_prompts(trace, source)]
        assert sharing(encoded) == stated_sharing(trace)
        assert not set(real.all_special_ids) & set(itertools.chain(*encoded))


@pytest.mark.parametrize("family", ["llama3", "mistral"])
def test_leaving_a_token_for_the_bos_keeps_lengths_and_block_boundaries(family):
    source, trace = families.source(family), trace_of(16, (40, "abc"), (40, "abd"), (16, "a"), (2, "e"))
    encoded = load_tokenizer(source).encode(list(generate_prompts(trace, source, server_adds_bos=True)), True)
    assert sharing(encoded) == [max(tokens, 1) for tokens in stated_sharing(trace)]
    with pytest.raises(InputError, match="request 0 has 1 token"):
        generate_prompts(trace_of(16, (1, "a")), source, server_adds_bos=True)


def test_leaving_a_token_for_the_bos_is_refused_if_the_tokenizer_adds_none():
    with pytest.raises(InputError, match="adds 0 tokens before"):
        generate_prompts(chat(), "qwen30", server_adds_bos=True)


@pytest.mark.parametrize("family", ["llama3", "mistral"])
def test_the_printed_command_turns_the_bos_off_unless_a_token_was_left_for_it(cli, tmp_path, family):
    command = (
        "gen-dataset",
        "-i",
        TRICKY / "wide-ids.jsonl",
        "--trace-block-size",
        16,
        "-o",
        tmp_path / "d.jsonl",
        "--tokenizer",
        families.source(family),
    )
    assert '{"add_special_tokens":false}' in cli(*command).out
    status, out, _ = cli(*command, "--server-adds-bos")
    assert (status, "add_special_tokens" in out) == (0, False)


def test_a_tokenizer_without_transformers_fast_backend_encodes_the_same(qwen, tmp_path):
    slow, texts = replace(qwen, prepared=tmp_path), list(generate_prompts(chat(sessions=1), "qwen30"))
    assert slow.encode(texts) == qwen.encode(texts)
    assert slow.decode(slow.encode(texts)) == texts


@pytest.mark.parametrize(
    ("format", "row"),
    [
        ("vllm", {"prompt": 32, "output_tokens": 4}),
        ("dynamo", {"timestamp": 1, "input_length": 32, "output_length": 4, "input_text": 32}),
        ("aiperf", {"timestamp": 1, "text_input": 32, "output_length": 4}),
        (
            "guidellm",
            {"prompt": 32, "prompt_tokens_count": 32, "output_tokens_count": 4, "relative_timestamp": 0.001},
        ),
    ],
)
def test_dataset_rows(cli, qwen, tmp_path, format, row):
    path = tmp_path / "my data.jsonl"
    result = cli(*SMALL_DATASET, "-o", path, "--format", format)
    second = json.loads(path.read_text().splitlines()[1])
    counted = {
        key: len(qwen.encode([value])[0]) if isinstance(value, str) else value
        for key, value in second.items()
    }
    assert list(counted.items()) == list(row.items())
    assert "Re-encoded all 3 requests" in result.out
    assert ("Run it with" in result.out) == (format != "dynamo")


def test_the_flags_of_lmcaches_dataset_generator_work(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ("--input", RECORDED / "lmcache", "--tokenizer", "qwen30", "--model", "tiny-model")
    assert "Re-encoded a sample of" in cli("gen-dataset", *flags).out
    whole = [json.loads(line) for line in (tmp_path / "bench_dataset.jsonl").read_text().splitlines()]
    assert (
        "Re-encoded all 150 requests"
        in cli("gen-dataset", *flags, "--max-samples", 150, "--output-len", 7, "--verify", "full").out
    )
    start = [json.loads(line) for line in (tmp_path / "bench_dataset.jsonl").read_text().splitlines()]
    assert {row["output_tokens"] for row in whole} == {128}
    assert start == [row | {"output_tokens": 7} for row in whole[:150]]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text + b" more", "re-encodes to 21 tokens, not 20"),
        (lambda text: b" ".join([b"", *text.split()[::-1]]), "request 1 shares nothing"),
    ],
)
def test_a_dataset_that_is_not_exact_is_not_written(cli, tmp_path, monkeypatch, damage, cause):
    text = PromptWriter.text
    monkeypatch.setattr(PromptWriter, "text", lambda self, index: damage(text(self, index)))
    (output := tmp_path / "d.jsonl").write_text("previous")
    result = cli(*SMALL_DATASET, "-o", output)
    assert (result.status, cause in result.err) == (1, True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["previous"]


def test_a_sample_spans_the_trace_within_its_budget():
    trace = trace_of(512, *[(5000, [])] * 1000)
    sample = writing.sample_request_indices(trace)
    assert (sample[0], sample[-1], len(sample)) == (0, 999, 20)
    assert max(np.diff(sample)) < 130


@pytest.mark.parametrize("family", families.NAMES)
def test_the_start_of_mooncake_is_exact(cli, mooncake, tmp_path, family):
    result = cli(
        "gen-dataset",
        "-i",
        mooncake,
        "-n",
        40,
        "--tokenizer",
        families.source(family),
        "--verify",
        "full",
        "-o",
        tmp_path / "d",
    )
    assert "Re-encoded all 40 requests: each is exact in length and sharing." in result.out
