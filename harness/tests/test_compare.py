import json

import pytest

from records import latency, run_record
from samples import RECORDED

CASE = ("cases", "m-trace-c")
OBSERVED, OUTCOME = (*CASE, "hits", "observed"), ("checks", 0, "outcome")


@pytest.fixture
def compare_with(cli, tmp_path):
    """Compare the sample record with a copy in which each path has a new value."""

    def run(changes, *arguments):
        new = run_record()
        for (*parents, key), value in changes.items():
            place = new
            for parent in parents:
                place = place[parent]
            place[key] = value
        for name, record in (("old", run_record()), ("new", new)):
            (tmp_path / name).write_text(json.dumps(record))
        return cli("compare", tmp_path / "old", tmp_path / "new", *arguments)

    return run


def test_a_record_compared_with_itself_passes(compare_with):
    status, out, _ = compare_with({})
    assert (status, out.splitlines()[0]) == (0, "OK: vLLM 0.35.0 -> vLLM 0.35.0: 0 of 0 changes block")


@pytest.mark.parametrize(
    ("path", "value", "name", "detail"),
    [
        (("models", "m", "behaviours", "default_block_size"), 64, "default_block_size", "16 -> 64"),
        (
            ("models", "m", "behaviours", "default_block_size"),
            None,
            "default_block_size",
            "16 -> not observed",
        ),
        (OBSERVED, [0, 16, 96], "hits:m-trace-c", "48 tokens gained, 16 lost; first at request 1 (32 -> 16)"),
        (CASE, {"model": "m"}, "hits:m-trace-c", "no longer measured"),
        (OUTCOME, "failed", "test_x[m-trace-c]", "passed -> failed"),
        (OUTCOME, "skipped", "test_x[m-trace-c]", "passed -> skipped"),
        (
            ("checks",),
            [{"check": "test_y", "case": "m-trace-c", "outcome": "passed", "message": ""}],
            "test_x[m-trace-c]",
            "passed -> not run",
        ),
        ((*CASE, "dataset", "sha256"), "c" * 64, "dataset:m-trace-c", "other content"),
        (("models", "m", "fingerprint"), "c" * 64, "tokenizer:m", "aaaaaaaaaaaa -> cccccccccccc"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_change_blocks_until_it_is_accepted_by_name(compare_with, path, value, name, detail):
    status, out, _ = compare_with({path: value})
    assert (status, name in out, detail in out) == (1, True, True)
    assert compare_with({path: value}, "--accept", "freeing_rule").status == 1
    assert compare_with({path: value}, "--accept", name).status == 0


def test_gains_are_told_and_do_not_block(compare_with):
    status, out, _ = compare_with({OBSERVED: [0, 32, 64]})
    assert (status, "16 tokens gained, 0 lost" in out) == (0, True)


@pytest.mark.parametrize(
    ("changes", "told"),
    [
        ({(*CASE, "latency"): latency([0.2] * 16)}, "ttft_ms p50 100.00 -> 200.00"),
        ({(*CASE, "latency"): latency([0.05] * 4 + [0.2] * 12)}, "0 of 0 changes"),
        ({(*CASE, "latency"): latency([0.105] * 16)}, "0 of 0 changes"),
        (
            {(*CASE, "latency"): latency([0.2] * 16, weightless=False)},
            "not compared, as only one run had real weights",
        ),
        (
            {(*CASE, "latency"): latency([0.2] * 16), ("machine",): "another"},
            "not compared, as the machines differ",
        ),
    ],
    ids=["slower", "noisy", "tiny", "weights", "machine"],
)
def test_latency_is_told_beyond_the_noise_and_between_like_runs(compare_with, changes, told):
    status, out, _ = compare_with(changes)
    assert (status, told in out) == (0, True)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({("cases", "m-trace-d"): {"model": "m"}}, "different cases: only the new run has m-trace-d"),
        ({("models", "n"): {}}, "different models"),
        ({("complete",): False}, "the new run was cut short"),
        ({("target",): "none"}, "only one of the runs had an engine"),
        ({("schema",): "kvconform-run-v9"}, "A newer one may read it"),
        ({OBSERVED: [0]}, "not equally long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_records_that_do_not_compare_are_refused_with_the_reason(compare_with, changes, cause):
    status, out, err = compare_with(changes)
    assert (status, out, cause in err) == (2, "", True)


def test_a_misspelt_name_is_not_accepted(compare_with):
    assert "Did you mean 'freeing_rule'" in compare_with({}, "--accept", "freeing-rule").err


def test_stored_records_of_two_real_releases_show_their_six_known_changes(cli):
    status, out, _ = cli(
        "compare", *(RECORDED / f"runs/vllm-{version}.json" for version in ("0.22.1", "0.35.0"))
    )
    behaviours = out.partition("Behaviours\n")[2].partition("\n\n")[0].splitlines()[1:]
    assert status == 1
    assert [line.split()[1] for line in behaviours] == [
        "default_block_size",
        "freeing_rule",
        "details_without_hit",
        "over_long_request",
        "reset_reply",
        "counters_recount_waiting",
    ]
