import os
import re
import subprocess
import sys

import pytest

from samples import CHAT, CHECKOUT, CHURN, FIXED, TRICKY, write_case

ABSENT = {"url": "https://example.org/absent.jsonl", "sha256": "0" * 64}
LOG = CHURN.with_name("churn.0.35.0.log")


def test_a_snapshot_must_exist_and_its_diff_names_the_request(run_suite, tmp_path):
    rows = [{"input_length": 40, "output_length": 2, "hash_ids": [name]} for name in range(3)]
    write_case(tmp_path, "c", CHAT, source={"block_size": 16, "requests": rows})
    write_case(tmp_path, "other", FIXED)
    assert "has no snapshot yet" in run_suite("-k", "snapshot").output
    assert run_suite("--snapshot-update").status == 0
    snapshot = tmp_path / "cases/__snapshots__/qwen30-trace-c.txt"
    assert "/" not in snapshot.read_text()
    snapshot.write_bytes(b"\xef\xbb\xbf" + snapshot.read_bytes().replace(b"\n", b"\r\n"))
    assert run_suite("-k", "snapshot").status == 0

    rows[1]["input_length"] = 70
    write_case(tmp_path, "c", CHAT, source={"block_size": 16, "requests": rows})
    result = run_suite()
    assert result.checks("failed") == {"test_snapshot"}
    assert set(re.findall(r"^([-+]#\d+) .*(in=\d+)", result.output, re.MULTILINE)) == {
        ("-#1", "in=40"),
        ("+#1", "in=70"),
    }
    assert run_suite("--snapshot-update", "-k", "trace").status == 0
    assert len(list(snapshot.parent.iterdir())) == 2


