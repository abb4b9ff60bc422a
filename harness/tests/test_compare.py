import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvconform.records.changes import BEHAVIOURS
from kvconform.records.compare import compare
from kvconform.records.policy import Policy
from records import CASE, HITS, OUTCOME, check, geometry, hits, latency, run_record, typed
from samples import RECORDED, TRICKY

DEFAULT_BLOCK_SIZE = ("models", "m", "behaviours", "default_block_size")


def test_a_record_compared_with_itself_passes(compare_with):
    status, out, _ = compare_with({})
    assert (status, out.splitlines()[0]) == (
        0,
        "OK: the new deployment of vLLM 0.35.0 prefills exactly as many tokens as the old one on m-trace-c.",
    )


@pytest.mark.parametrize(
    ("path", "value", "name", "detail"),
    [
        (DEFAULT_BLOCK_SIZE, 64, "default_block_size", "16 -> 64"),
        (DEFAULT_BLOCK_SIZE, None, "default_block_size", "16 -> not observed"),
        (
            HITS,
            hits(0, 0, 64),
            "hits:m-trace-c",
            "16 hit tokens gained and 32 lost, starting at request 1 (32 -> 0)",
        ),
        ((*CASE, "dataset"), None, "dataset:m-trace-c", "no longer recorded"),
        (OUTCOME, "failed", "test_x[m-trace-c]", "passed -> failed"),
        (OUTCOME, "skipped", "test_x[m-trace-c]", "passed -> skipped"),
        (
            ("checks",),
            [check("test_y", "m-trace-c")],
            "test_x[m-trace-c]",
            "passed -> not run",
        ),
        ((*CASE, "dataset", "sha256"), "c" * 64, "dataset:m-trace-c", "same sizes, different content"),
        (("models", "m", "fingerprint"), "c" * 64, "tokenizer:m", "aaaaaaaaaaaa -> cccccccccccc"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_change_blocks_until_it_is_accepted_by_name(
    compare_with, tmp_path, monkeypatch, path, value, name, detail
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cases").mkdir()
    (tmp_path / "cases/policy.yaml").write_text("{version: 1, depends_on: [default_block_size]}")
    status, out, _ = compare_with({path: value})
    assert (status, name in out, detail in out) == (1, True, True)
    assert compare_with({path: value}, "--accept", "freeing_rule").status == 1
    assert compare_with({path: value}, "--accept", name).status == 0


@pytest.mark.parametrize(
    ("changes", "detail"),
    [
        ({DEFAULT_BLOCK_SIZE: 64}, "16 -> 64"),
        ({DEFAULT_BLOCK_SIZE: 64, (*CASE, "geometry"): geometry(64, 100)}, "block_size 16 -> 64"),
        ({(*CASE, "geometry"): geometry(num_blocks=200)}, "num_blocks 400 -> 200"),
        ({(*CASE, "geometry"): geometry(32, 200)}, "block_size 16 -> 32"),
        ({HITS: hits(0, 16, 96)}, "48 hit tokens gained and 16 lost, starting at request 1 (32 -> 16)"),
        ({("cases", "m-trace-d"): run_record()["cases"]["m-trace-c"]}, "only the new run has it"),
        ({("models", "n"): {}}, "exactly as many tokens"),
    ],
    ids=range(7),
)
def test_what_costs_nothing_is_reported_and_passes_just_as_in_a_gate(
    compare_with, cli, tmp_path, changes, detail
):
    compared = compare_with(changes)
    gated = cli("gate", tmp_path / "old", tmp_path / "new", "--out", tmp_path / "out")
    assert (compared.status, detail in compared.out, gated[:2]) == (0, True, compared[:2])


def test_gains_are_reported_and_do_not_block(compare_with):
    status, out, _ = compare_with({HITS: hits(0, 32, 64)})
    assert (status, "16 hit tokens gained, starting at request 2 (48 -> 64)" in out) == (0, True)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({(*CASE, "latency"): latency([0.2] * 16)}, "ttft_ms p50 100.00 -> 200.00"),
        ({(*CASE, "latency"): latency([0.05] * 4 + [0.2] * 12)}, None),
        ({(*CASE, "latency"): latency([0.105] * 16)}, None),
        (
            {(*CASE, "latency"): latency([0.2] * 16, weightless=False)},
            "latency is not compared, because only one run had real weights",
        ),
        (
            {(*CASE, "latency"): latency([0.2] * 16), ("machine",): "another"},
            "latency is not compared, because the machines differ",
        ),
    ],
    ids=["slower", "noisy", "tiny", "weights", "machine"],
)
def test_latency_is_reported_beyond_the_noise_and_between_like_runs(compare_with, changes, expected):
    status, out, _ = compare_with(changes)
    assert (status, expected in out if expected else "latency:" not in out) == (0, True)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({("schema",): None}, "not a run record"),
        ({("cases",): []}, "$.cases"),
        ({("target",): "none"}, "only one of the runs had an engine"),
        ({("schema",): "kvconform-run-v9"}, "A newer one may read it"),
        ({(*HITS, "observed"): [0]}, "not equally long"),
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
    assert (status, "prefills" in out.partition("\n")[0]) == (1, True)
    assert [word for line in out.splitlines() for word in line.split()[:1] if word in BEHAVIOURS] == [
        "default_block_size",
        "freeing_rule",
        "details_without_hit",
        "over_long_request",
        "reset_reply",
        "counters_recount_waiting",
    ]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({("complete",): False}, "The new run: The run was cut short"),
        ({OUTCOME: "error"}, "The new run: m-trace-c: error"),
        ({HITS: None}, "m-trace-c: no hits were recorded"),
        (
            {(*HITS, "observed"): [0, 32, 64]},
            "m-trace-c: hits differ from the estimate, but no check has failed on that",
        ),
    ],
    ids=["cut short", "errored", "no hits", "unexplained"],
)
def test_a_comparison_without_evidence_is_inconclusive_whatever_is_accepted(
    compare_with, tmp_path, changes, cause
):
    accept = ("--accept", "hits:m-trace-c", "test_x[m-trace-c]", "--markdown", tmp_path / "out.md")
    status, out, _ = compare_with(changes, *accept)
    assert (status, out.startswith("INCONCLUSIVE"), cause in out) == (2, True, True), out
    assert (tmp_path / "out.md").read_text().startswith("## INCONCLUSIVE")


