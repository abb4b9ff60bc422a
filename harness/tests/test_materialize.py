import json
import os
import resource
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from kvconform import load_trace
from kvconform.cases.folder import DATASET, SUMMARY
from kvconform.cases.rows import CaseRow
from kvconform.datasets.formats import DATASET_FORMATS
from kvconform.support.files import file_sha256
from samples import CHAT, CHURN, RECORDED, TRICKY, write_case

REFERENCE = RECORDED / "case-v1"
FIXED = {
    "model": "qwen30",
    "input-tokens": 48,
    "output-tokens": 16,
    "requests": 5,
    "per-gpu-rate": 1.5,
    "tp": 2,
}


def fixed(root, **changes):
    options = FIXED | {name.replace("_", "-"): value for name, value in changes.items()}
    return (
        "materialize",
        "fixed",
        *(f"--{name}={value}" for name, value in options.items()),
        "--output-root",
        root,
    )


def paired(root, base=REFERENCE / "trace" / "base"):
    files = ("--base-public", base / "frontier.csv", "--base-private", base / "real_requests.jsonl")
    return ("materialize", "trace", *files, "--output-tokens", 128, "--tp", 4, "--output-root", root)


def files_in(root):
    found = (path for path in root.rglob("*") if path.is_file() and path.parent.name != "base")
    return {
        str(path.relative_to(root)): path.read_bytes().replace(str(root).encode(), b"<root>")
        for path in found
    }


@pytest.mark.parametrize(("kind", "command"), [("fixed", fixed), ("trace", paired)])
def test_reference_outputs_come_out_byte_for_byte_and_verify_after_a_move(cli, tmp_path, kind, command):
    result = cli(*command(tmp_path / "out"))
    assert files_in(tmp_path / "out") == files_in(REFERENCE / kind)
    assert [json.loads(line) for line in result.out.splitlines()] == [
        json.loads((tmp_path / "out/public/manifest.json").read_text())
    ]
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert cli("verify", moved).status == 0
    csv = moved / "public/frontier.csv"
    csv.write_text(csv.read_text().replace(",2,", ",3,"))
    assert (cli("verify", moved).status, cli("verify", moved / "public").status) == (1, 2)


@pytest.mark.parametrize(
    "name", ["public/frontier.csv", "public/manifest.json", "private/real_requests.jsonl"]
)
@pytest.mark.parametrize(
    "damage",
    [Path.unlink, lambda path: os.truncate(path, 150), lambda path: path.write_bytes(b"\xff[]\n")],
    ids=["gone", "cut", "garbage"],
)
def test_verify_fails_plainly_on_a_damaged_file(cli, tmp_path, name, damage):
    cli(*paired(tmp_path))
    damage(tmp_path / name)
    status, out, _ = cli("verify", tmp_path)
    assert (status, name in out) == (1, True)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"input_tokens": 0}, "--input-tokens"),
        ({"tp": -1}, "--tp"),
        ({"per_gpu_rate": "nan"}, "finite and positive"),
        ({"per_gpu_rate": 1e-320}, "not finite"),
        ({"input_tokens": 40945}, "over the model's length of 40960"),
        ({"max_model_len": 63}, "over the model's length of 63"),
        ({"requests": 151643}, "151644 non-special tokens"),
    ],
)
def test_fixed_refusals(cli, tmp_path, changes, cause):
    status, _, err = cli(*fixed(tmp_path / "out", **changes))
    assert (status, cause in err, list(tmp_path.iterdir())) == (2, True, [])


@pytest.mark.parametrize(
    ("name", "edit", "cause"),
    [
        ("frontier.csv", lambda text: text.splitlines()[0], "no rows"),
        ("frontier.csv", lambda text: text.rsplit("\n", 2)[0], "has 7 rows"),
        (
            "frontier.csv",
            lambda text: text.replace("103|104\n", "103\n", 1),
            "line 3: 35 tokens have 2 complete blocks",
        ),
        ("frontier.csv", lambda text: text.replace(",42,", ",43,"), "line 1: input_length is 42, but 43"),
        ("frontier.csv", lambda text: text.replace("1.633000", "1.633001"), "line 1: arrived_at is 1.633"),
        ("frontier.csv", lambda text: text.replace(",52,0,", ",52,5,"), "line 1: session_id is 0, but 5"),
        ("real_requests.jsonl", lambda text: text[:-9], "line 8: truncated"),
        ("real_requests.jsonl", lambda text: text.replace('"prompt"', '"text"'), "prompt is missing"),
        ("real_requests.jsonl", lambda text: text.replace('"prompt":', '"prompt":[1.5],"was":'), "neither"),
        ("real_requests.jsonl", lambda text: text.replace('"prompt":', '"prompt":"","was":'), "or empty"),
    ],
)
def test_base_pair_refusals(cli, tmp_path, name, edit, cause):
    base = shutil.copytree(REFERENCE / "trace" / "base", tmp_path / "base")
    (base / name).write_text(edit((base / name).read_text()))
    status, _, err = cli(*paired(tmp_path / "out", base))
    assert (status, (tmp_path / "out").exists()) == (2, False)
    assert cause in err


