import csv
import gzip
import json

import pytest

from kvconform import InputError, InputWarning, estimate, load_trace
from kvconform.support import limits
from samples import TRICKY, contents, trace_of, write_rows

HEADER = "arrived_at,num_prefill_tokens,num_decode_tokens,session_id,block_hash_ids"
FRONTIER = f"{HEADER}\n0.5,40,2,7,11|22\n1.25,512,3,7,{'|'.join(['11', '22'] + ['5'] * 30)}\n2,9,1,8,\n"
MOONCAKE = [
    {"timestamp": 0, "input_length": 512, "output_length": 4, "hash_ids": [1]},
    {"timestamp": 1500, "input_length": 600, "output_length": 5, "hash_ids": [1, 2]},
]
JSONL = "".join(json.dumps(row) + "\n" for row in MOONCAKE)


def lookup(time, hashes, model="m"):
    return {
        "timestamp": time,
        "model_name": model,
        "chunk_size": 4,
        "seq_len": 4 * len(hashes) + 1,
        "chunk_hashes": hashes,
    }


def load_text(tmp_path, text, name="trace.txt", **options):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_trace(tmp_path / name, **options)


def test_mooncake_rows(tmp_path):
    assert contents(load_text(tmp_path, JSONL)) == (512, [0, 1.5], [512, 600], [4, 5], [0, 0], [0, 0, 1])


def test_frontier_rows(tmp_path):
    trace = load_text(tmp_path, FRONTIER)
    assert contents(trace)[:5] == (16, [0.5, 1.25, 2], [40, 512, 9], [2, 3, 1], [0, 0, 1])
    assert estimate(trace).per_request == [0, 32, 0]


CSV_SAVES = {
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n,,,,\n"),
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "title": lambda text: "Our trace, March\n\n" + text,
    "header case": lambda text: text.replace(HEADER, HEADER.replace("_", " ").title()),
    "floats": lambda text: text.replace(",512,", ",512.0,").replace("1.25,512.0,3,7", "1.25,512.0,3,7.0"),
    "extra column": lambda text: text.replace("\n", ",note\n"),
    "reordered": lambda text: "".join(",".join(line.split(",")[::-1]) + "\n" for line in text.splitlines()),
    "bracketed ids": lambda text: text.replace("11|22\n", '"[11, 22]"\n'),
    "trailing bar": lambda text: text.replace("8,\n", "8,|\n"),
    "no final newline": str.rstrip,
}
JSON_SAVES = {
    **{name: CSV_SAVES[name] for name in ("bom", "crlf", "no final newline")},
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "floats": lambda text: text.replace("512", "512.0").replace("[1]", "[1.0]"),
    "key case": str.upper,
    "out of order": lambda text: "".join(text.splitlines(keepends=True)[::-1]),
    "array": lambda _: json.dumps(MOONCAKE, indent=2),
}


@pytest.mark.parametrize(
    ("clean", "save"),
    [pytest.param(FRONTIER, save, id=f"csv {name}") for name, save in CSV_SAVES.items()]
    + [pytest.param(JSONL, save, id=f"jsonl {name}") for name, save in JSON_SAVES.items()],
)
def test_a_file_as_people_save_it_gives_the_clean_result(tmp_path, clean, save):
    assert save(clean) != clean
    assert contents(load_text(tmp_path, save(clean))) == contents(load_text(tmp_path, clean))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (JSONL[:-20], "line 2: truncated or damaged JSON"),
        (JSONL.replace("600", "600.5"), "line 2: input_length 600.5 is not a whole number"),
        (JSONL.replace("600", "true"), "line 2: input_length True is not a whole number"),
        (JSONL.replace("1500", "NaN"), "line 2: timestamp nan is not a finite time"),
        (JSONL.replace("1500", "1798198829000"), "line 2: .* Epoch and relative times cannot be mixed"),
        (JSONL.replace("[1]", "[1e19]"), "line 1: .* has lost digits"),
        (JSONL.replace("input_length", "inputs"), "line 1: input_length is missing"),
        (JSONL.replace("512", "64").replace("[1]", "[1, 2, 3, 4]"), "line 1: .* --trace-block-size 16"),
        (JSONL.replace("600", "99999999999"), "line 2: .* over the limit"),
        (JSONL + "[" * 100_000 + "\n", "line 3: nested past the limit"),
        (JSONL.encode("utf-16"), "not UTF-8"),
        (FRONTIER.replace(",40,", ",1.000,"), "line 2: .* may be a fraction or thousands"),
        (FRONTIER.replace("11|22\n", "11,22\n"), "line 2: 6 cells under 5 headings"),
        (FRONTIER.replace("11|22\n", "1.1E+18|22\n"), "line 2: .* is not a whole number"),
        (FRONTIER.replace("session_id", "arrived_at"), "appears twice"),
        (FRONTIER.replace("11|22\n", "\n"), "line 2: .* the ids are missing or empty"),
        ("a,b\n1,2\n", "no known CSV header"),
        ('{"a": 1}\n', "no known trace format has the fields a"),
        ("", "no requests"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) and "\n" not in value else "",
)
def test_bad_input_names_the_file_the_place_and_the_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=rf"trace\.txt.*{cause}"):
        load_text(tmp_path, text)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("wrong-block-count", "line 2: 70 tokens need 5 ids"), ("negative-id", "line 1: hash_ids: the id -2")],
)
def test_tricky_refusals_exit_2_with_one_line(cli, name, cause):
    status, out, err = cli("estimate", "-i", TRICKY / f"{name}.jsonl", "--trace-block-size", 16)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert f"{name}.jsonl, {cause}" in err