def test_workers_materialize_each_case_once_and_reach_the_same_results(run_suite, tmp_path, monkeypatch):
    write_case(tmp_path, "chat", CHAT, snapshot=False, matrix={"tp": [1, 2]})
    write_case(tmp_path, "fixed", FIXED)
    alone = run_suite()
    (tmp_path / "counting.py").write_text(
        "from kvconform.measuring import suite\n"
        "real = suite.materialize_case\n"
        "def counted(case, *rest):\n"
        "    with open('made.txt', 'a') as file: print(case.id, file=file)\n"
        "    return real(case, *rest)\n"
        "suite.materialize_case = counted\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    spread = run_suite("-n", 2, "-p", "counting")
    assert [spread.record[key] for key in ("checks", "cases", "complete")] == [
        alone.record["checks"],
        alone.record["cases"],
        True,
    ]
    assert re.findall("Left out .*", spread.output) == re.findall("Left out .*", alone.output) != []
    assert run_suite("-n", 2, "-p", "counting", "--dist", "each").status == alone.status == 1
    assert sorted((tmp_path / "made.txt").read_text().split()) == sorted([*alone.record["cases"]] * 2)


def test_socket_workers_with_their_own_caches_reach_the_same_results(run_suite, tmp_path):
    write_case(tmp_path, "chat", CHAT, model="smollm2", snapshot=False, matrix={"tp": [1, 2, 4]})
    workers = [
        subprocess.Popen(
            [sys.executable, "-u", "-m", "execnet.script.socketserver", "127.0.0.1:0"],
            env=os.environ | {"KVCONFORM_CACHE": str(tmp_path / name)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for name in ("one", "two")
    ]
    try:
        ports = [
            next(found[1] for line in one.stdout if (found := re.search(r"127.0.0.1', (\d+)", line)))
            for one in workers
        ]
        remote = run_suite(
            "--dist=load", *(f"--tx=socket=127.0.0.1:{port}//chdir={tmp_path}" for port in ports)
        )
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()
    assert remote.status == 0, remote.output
    assert remote.record["checks"] == run_suite().record["checks"]
    assert all((tmp_path / name / "tokenizers").is_dir() for name in ("one", "two"))


def test_a_skip_is_reported_with_its_fix_and_can_be_forbidden(run_suite, tmp_path):
    write_case(tmp_path, "public", CHAT, source=ABSENT)
    result = run_suite()
    assert (result.status, result.checks("passed")) == (0, set())
    assert "Give --download, or --trace-dir" in result.output
    assert "INCOMPLETE" in result.output
    assert run_suite("--no-skips").status == 1


@pytest.mark.parametrize(
    ("spec", "arguments", "cause"),
    [
        (CHAT | {"windw": {}}, [], "unknown key 'windw'"),
        (CHAT | {"source": {"file": str(CHURN), "sha256": "0" * 64}}, [], "checksum mismatch"),
        (
            CHAT | {"source": {"file": str(TRICKY / "negative-id.jsonl")}},
            ["-n", 2],
            "negative-id.jsonl, line 1",
        ),
        (CHAT, ["--tokenizer", "qwen30=absent"], "not a folder"),
        (CHAT, ["--tokenizer", "somewhere"], "PROFILE=PATH"),
        (CHAT, ["--vllm", "0.35.0", "--vllm-python", "python"], "only one of"),
        (CHAT, ["--vllm", "newest"], "not a release number"),
        (CHAT, ["--vllm-python", sys.executable], "vLLM is not installed there"),
        (CHAT, ["--lmcache", "0.4.7"], "needs vLLM"),
        (CHAT, ["--known-deviations", "cases/c.yaml"], "unknown key"),
        (CHAT, ["--report-html", "cases"], "cannot write a file there"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_ends_the_run_with_one_message(run_suite, tmp_path, spec, arguments, cause):
    write_case(tmp_path, "c", spec)
    result = run_suite(*arguments)
    assert (result.status, result.output.count(cause), result.record) == (2, 1, None), result.output
    assert "Traceback" not in result.output


def test_a_users_log_is_checked_against_the_case_that_it_is_a_run_of(run_suite, tmp_path):
    write_case(tmp_path, "chat", CHAT)
    source = {"file": str(CHURN), "block_size": 16}
    write_case(tmp_path, "logged", CHAT, source=source, engine={"block_size": 16, "num_blocks": 200})
    checks = run_suite("--vllm-log", LOG, "-k", "first_starts_equal").record["checks"]
    assert [(check["case"], check["outcome"]) for check in checks] == [("qwen30-trace-logged", "passed")]
    wrong = run_suite("--vllm-log", LOG, "-k", "first_starts_equal", "--assume-rules", "0.22.1").output
    assert (
        '38 of 600 requests differ. All 600 hits fit the rule "unhashed blocks are freed to the front", '
        "which other vLLM releases follow."
    ) in wrong
    assert "is not a run of" in run_suite("--vllm-log", LOG, "-k", "chat and first_starts_equal").output


def test_in_the_checkout_an_outside_path_does_not_move_the_root_and_the_header_names_the_tokenizer(tmp_path):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "--trace-dir",
        tmp_path,
        "-k",
        "qwen30-fixed-long and hashes",
        "-v",
        "--ignore=harness/tests",
    ]
    done = subprocess.run([*command, "-p", "no:cacheprovider"], cwd=CHECKOUT, capture_output=True, text=True)
    assert (
        "\nharness/kvconform/checks/test_folder.py::test_manifest_hashes[qwen30-fixed-long] PASSED"
        in done.stdout
    )
    assert re.search(
        r"^tokenizer qwen30: (rebuilt from|Qwen/Qwen3-30B-A3B from the hub)", done.stdout, re.MULTILINE
    )
    assert (done.returncode, "warning" in done.stdout) == (0, False)


def test_other_projects_in_the_same_environment_get_none_of_kvconforms_options(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "--help"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, "--vllm" in done.stdout) == (0, False)


def test_a_hashed_snapshot_tells_what_changed_without_the_numbers(run_suite, tmp_path):
    write_case(tmp_path, "c", FIXED, snapshot="hashed", input_tokens=12345)
    assert run_suite("--snapshot-update", "-k", "snapshot").status == 0
    assert "in=12345" not in (tmp_path / "cases/__snapshots__/qwen30-fixed-c.txt").read_text()
    write_case(tmp_path, "c", FIXED, snapshot="hashed", input_tokens=12345, output_tokens=9)
    lines = re.findall(r"^[-+]#0 (.*)", run_suite("-k", "snapshot").output, re.MULTILINE)
    assert {word.partition("=")[0] for word in set(lines[0].split()) ^ set(lines[1].split())} == {"out"}
