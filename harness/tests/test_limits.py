"""Input at and past the limits. benchmarks/limits.py measures what it costs."""

import json
import re
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import families
from kvconform import InputError, load_trace
from kvconform.cases.downloads import TraceAccess
from kvconform.cases.loading import load_cases
from kvconform.cases.workload import load_workload
from kvconform.models import tokenizer as tokenizers
from kvconform.support import limits
from samples import CHAT, CHECKOUT, CHURN, TRICKY, contents, write_case, write_rows

TOO_MANY_VALUES = "the YAML expands past the limit of 500,000 values"


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_merge_keys_are_measured_before_they_are_expanded(cli, tmp_path):
    status, _, err = cli("materialize", "case", TRICKY / "merge-keys.yaml", "--output-root", tmp_path)
    assert (status, TOO_MANY_VALUES in err) == (2, True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: [" + "1," * 520_000 + "]", TOO_MANY_VALUES),
        ("a: &a [*a]", TOO_MANY_VALUES),
        ("a: " + "[" * 40 + "]" * 40, "its depth is past"),
        ("a: " + "[" * 500_000, "its depth is past"),
    ],
    ids=["values", "endless", "deep", "very deep"],
)
def test_yaml_past_a_limit_is_refused(tmp_path, text, cause):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(InputError, match=cause):
        load_cases([tmp_path / "c.yaml"])


def test_a_wide_header_is_read_and_a_wider_one_refused(tmp_path):
    def load(columns):
        header = "Timestamp,Request tokens,Response tokens" + "".join(f",c{n}" for n in range(columns))
        (tmp_path / "t.csv").write_text(f"{header}\n0,5,5\n")
        return load_trace(tmp_path / "t.csv")

    assert len(load(100_000)) == 1
    with pytest.raises(InputError, match=r"over the limit of .* columns"):
        load(limits.CSV_COLUMNS)


def test_long_lines_are_held_one_at_a_time(tmp_path):
    row = {"timestamp": 0, "input_length": 9, "output_length": 1, "hash_ids": [1], "note": "x" * 2**20}
    path = write_rows(tmp_path / "t.jsonl", [row] * 30)
    assert peak_bytes(lambda: load_trace(path)) < 10 * 2**20


@pytest.mark.parametrize("how", ["-n", "window"])
def test_the_start_of_a_trace_is_read_without_holding_the_rest(tmp_path, how):
    path = tmp_path / "t.csv"
    path.write_text(
        "Timestamp,Request tokens,Response tokens\n" + "".join(f"{n},5,5\n" for n in range(20_000))
    )
    (case,) = load_cases(
        [write_case(tmp_path, "c", CHAT, source={"file": str(path)}, window={"requests": 9})]
    )
    read = {
        "-n": lambda: load_trace(path, max_requests=9),
        "window": lambda: load_workload(case, TraceAccess()),
    }
    assert peak_bytes(read[how]) < 2**20


@pytest.mark.parametrize("last_row", [{}, {"session_id": 1}], ids=["inferred", "stated late"])
def test_a_window_has_the_sessions_of_the_whole_trace(tmp_path, last_row):
    rows = [json.loads(line) for line in CHURN.read_text().splitlines()]
    path = write_rows(tmp_path / "t.jsonl", [*rows, rows[-1] | last_row])
    window = {"skip": 5, "requests": 80}
    (case,) = load_cases(
        [write_case(tmp_path, "c", CHAT, source={"file": str(path), "block_size": 16}, window=window)]
    )
    whole = load_trace(path, block_size=16).select(np.arange(5, 85))
    assert contents(load_workload(case, TraceAccess()).trace) == contents(whole)


@pytest.mark.parametrize("family", families.NAMES)
@pytest.mark.parametrize("special", [False, True])
def test_a_text_encoded_in_pieces_has_the_tokens_of_the_whole(monkeypatch, family, special):
    tokenizer = tokenizers.load_tokenizer(families.source(family))
    text = (CHECKOUT / "docs/guides/datasets.md").read_text() + " 漢字 café 🙂" * 300
    for name, size in (("_BATCH_CHARACTERS", 999), ("_PIECE_CHARACTERS", 257), ("_PIECE_TOKENS", 7)):
        monkeypatch.setattr(tokenizers, name, size)
    texts = ["a", text, "b c"]
    assert [one.tolist() for one in tokenizer.encode_all(texts, special)] == tokenizer.encode(texts, special)
    words = tokenizer.encode(["some plain words " * 20])
    assert [tokenizer.text_of(np.array(words[0]))] == tokenizer.decode(words)


@pytest.mark.parametrize(
    "arguments",
    [
        ("estimate", "-i", "~nouser/t.jsonl"),
        ("summarize-log", "~nouser/log"),
        ("profile", "~nouser/model"),
        (
            "estimate",
            "-i",
            CHURN,
            "--trace-block-size=16",
            "--lmcache=0.5.7",
            "--lmcache-gib=1e308",
            "--profile=qwen30",
        ),
        ("estimate", "-i", "x" * 5000),
        ("verify", "x" * 5000),
    ],
    ids=lambda arguments: arguments[0],
)
def test_an_impossible_argument_gets_a_message(cli, arguments):
    status, out, err = cli(*arguments)
    assert (status, out, "error" in err) == (2, "", True)


def test_a_missing_user_in_a_case_file_gets_a_message(cli, tmp_path):
    case = write_case(tmp_path, "c", CHAT, source={"file": "~nouser/t.jsonl"})
    assert "no such user" in cli("materialize", "case", case, "--output-root", tmp_path / "out").err


@pytest.mark.parametrize(
    "command",
    [("gate", "0.35.0", "0.36.0"), ("simulate", "--vllm=0.36.0"), ("test",)],
    ids=lambda command: command[0],
)
def test_a_timeout_that_is_no_number_gets_a_message_without_a_function_name(tmp_path, command):
    """argparse reports a bare ValueError as "invalid <function name> value"."""
    done = subprocess.run(
        [sys.executable, "-m", "kvconform", *command, "--engine-timeout", "abc"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    output = done.stdout + done.stderr
    assert done.returncode == 2, output
    assert "--engine-timeout: must be a number from 0 to 1,000,000, not abc" in output
    assert not re.search(r"invalid \w+ value|_number", output), output