@pytest.mark.parametrize(
    ("old", "new", "status", "expected"),
    [
        ("ok", "ok", 0, ["OK"]),
        ("errored", "ok", 2, ["INCONCLUSIVE", "The old run", "answered 500"]),
        ("ok", "errored", 2, ["INCONCLUSIVE", "The new run", "answered 500"]),
        ("errored", "errored", 2, ["INCONCLUSIVE"]),
        ("tiers-old", "tiers-new", 1, ["in vLLM's own cache: ", "in LMCache: no longer measured"]),
    ],
)
def test_the_reported_records(cli, old, new, status, expected):
    result = cli("compare", *(TRICKY / f"records/{name}.json" for name in (old, new)))
    assert (result.status, [words for words in expected if words not in result.out]) == (status, []), (
        result.out
    )


def skipping(record, name):
    del record["cases"][name]
    for one in record["checks"]:
        one |= {"outcome": "skipped", "message": "It is absent."} if one["case"] == name else {}
    return record


@pytest.mark.parametrize("target", ["wheel", "none"])
def test_a_skipped_case_is_only_named_but_two_runs_that_skipped_all_are_inconclusive(target):
    some, every = (typed(skipping(run_record(*names), "a") | {"target": target}) for names in ("ab", "a"))
    assert (compare(some, some, [], Policy()).verdict, compare(some, some, [], Policy()).not_covered) == (
        "OK",
        {"a": "It is absent."},
    )
    assert compare(every, every, [], Policy()).verdict == "INCONCLUSIVE"


def test_a_case_that_only_the_old_run_could_measure_blocks():
    assert (
        compare(typed(run_record(*"ab")), typed(skipping(run_record(*"ab"), "a")), [], Policy()).verdict
        == "BLOCKED"
    )


@st.composite
def damaged_records(draw):
    record = run_record(*"abc")
    for name, damage in draw(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 9)), max_size=4)):
        case, checks = record["cases"].get(name, {}), [one for one in record["checks"] if one["case"] == name]
        if damage < 3:
            case.pop(("hits", "dataset", "geometry")[damage], None)
        elif damage == 3:
            record["cases"].pop(name, None)
        elif damage == 4 and case:
            case["hits"] = hits()
        elif damage == 5 and case:
            skipping(record, name)
        elif damage == 6:
            record["checks"] = [
                one for one in record["checks"] if one not in checks[: draw(st.integers(1, 2))]
            ]
        elif checks:
            draw(st.sampled_from(checks))["outcome"] = draw(st.sampled_from(["error", "failed", "skipped"]))
    return typed(record)


@given(damaged_records(), damaged_records(), st.booleans())
def test_compare_never_says_ok_about_a_case_that_was_not_measured_on_both_sides(old, new, same):
    new = old if same else new
    everything = [change.name for change in compare(old, new, [], Policy()).changes]
    comparison = compare(old, new, everything, Policy())
    if comparison.verdict == "OK":
        covered = (old.case_ids | new.case_ids) - set(comparison.not_covered)
        assert covered
        assert all(side.cases[name].hits.observed for side in (old, new) for name in covered)
        assert not any(one.outcome == "error" for side in (old, new) for one in side.checks)
