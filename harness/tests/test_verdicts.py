"""A verdict needs evidence, and the banner, the reports, the record and the exit status all give the same."""

import json

import pytest

from samples import CHAT, CHURN, FIXED, write_case

PASSED, FAILED = (0, "PASSED", "PASSED"), (1, "FAILED", "FAILED")
INCONCLUSIVE = (2, "INCONCLUSIVE", "INCONCLUSIVE")
ABSENT = {"url": "https://example.org/absent.jsonl", "sha256": "0" * 64}
REPORTS = ("--report-markdown", "run.md", "--report-html", "run.html")


def reports_show(folder, verdict):
    markdown, page = ((folder / name).read_text() for name in REPORTS[1::2])
    return markdown.startswith(f"## {verdict} on") and f">{verdict} on" in page


@pytest.mark.parametrize(
    ("settings", "selected", "fix"),
    [
        ({"caching": False}, "live", "--enable-prefix-caching"),
        ({"faults": ["null details"]}, "live", "--enable-prompt-tokens-details"),
        ({"faults": ["other traffic", "evicted by others"]}, "live", "idle server"),
        ({"faults": ["echoes"]}, "live", "answered 500"),
        ({"faults": ["one block short"]}, "log_agrees", "no check has failed on that"),
        ({}, "replay_completes or tokenizes", "Select a check of hits"),
    ],
    ids=["caching off", "no details", "busy", "errors", "unchecked", "no hits asked"],
)
def test_a_run_that_could_not_measure_is_inconclusive(gate, tmp_path, settings, selected, fix):
    write_case(tmp_path, "chat", CHAT)
    write_case(tmp_path, "short", FIXED)
    result = gate("-k", selected, *REPORTS, **settings)
    assert result.verdicts == INCONCLUSIVE, result.output
    assert reports_show(tmp_path, "INCONCLUSIVE")
    gaps = " ".join(result.record["gaps"])
    assert ("qwen30-trace-chat" in gaps, fix in gaps) == (True, True), gaps


def test_on_a_busy_server_hits_that_equal_the_estimate_pass_and_an_absent_trace_is_only_named(gate, tmp_path):
    write_case(tmp_path, "chat", CHAT)
    write_case(tmp_path, "public", CHAT, source=ABSENT)
    result = gate(faults=["other traffic"])
    assert (result.verdicts, "absent.jsonl is not on this machine" in result.output) == (PASSED, True)
    assert str(tmp_path) not in json.dumps(result.record)


def test_a_server_that_is_not_there_is_inconclusive(run_suite, gate, tmp_path):
    write_case(tmp_path, "chat", CHAT)
    result = run_suite("--vllm-url", gate("--collect-only").url)
    assert (result.status, "INCONCLUSIVE" in result.output, "Traceback" in result.output) == (2, True, False)


@pytest.mark.parametrize("code", ["def test_mine(): assert 1 == 2", "import absent_module"])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_users_own_failing_test_fails_the_run_everywhere(run_suite, tmp_path, code, workers):
    write_case(tmp_path, "short", FIXED, snapshot=False)
    (tmp_path / "test_mine.py").write_text(code)
    result = run_suite("test_mine.py", "-n", workers, *REPORTS)
    assert (result.verdicts, reports_show(tmp_path, "FAILED")) == (FAILED, True), result.output
    assert result.record["other_failures"] in (["test_mine.py::test_mine"], ["collecting a test file"])


def test_a_report_that_cannot_be_written_is_told_by_the_others(run_suite, tmp_path):
    write_case(tmp_path, "short", FIXED, snapshot=False)
    result = run_suite("--report-html", "run.html", "--report-markdown", "/dev/full")
    assert (result.verdicts, ">INCONCLUSIVE" in (tmp_path / "run.html").read_text()) == (INCONCLUSIVE, True)