def test_a_line_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "LINE_CHARACTERS", 50)
    with pytest.raises(InputError, match="line 1: over the limit of 50 characters"):
        load_text(tmp_path, JSONL)


def test_gzip_is_read_and_a_cut_one_refused(tmp_path):
    packed = gzip.compress(JSONL.encode())
    assert contents(load_text(tmp_path, packed, "t.jsonl.gz")) == contents(load_text(tmp_path, JSONL))
    with pytest.raises(InputError, match="truncated or damaged gzip"):
        load_text(tmp_path, packed[:-12], "t.jsonl.gz")


def test_lookup_logs_are_filtered_then_sorted_then_cut(tmp_path):
    write_rows(
        tmp_path / "lookup_hashes_1.jsonl", [lookup(1.8e9 + 3, ["a", "b"]), lookup(1.8e9, ["z"], "other")]
    )
    write_rows(tmp_path / "lookup_hashes_2.jsonl", [lookup(1.8e9 + 9, ["c"]), lookup(1.8e9 + 1, ["a"])])
    (tmp_path / "notes.json").write_text("[]")
    trace = load_trace([tmp_path, tmp_path / "lookup_hashes_1.jsonl"], model="m", max_requests=2)
    assert contents(trace) == (4, [0, 2], [5, 9], [128, 128], [0, 0], [0, 1, 0, 2, 3])
    with pytest.raises(InputError, match="Models there: m, other"):
        load_trace(tmp_path, model="M")


def test_only_the_last_line_of_a_live_log_may_be_half_written(tmp_path):
    line = json.dumps(lookup(1, ["a"])) + "\n"
    with pytest.warns(InputWarning, match="line 2: dropped this half-written"):
        assert len(load_text(tmp_path, line + line[:30])) == 1
    damaged = line + line[:30] + "\n" + line
    with pytest.raises(InputError, match="line 2"):
        load_text(tmp_path, damaged)
    with pytest.warns(InputWarning, match=r"skipped 1 bad row\."):
        assert len(load_text(tmp_path, damaged, skip_bad_rows=True)) == 2


def test_bailian_links_turns_and_chains_content_ids(tmp_path):
    turns = [(5, -1, [1, 2]), (6, -1, [3, 2]), (7, 5, [1, 2]), (8, 7, [1, 9])]
    rows = [
        {
            "chat_id": chat,
            "parent_chat_id": parent,
            "timestamp": chat / 2,
            "input_length": 32,
            "output_length": 1,
            "hash_ids": ids,
        }
        for chat, parent, ids in turns
    ]
    trace = load_trace(write_rows(tmp_path / "b.jsonl", rows))
    assert (trace.arrivals.tolist(), trace.sessions.tolist()) == ([2.5, 3, 3.5, 4], [0, 1, 0, 0])
    assert estimate(trace).per_request == [0, 0, 32, 16]


@pytest.mark.parametrize(("scope", "second_files_hit"), [("local", 0), ("global", 64)])
def test_weka_scopes_ids_and_times_sub_agents(tmp_path, scope, second_files_hit):
    turn = {"t": 1, "in": 70, "out": 3, "hash_ids": [1]}
    agent = {"type": "subagent", "t": 10, "requests": [turn | {"t": 2, "out": 0}]}
    for name, requests in (("a", [turn, agent]), ("b", [turn | {"t": 5}])):
        document = {"block_size": 64, "hash_id_scope": scope, "requests": requests}
        (tmp_path / f"{name}.json").write_text(json.dumps(document, indent=1 if name == "a" else None))
    with pytest.warns(InputWarning, match="1 request has no output"):
        trace = load_trace(tmp_path)
    assert contents(trace)[:5] == (64, [1, 5, 12], [70] * 3, [3, 3, 1], [0, 1, 2])
    assert estimate(trace).per_request == [0, second_files_hit, 64]