def test_a_base_pair_that_goes_back_in_time_is_refused(cli, tmp_path):
    base = shutil.copytree(REFERENCE / "trace" / "base", tmp_path / "base")
    for name, start in (("frontier.csv", 1), ("real_requests.jsonl", 0)):
        lines = (base / name).read_text().splitlines(keepends=True)
        (base / name).write_text("".join(lines[:start] + lines[start:][::-1]))
    status, _, err = cli(*paired(tmp_path / "out", base))
    assert (status, "Sort both files by time" in err) == (2, True)


def test_a_rate_window_that_gives_no_finite_rate_is_refused(cli, tmp_path):
    assert cli(*paired(tmp_path), "--rate-window-s", "1e-320").status == 2


def in_summary(change):
    def damage(root):
        summary = json.loads((root / SUMMARY).read_text())
        change(summary, summary["estimated_prefix_reuse"])
        (root / SUMMARY).write_text(json.dumps(summary))

    return damage


def junk_dataset(stated):
    def damage(root):
        (root / DATASET).write_text('{"prompt": "junk", "output_tokens": 1}\n')
        in_summary(lambda summary, _: summary.update(dataset_sha256=file_sha256(root / DATASET)))(root)
        if not stated:
            (root / SUMMARY).unlink()

    return damage


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (in_summary(lambda _, reuse: reuse.update(hit_tokens=1)), "its hit_tokens"),
        (in_summary(lambda _, reuse: reuse.update(prompt_tokens=1)), "its prompt_tokens"),
        (in_summary(lambda _, reuse: reuse["per_request"].reverse()), "its per_request"),
        (
            in_summary(lambda summary, _: summary.update(rate_window_s=None)),
            "does not match the manifest, which describes a trace case",
        ),
        (in_summary(lambda summary, _: summary.update(dataset_sha256=None)), "states its hash"),
        (junk_dataset(stated=False), "states its hash"),
        (junk_dataset(stated=True), "has 1 row, not"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_verify_checks_the_summary_and_the_dataset_against_the_rows(cli, tmp_path, damage, cause):
    root = tmp_path / "out"
    cli("materialize", "case", write_case(tmp_path, "c", CHAT, dataset="vllm"), "--output-root", root)
    assert cli("verify", root).status == 0
    damage(root)
    status, out, _ = cli("verify", root)
    assert (status, cause in out) == (1, True)


@pytest.mark.parametrize("name", DATASET_FORMATS)
def test_a_dataset_is_checked_independently_of_its_writer(cli, tmp_path, monkeypatch, name):
    command = (
        "materialize",
        "case",
        write_case(tmp_path, "c", CHAT, dataset=name),
        "--output-root",
        tmp_path,
    )
    assert (cli(*command).status, cli("verify", tmp_path).status) == (0, 0)
    right = DATASET_FORMATS[name]
    wrong = replace(right, fields=lambda arrival, length, output: right.fields(arrival, length, output + 1))
    monkeypatch.setitem(DATASET_FORMATS, name, wrong)
    cli(*command)
    assert "row 0 of the dataset differs from request 0 in output_" in cli("verify", tmp_path).out


def test_the_rate_window_can_be_given(cli, tmp_path):
    assert json.loads(cli(*paired(tmp_path), "--rate-window-s", 16).out)["global_offered_request_rate"] == 2


def test_hash_traces_get_the_bar_that_frontier_needs_and_base_pairs_a_warning(cli, tmp_path):
    path = write_case(tmp_path, "c", CHAT, source={"file": str(TRICKY / "one-token.jsonl"), "block_size": 16})
    cli("materialize", "case", path, "--output-root", tmp_path / "a")
    csv = tmp_path / "a/public/frontier.csv"
    assert [line.rpartition(",")[2] for line in csv.read_text().splitlines()[1:]] == ["|", "|", "0|"]
    assert load_trace(csv).input_lengths.tolist() == [1, 1, 17]
    shutil.copy(csv, tmp_path / "a/private")
    warning = cli(*paired(tmp_path / "b", tmp_path / "a/private")).err
    assert "the Frontier simulator fails on an empty id cell" in warning
    assert (tmp_path / "b/public/frontier.csv").read_text().endswith(",0\n")


def test_a_matrix_gets_a_folder_for_each_id(cli, tmp_path):
    cli(
        "materialize",
        "case",
        write_case(tmp_path, "c", CHAT, matrix={"tp": [1, 2]}),
        "--output-root",
        tmp_path / "out",
    )
    assert [cli("verify", tmp_path / "out" / f"qwen30-trace-c-tp{tp}").status for tp in (1, 2)] == [0, 0]
    assert cli("verify", tmp_path / "out").status == 0
    for path in (tmp_path / "out/qwen30-trace-c-tp1").glob("*/*"):
        path.unlink()
    assert cli("verify", tmp_path / "out").status == 1


def test_replacing_a_folder_drops_kvconforms_stale_files_and_keeps_the_users_files(cli, tmp_path):
    root = tmp_path / "out"
    cli("materialize", "case", write_case(tmp_path, "c", CHAT, dataset="vllm"), "--output-root", root)
    (root / "private/results.txt").write_bytes(b"mine")
    cli(*fixed(root))
    assert files_in(root) == files_in(REFERENCE / "fixed") | {"private/results.txt": b"mine"}


@pytest.mark.parametrize("moment", ["writing", *range(6)])
def test_ctrl_c_at_any_moment_leaves_the_previous_folder(cli, tmp_path, monkeypatch, moment):
    cli(*fixed(tmp_path))
    before, calls, replace = files_in(tmp_path), [], Path.replace

    def interrupt(*_):
        raise KeyboardInterrupt

    def replace_then_interrupt(source, target):
        calls.append(replace(source, target))
        if len(calls) - 1 == moment:
            interrupt()

    monkeypatch.setattr(Path, "replace", replace_then_interrupt)
    if moment == "writing":
        monkeypatch.setattr(CaseRow, "vector_line", interrupt)
    assert cli(*paired(tmp_path)).status == 130
    assert files_in(tmp_path) == before


def test_a_failed_write_gives_a_clear_error_and_no_partial_file(qwen, tmp_path):
    (output := tmp_path / "d.jsonl").write_text("previous")
    command = [
        sys.executable,
        "-m",
        "kvconform",
        "gen-dataset",
        "-i",
        CHURN,
        "--trace-block-size=16",
        "--tokenizer=qwen30",
        "-o",
        output,
    ]
    subprocess.run([*command[:-1], os.devnull], check=True, capture_output=True)  # fills the caches
    done = subprocess.run(
        command,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5)),
    )
    assert (done.returncode, done.stderr) == (
        2,
        f"kvconform: error: {output}: cannot write: File too large. Nothing was changed.\n",
    )
    assert [path.read_text() for path in tmp_path.iterdir()] == ["previous"]


@pytest.mark.parametrize(
    "command",
    [
        ("gen-dataset", "--tokenizer=qwen30", "-o"),
        ("synthesize", "--num-requests=1", "-o"),
        ("analyze", "--html"),
    ],
    ids=lambda command: command[0],
)
def test_an_input_is_never_overwritten(cli, tmp_path, command):
    trace = Path(shutil.copy(CHURN, tmp_path))
    status, _, err = cli(*command, trace, "-i", tmp_path, "--trace-block-size", 16)
    assert (status, "also an input" in err, trace.read_bytes()) == (2, True, CHURN.read_bytes())


def test_a_replaced_output_stays_as_private_as_it_was(cli, tmp_path):
    dataset = (
        "gen-dataset",
        "-i",
        TRICKY / "wide-ids.jsonl",
        "--trace-block-size=16",
        "--tokenizer=qwen30",
        "-o",
    )
    outputs = {"private/real_requests.jsonl": fixed(tmp_path), "d.jsonl": (*dataset, tmp_path / "d.jsonl")}
    for name, command in outputs.items():
        cli(*command)
        (tmp_path / name).chmod(0o600)
        assert (cli(*command).status, (tmp_path / name).stat().st_mode & 0o777) == (0, 0o600)
