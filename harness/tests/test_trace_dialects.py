"""Traces as other tools write them, in any container."""

import csv
import gzip
import json
import re
import shutil
import warnings

import pyarrow
import pytest
from pyarrow import parquet

from kvconform import InputError, InputWarning, estimate, load_trace
from kvconform.support.files import zstd
from kvconform.support.yaml_files import read_yaml
from samples import RECORDED, TRICKY, contents, write_rows

READERS = TRICKY / "readers"


def read(path, **options):
    """Load a trace, and return it with the text of its warnings."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        return load_trace(path, **options), " ".join(str(one.message) for one in caught)


@pytest.mark.parametrize(
    ("name", "hits", "arrivals", "warning"),
    [
        ("aliases.jsonl", [0, 1024, 512], [0, 0.4, 0.9], ""),
        ("string-ids.jsonl", [0, 1024, 512], [0, 0.4, 0.9], ""),
        ("mooncake.parquet", [0, 1024, 512], [0, 0.4, 0.9], ""),
        ("delay.jsonl", [0, 1024, 512], [0, 0.4, 0.9], ""),
        ("no-hash-ids.jsonl", [0, 0, 0], [0, 0.4, 0.9], "have no hash ids, so no prefix is shared"),
        ("vidur-lengths.csv", [0, 0, 0], [0, 2.5, 3.25], "have no hash ids, so no prefix is shared"),
        ("vidur-decode-ids.csv", [0, 64], [0, 1], ""),
        ("dynamo-bare.jsonl", [0, 128, 64], [0, 0.4, 0.9], ""),
        ("dynamo-torn", [0, 128, 64], [0, 0.4, 0.9], "still being written"),
        ("weka-absolute.json", [0, 64, 192, 128], [0, 100, 110, 150], ""),
    ],
)
def test_a_tricky_file_gives_its_stated_result(name, hits, arrivals, warning):
    trace, warned = read(READERS / name)
    assert (estimate(trace).per_request, trace.arrivals.tolist()) == (hits, arrivals)
    assert warning in warned if warning else not warned


@pytest.mark.parametrize(
    ("name", "flag", "other_way"),
    [
        ("seconds.jsonl", "--trace-time-unit", "--trace-time-unit=ms"),
        ("delta-turns.jsonl", "--trace-new-turns", "--no-trace-new-turns"),
    ],
)
def test_what_is_ambiguous_is_refused_and_a_converted_trace_never_is(cli, tmp_path, name, flag, other_way):
    refused = cli("estimate", "-i", READERS / name)
    assert (refused.status, flag in refused.err) == (2, True)
    assert cli("convert", "-i", READERS / name, other_way, "-o", tmp_path / "out.jsonl").status == 0
    as_specified = load_trace(READERS / name, time_unit="ms", new_turns=False)
    assert contents(load_trace(tmp_path / "out.jsonl")) == contents(as_specified)


@pytest.mark.parametrize("ticks", [1, 10**3, 10**6, 10**9])
def test_an_epoch_tells_its_own_unit(tmp_path, ticks):
    rows = [
        {"timestamp": (1_790_000_000 + late) * ticks, "input_length": 9, "output_length": 1, "hash_ids": [1]}
        for late in (0, 3)
    ]
    trace, warned = read(write_rows(tmp_path / "t.jsonl", rows))
    assert (trace.arrivals.tolist(), warned) == ([0, 3], "")


def test_a_flag_decides_what_is_ambiguous():
    seconds, warned = read(READERS / "seconds.jsonl", time_unit="s")
    assert (seconds.arrivals.tolist(), warned) == ([0, 1.5, 4.25], "")
    turns, warned = read(READERS / "delta-turns.jsonl", new_turns=True)
    assert (turns.input_lengths.tolist(), warned) == ([1024, 1552, 2080], "")
    assert estimate(turns, block_size=1).per_request == [0, 1024, 1552]


def test_new_turns_of_two_sessions_diverge_where_their_outputs_begin(tmp_path):
    rows = [
        {"timestamp": time, "session_id": name, "input_length": 100, "output_length": 7, "hash_ids": [turn]}
        for time, (name, turn) in enumerate([("a", 1), ("b", 1), ("a", 2), ("b", 2)])
    ]
    trace = load_trace(write_rows(tmp_path / "t.jsonl", rows), new_turns=True)
    assert estimate(trace, block_size=1).per_request == [0, 100, 100, 100]


def test_absent_fields_are_counted_in_a_warning(tmp_path):
    trace, warned = read(write_rows(tmp_path / "t.jsonl", [{"input_length": 9, "hash_ids": [1]}] * 2))
    assert (trace.output_lengths.tolist(), "2 requests state no output" in warned, "no time" in warned) == (
        [128, 128],
        True,
        True,
    )


def test_logs_may_be_packed_or_cut(cli):
    assert (
        json.loads(cli("summarize-log", READERS / "rotated.log.gz").out)["lmcache_connector"]["hit_tokens"]
        == 1280
    )
    cut = cli("summarize-log", READERS / "cut.log")
    assert (json.loads(cut.out)["starts_total"], "half-written" in cut.err) == (1, True)


def as_csv(path, rows, delimiter=",", encoding="utf-8"):
    names = list(dict.fromkeys(name for row in rows for name in row))
    with path.open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, names, delimiter=delimiter)
        writer.writeheader()
        writer.writerows(
            {
                key: json.dumps(value) if isinstance(value, list | dict) else value
                for key, value in row.items()
            }
            for row in rows
        )


def as_lines(rows):
    return "".join(json.dumps(row) + "\r\n" for row in rows).encode("utf-8-sig")


CONTAINERS = {
    "t.csv": as_csv,
    "excel.csv": lambda path, rows: as_csv(path, rows, ";", "utf-8-sig"),
    "t.parquet": lambda path, rows: parquet.write_table(
        pyarrow.Table.from_struct_array(pyarrow.array(rows)), path
    ),
    "t.jsonl.gz": lambda path, rows: path.write_bytes(gzip.compress(as_lines(rows))),
    "t.jsonl.zst": lambda path, rows: path.write_bytes(zstd.compress(as_lines(rows))),
    "array.json": lambda path, rows: path.write_text(json.dumps(rows, indent=1)),
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    "source",
    [
        READERS / "delay.jsonl",
        READERS / "string-ids.jsonl",
        READERS / "weka-absolute.json",
        READERS / "dynamo-bare.jsonl",
        TRICKY / "lookup_hashes_seed-collision.jsonl",
    ],
    ids=lambda path: path.stem,
)
def test_any_format_in_any_container(tmp_path, source, container):
    # Arrow guesses a signed type for a list of numbers.
    lines = re.sub(r"92233720368547758", "1", source.read_text()).splitlines()
    CONTAINERS[container](tmp_path / container, list(map(json.loads, lines)))
    assert contents(load_trace(tmp_path / container)) == contents(load_trace(source))


@pytest.mark.parametrize("container", ["t.parquet", "t.jsonl.zst"])
def test_a_cut_container_is_refused(tmp_path, container):
    CONTAINERS[container](path := tmp_path / container, [{"input_length": 9, "hash_ids": [1]}])
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="truncated or damaged"):
        load_trace(path)


def test_a_trace_that_lies_twice_in_a_folder_is_read_once(tmp_path):
    source = READERS / "aliases.jsonl"
    rows = list(map(json.loads, source.read_text().splitlines()))
    shutil.copy(source, tmp_path)
    for name in ("t.csv", "t.jsonl.gz"):
        CONTAINERS[name](tmp_path / name, rows)
    with pytest.warns(InputWarning, match="the same requests as aliases.jsonl"):
        assert len(load_trace(tmp_path)) == 3
    write_rows(tmp_path / "longer.jsonl", rows + rows[-1:])
    assert len(read(tmp_path)[0]) == 7


def test_two_weka_conversations_that_went_alike_are_both_read(tmp_path):
    for name in ("a.json", "b.json"):
        shutil.copy(READERS / "weka-absolute.json", tmp_path / name)
    assert len(load_trace(tmp_path)) == 8


def test_a_trace_of_hashes_that_also_has_prompts_needs_no_tokenizer(tmp_path):
    (path := tmp_path / "t.csv").write_text("Timestamp,Request tokens,Response tokens,Prompt\n0,9,1,Hello\n")
    assert load_trace(path).input_lengths.tolist() == [9]


def test_a_lookup_logs_kv_size_is_one_ranks(cli):
    options = ["estimate", "-i", RECORDED / "lmcache", "--lmcache=0.5.7", "--lmcache-gib=4", "--json"]
    unstated, four = cli(*options), cli(*options, "--tp=4")
    assert (unstated.status, "Give --tp N" in unstated.err, "--tp" in four.err) == (2, True, False)
    assert json.loads(four.out)["num_chunks"] == json.loads(cli(*options, "--tp=1").out)["num_chunks"] // 4


def test_init_samples_mooncake_fairly(cli, mooncake, tmp_path):
    output = cli("init", tmp_path / "cases", "-i", mooncake).out
    sample = r"(\d+) of 12,031 requests\. Its ideal hit rate is ([\d.]+)%, and the whole trace's is ([\d.]+)%"
    requests, rate, whole = re.search(sample, output).groups()
    assert (int(requests) <= 400, whole, abs(float(rate) - 37.3) < 5) == (True, "37.4", True)
    snapshot = (tmp_path / "cases/__snapshots__/qwen30-trace-own.txt").read_text()
    lengths, hits = (
        [int(found) for found in re.findall(rf" {name}=(\d+)", snapshot)] for name in ("in", "hit")
    )
    assert (len(lengths), f"{100 * sum(hits) / sum(lengths):.1f}") == (int(requests), rate)
    assert "sessions" in read_yaml(tmp_path / "cases/own.yaml")["window"]