@pytest.mark.parametrize("named", ["mine", "mine/other.yaml"])
def test_a_path_names_the_cases_to_run(run_suite, tmp_path, named):
    write_case(tmp_path, "other", FIXED, snapshot=False).parent.rename(tmp_path / "mine")
    write_case(tmp_path, "default", FIXED)
    result = run_suite(named)
    assert (result.verdicts, list(result.record["cases"])) == (PASSED, ["qwen30-fixed-other"])


def test_a_path_that_names_no_cases_is_never_passed_over(run_suite, tmp_path):
    (tmp_path / "empty").mkdir()
    write_case(tmp_path, "c", FIXED).parent.rename(tmp_path / "both")
    (tmp_path / "both/test_mine.py").touch()
    assert "neither case files" in run_suite("empty").output
    assert "Say where the cases are" in run_suite("both").output
    (tmp_path / "cases").symlink_to("unmounted")
    assert [run_suite(*more).status for more in (["empty"], ["both"], ["absent"], [])] == [2] * 4


@pytest.mark.parametrize(
    "arguments",
    [
        ["--run-record", "cases/c.yaml"],
        ["--report-html", "trace.jsonl"],
        ["--junitxml", "./cases/../trace.jsonl"],
        ["--report-markdown", "cases/__snapshots__/qwen30-trace-c.txt"],
        ["--report-markdown", "engine.log", "--vllm-log", "engine.log"],
        ["--report-markdown", "out", "--report-html", "out"],
        ["--report-markdown", "record.json"],
    ],
    ids=["case", "trace", "junit", "snapshot", "log", "reports", "record"],
)
def test_no_output_replaces_an_input_or_another_output(run_suite, tmp_path, arguments):
    (tmp_path / "trace.jsonl").write_bytes(CHURN.read_bytes())
    (tmp_path / "engine.log").write_text("a log")
    write_case(tmp_path, "c", CHAT, source={"file": "../trace.jsonl", "block_size": 16})

    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    before, result = files(), run_suite(*arguments)
    assert (result.status, "Write somewhere else" in result.output, files() == before) == (2, True, True)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_known_deviation_that_matches_no_check_gets_a_warning(run_suite, tmp_path, workers):
    write_case(tmp_path, "short", FIXED, snapshot=False)
    entries = [
        {"check": "test_manifest_hash"},
        {"check": "test_nothing_hits", "case": "*-gone"},
        {"check": "test_nothing_hits", "vllm": "<0.1"},
    ]
    listed = {"version": 1, "deviations": [entry | {"reason": "Known."} for entry in entries]}
    (tmp_path / "known.yaml").write_text(json.dumps(listed))
    assert run_suite("--known-deviations", "known.yaml", "-n", workers, "-k", "schemas").record["notes"] == [
        "Warning: the known deviation test_manifest_hash[*] matches no check. "
        "Did you mean 'test_manifest_hashes'?",
        "Warning: the known deviation test_nothing_hits[*-gone] matches no check. "
        "Correct its case, or remove the entry.",
    ]


@pytest.mark.parametrize(
    ("keys", "settings", "selected", "cause", "words"),
    [
        ({}, {}, "tokenizes", "not_selected", "was selected"),
        ({"lmcache": {}}, {}, "trace", "left_out", "give --lmcache VERSION"),
        ({"source": ABSENT}, {}, "trace", "unsupported", "is not on this machine"),
        ({"engine": {"block_size": 32}}, {}, "hits_equal", "unsupported", "block_size is 16"),
        ({}, {"faults": ["null details"]}, "hits_equal", "unsupported", "--enable-prompt-tokens-details"),
        ({}, {"faults": ["echoes"]}, "hits_equal", "error", "answered 500"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_record_says_why_a_case_has_no_hits(gate, tmp_path, keys, settings, selected, cause, words):
    write_case(tmp_path, "chat", CHAT, snapshot=False, **keys)
    case = gate("-k", selected, **settings).record["cases"]["qwen30-trace-chat"]
    reason = case["unmeasured"]
    assert ("hits" in case, reason["cause"], words in reason["message"]) == (False, cause, True), reason