def test_weka_nesting_has_a_limit(tmp_path):
    agent = {"requests": []}
    for _ in range(limits.NESTING + 2):
        agent = {"block_size": 64, "requests": [agent | {"type": "subagent", "t": 0}]}
    with pytest.raises(InputError, match="nested past the limit"):
        load_text(tmp_path, json.dumps(agent))


def test_dynamo_takes_request_ends_at_the_time_they_were_received(tmp_path):
    def end(received, hashes):
        replay = {"trace_block_size": 16, "input_length": 20, "input_sequence_hashes": hashes}
        request = {"request_received_ms": 1779163048000 + received, "output_tokens": 3, "replay": replay}
        return {"event": {"event_type": "request_end", "request": request}}

    rows = [end(250, [2**64 - 1, 4]), {"event": {"event_type": "tool_start"}}, end(0, [2**64 - 1, 5])]
    assert contents(load_trace(write_rows(tmp_path / "d.jsonl", rows))) == (
        16,
        [0, 0.25],
        [20, 20],
        [3, 3],
        [0, 0],
        [0, 1, 0, 2],
    )


@pytest.mark.parametrize(
    "text",
    [
        "Timestamp,Model,Request tokens,Response tokens\n0,ChatGPT,700,9\n1,ChatGPT,0,0\n1.5,ChatGPT,700,8\n",
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.6805900,700,9\n"
        "2023-11-16 18:15:47,0,0\n2023-11-16 19:15:48.1805900+01:00,700,8\n",
    ],
    ids=["burstgpt", "azure"],
)
def test_lengths_only_traces_share_nothing(tmp_path, text):
    with pytest.warns(InputWarning, match="dropped 1 request with an empty prompt"):
        assert contents(load_text(tmp_path, text)) == (
            512,
            [0, 1.5],
            [700, 700],
            [9, 8],
            [0, 1],
            [0, 1, 2, 3],
        )


def test_a_named_format_wins_and_mixed_formats_are_refused(tmp_path):
    rows = [row | {"chat_id": 1, "parent_chat_id": -1} for row in MOONCAKE]
    assert load_trace(write_rows(tmp_path / "a.jsonl", rows), format="mooncake").block_size == 512
    write_rows(tmp_path / "a.jsonl", MOONCAKE)
    (tmp_path / "b.csv").write_text(FRONTIER)
    with pytest.raises(InputError, match="a frontier trace, unlike the files before it"):
        load_trace(tmp_path)


def test_sessions_follow_extended_prompts_and_not_a_shared_preamble():
    trace = trace_of(4, (13, "sabx"), (13, "scdy"), (20, "sabef"), (9, "sgz"), (16, "scdh"))
    assert trace.sessions.tolist() == [0, 1, 0, 2, 1]


@pytest.mark.filterwarnings("ignore::kvconform.InputWarning")
@pytest.mark.parametrize(
    ("name", "requests"), [("mooncake", 12_031), ("weka", 41), ("dynamo", 17), ("frontier", 2)]
)
def test_public_traces_load(mooncake, name, requests):
    if not (folder := mooncake.parents[1] / name).is_dir():
        pytest.skip(f"no {name} folder is beside the Mooncake trace's")
    assert len(load_trace(folder)) == requests


@pytest.mark.parametrize("other", ["007", "07", "+7", "7.0.0", "\u0667"])
@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_ids_that_are_other_text_are_other_blocks(tmp_path, suffix, other):
    names, path = ["7", other, other, "7.0"], tmp_path / f"trace.{suffix}"
    if suffix == "csv":
        rows = "".join(f"{at},512,1,{name}\n" for at, name in enumerate(names))
        path.write_text(f"timestamp,input_length,output_length,hash_ids\n{rows}")
    else:
        write_rows(
            path,
            [{"timestamp": 0, "input_length": 512, "output_length": 1, "hash_ids": [name]} for name in names],
        )
    assert estimate(load_trace(path)).per_request == [0, 0, 512, 512]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("heading", ["cost (in, out)", "tags (a,b,c,d,e)", "x;y;z;w;v"])
def test_a_heading_that_holds_another_separator_does_not_change_the_dialect(tmp_path, delimiter, heading):
    with (tmp_path / "t.csv").open("w") as file:
        rows = [["Timestamp", "Request tokens", "Response tokens", heading], [0, 40, 5]]
        csv.writer(file, delimiter=delimiter).writerows(rows)
    assert load_trace(tmp_path / "t.csv").input_lengths.tolist() == [40]
