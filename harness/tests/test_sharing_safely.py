"""Nothing private gets into what is meant to be shared, and no file of the user's is overwritten."""

import json
import shlex

import pytest

from kvconform.cases.loading import load_cases
from kvconform.cases.shrunk_files import ShrunkCase, write_shrunk_case
from kvconform.flags.masking import MASK, mask_flag, mask_server_message, mask_settings
from kvconform.flags.parsing import Flag, parse_flags
from kvconform.gating.command import gate_command, mask_private_values
from kvconform.reports.model import Confirmation, Report
from samples import CHAT, profile_with, trace_of, write_case

PRIVATE = [
    ("--model-loader-extra-config", '{"s3_access_key_id": "AKIAPRIVATE", "concurrency": 8}', "AKIAPRIVATE"),
    ("--otlp-traces-endpoint", "collector.corp.example:4317", "collector"),
    ("--otlp-traces-endpoint", "collector", "collector"),
    ("--a-flag-of-next-year", "hunter2", "hunter2"),
    ("--additional-config", '{"peers": {"10.1.2.3": 1}}', "10.1.2.3"),
    ("--additional-config", '{"tags": ["project-x"]}', "project-x"),
    ("--additional-config.owner", "project-x", "project-x"),
    ("--api-key", "90210555", "90210555"),
    ("--additional-config", '{"account_id": 90210555}', "90210555"),
    ("--kv-cache-dtype", "fp8,host.example", "host.example"),
]


@pytest.fixture
def write_smallest(tmp_path):
    def write(*arguments, model="qwen30"):
        (case,) = load_cases([write_case(tmp_path, "c", CHAT, model=model, engine={"args": arguments})])
        shrunk = ShrunkCase(trace_of(16, (20, [1, 2])), case.deployment)
        return write_shrunk_case(tmp_path / "out", shrunk, case, "It differs.", None)

    return write


@pytest.mark.parametrize(("name", "value", "private"), PRIVATE)
def test_free_text_is_in_no_record_case_or_quotation(write_smallest, name, value, private):
    flag = Flag(name, (value,))
    assert private not in " ".join(mask_flag(flag).words)
    assert private not in mask_server_message(f"ValueError: cannot use {value} here", [flag])
    smallest = write_smallest(f"{name}={value}", "--max-num-seqs=8").read_text()
    assert (private in smallest, "--max-num-seqs=8" in smallest, flag.setting in smallest) == (
        False,
        True,
        True,
    )


def test_numbers_and_vllms_own_words_are_kept():
    flags = parse_flags(
        "--kv-cache-dtype fp8_e5m2 --max-model-len 32k --watermark 0.9 --tool-call-parser hermes "
        '--max-num-batched-tokens 2048 -sc \'{"method":"mtp","num_speculative_tokens":2}\'',
        None,
    )
    assert tuple(map(mask_flag, flags)) == flags
    settings = {
        "cache.new_mode": "lazy",
        "cache.new_name": "private",
        "cache.block_size": 16,
        "cache.on": True,
    }
    assert mask_settings(settings, {"lazy"}) == settings | {"cache.new_name": MASK}


def test_a_quotation_has_no_path_address_or_prompt_and_is_short():
    words = "at /srv/models/x or http://db.example/a, 10.0.0.7:80, on [11, 12, 13, 14, 15]\nmore"
    assert mask_server_message(words, ()) == f"at {MASK} or {MASK}, {MASK}, on {MASK}"
    assert len(mask_server_message("word " * 10_000, ())) < 310


def test_a_smallest_case_is_replaced_until_it_is_edited(write_smallest):
    first = write_smallest()
    assert write_smallest("--seed=1") == first
    for edited in (first.read_text() + "seed: 3\n", first.read_text().replace("20", "21", 1), "mine"):
        first.write_text(edited)
        assert (write_smallest().name, first.read_text()) == ("qwen30-trace-c.2.min.yaml", edited)


def test_a_profile_beside_it_is_not_replaced_either(write_smallest, tmp_path):
    (tmp_path / "out").mkdir()
    (theirs := tmp_path / "out/own.profile.yaml").write_text("mine")
    (case,) = load_cases([write_smallest(model=profile_with(tmp_path, "gpt-oss-20b"))])
    assert (theirs.read_text(), case.profile.name) == ("mine", "own")


def test_the_stored_command_lacks_what_only_the_terminal_may_show():
    words = ["staging:8000", "0.36.0", "-k", "a or b", "--cases", "/home/me/cases", "--policy=cases/p.yaml"]
    words += ["--vllm-arg=--hf-token", "--vllm-arg=s3cret", f"--new-arg=--x={json.dumps({'url': 's3cret'})}"]
    words += ["--old-arg=--token s3cret", "--new-arg=--block-size=16"]
    report = Report("", False, [], findings=[Confirmation(gate_command(words, {}))])
    (stored,) = map(str, mask_private_values(report, ["staging:8000"]).findings)
    assert [part for part in ("s3cret", "staging", "/home") if part in stored] == []
    assert {"a or b", "--policy=cases/p.yaml", "--new-arg=--block-size=16"} <= set(shlex.split(stored))
