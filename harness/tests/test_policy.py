"""What blocks under a policy, and how the verdict reads."""

import pytest

from kvconform.cases.loading import load_cases
from kvconform.records.compare import compare
from kvconform.records.policy import Policy
from kvconform.reports.comparison import comparison_report
from kvconform.reports.names import join_with_braces
from kvconform.reports.text import terminal_lines
from records import CASE, HITS, OUTCOME, geometry, hits, run_record, typed
from samples import CHAT, TRICKY, write_case

# The sample case prefills 120 tokens.
SLIGHT, COSTLY = {HITS: hits(0, 32, 47)}, {HITS: hits(0, 32, 18)}
BLOCK_SIZE = {("models", "m", "behaviours", "default_block_size"): 64}


@pytest.fixture
def under(compare_with, tmp_path):
    def run(policy, changes):
        (tmp_path / "policy.yaml").write_text(f"version: 1\n{policy}")
        return compare_with(changes, "--policy", tmp_path / "policy.yaml")

    return run


@pytest.mark.parametrize(
    ("changes", "status", "told"),
    [
        (COSTLY, 1, "0.35.0 prefills 25% more tokens than the old one on m-trace-c"),
        (COSTLY, 1, "m-trace-c  40.0% -> 25.0%  120 -> 150"),
        (SLIGHT, 0, "prefills at most 0.8% more tokens than the old one on m-trace-c"),
        ({HITS: hits(0, 16, 96)}, 0, "Fixed or better"),
        (BLOCK_SIZE, 0, "Changed behaviour, which your clients may depend on"),
        ({(*CASE, "geometry"): geometry(num_blocks=200)}, 0, "Other changes"),
        ({OUTCOME: "failed"}, 1, "fails the check test_x[m-trace-c]"),
        ({OUTCOME: "skipped"}, 1, "passed -> skipped"),
        ({(*CASE, "dataset", "sha256"): "c" * 64}, 1, "dataset:m-trace-c"),
        ({("other_failures",): ["test_user.py::test_it"]}, 1, "test_it"),
        ({OUTCOME: "error"}, 2, "INCONCLUSIVE"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_by_default_cost_checks_and_datasets_block(under, changes, status, told):
    result = under("", changes)
    assert (result.status, told in result.out) == (status, True), result.out


def accepting(change="hits:*-c", limit=30, vllm=">=0.35"):
    return (
        f"accepted: [{{change: '{change}', reason: Faster., max_prefill_percent: {limit}, vllm: '{vllm}'}}]"
    )


@pytest.mark.parametrize(
    ("policy", "changes", "status", "told"),
    [
        ("max_prefill_percent: 0", SLIGHT, 1, "0.8% more"),
        ("max_prefill_percent: 25", COSTLY, 0, "at most 25% more"),
        ("tolerances: [{case: '*-c', max_prefill_percent: 30}]", COSTLY, 0, "Within the policy's limits"),
        ("tolerances: [{case: '*-d', max_prefill_percent: 30}]", COSTLY, 1, "for *-d matches no case"),
        ("depends_on: [default_block_size]", BLOCK_SIZE, 1, "16 -> 64"),
        ("depends_on: [reset_reply]", {}, 0, "reset_reply, which the old run could not observe"),
        (accepting(), COSTLY, 0, "Accepted: Faster."),
        (accepting(limit=20), COSTLY, 1, "no longer applies: hits:m-trace-c is 25%, and the limit is 20%"),
        (accepting(vllm="<0.35"), COSTLY, 1, "no longer applies: vLLM 0.35.0 is outside"),
        (accepting(), {}, 0, "no longer applies: no such change blocks"),
        (accepting("test_x[m-*]"), {OUTCOME: "failed"}, 0, "Accepted: Faster."),
        ("accepted: [{change: '*', reason: All., vllm: '>0'}]", COSTLY, 1, "the limit is 0%"),
        (accepting("*"), {OUTCOME: "error"}, 2, "INCONCLUSIVE"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_policys_entries(under, policy, changes, status, told):
    result = under(policy, changes)
    assert (result.status, told in result.out) == (status, True), result.out + result.err


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        ("max_prefill_percent: 5%", "max_prefill_percent: it is text, but must be a number"),
        ("tolerance: 5", "Did you mean 'tolerances'"),
        ("depends_on: [reset-reply]", "Did you mean 'reset_reply'"),
        ("accepted: [{change: x, reason: y}]", "it needs a version range"),
        ("accepted: [{change: x, vllm: '>0'}]", "'reason' is a required"),
        ("accepted: [{change: 'hits:x', reason: y, vllm: '>0'}]", "'max_prefill_percent' is a required"),
        (accepting(vllm="soon"), "accepted.0.vllm: 'soon' is not a version range"),
    ],
    ids=range(7),
)
def test_a_bad_policy_names_the_cause(under, policy, cause):
    result = under(policy, {})
    assert (result.status, cause in result.err) == (2, True), result.err


def test_a_tier_that_is_no_longer_measured_blocks(cli, tmp_path):
    (policy := tmp_path / "policy.yaml").write_text("version: 1")
    records = [TRICKY / f"records/tiers-{side}.json" for side in ("old", "new")]
    assert cli("compare", *records, "--policy", policy).status == 1


@pytest.mark.parametrize(
    ("schema", "field", "value"),
    [
        ("kvconform-run-v3", "blame", "no estimate"),
        ("kvconform-run-v2", "message", "there is no estimate, as it is new"),
    ],
)
def test_a_release_without_known_rules_is_compared_by_its_hits(under, schema, field, value):
    skipped = {OUTCOME: "skipped", ("schema",): schema, ("checks", 0, field): value}
    same, fewer = ({HITS: {"expected": None, "observed": [0, 32, last]}} for last in (48, 0))
    assert [under("", skipped | changes).status for changes in (same, fewer)] == [0, 1]


def test_a_skips_message_alone_does_not_excuse_it(under):
    said = {("schema",): "kvconform-run-v3", ("checks", 0, "message"): "there is no estimate, as I say"}
    assert under("", {OUTCOME: "skipped"} | said).status == 1


def test_cases_of_one_side_are_named_and_the_rest_compared():
    def verdict(old, new):
        comparison = compare(typed(run_record(*old)), typed(run_record(*new)), [], Policy())
        return comparison.verdict, comparison.not_covered, list(comparison.costs)

    assert verdict("ab", "bc") == (
        "OK",
        {"a": "only the old run has it", "c": "only the new run has it"},
        ["b"],
    )
    assert verdict("a", "c")[0] == "INCONCLUSIVE"


def test_the_same_change_in_a_matrix_appears_once():
    old, new = (run_record("m-tp1", "m-tp2", "m-tp16") for _ in range(2))
    for case in new["cases"].values():
        case["hits"] = hits(0, 0, 0)
    for check in new["checks"][::2]:
        check |= {"outcome": "failed", "message": f"{check['case']}, request 1 is wrong"}
    lines = terminal_lines(comparison_report(compare(typed(old), typed(new), [], Policy()), []))
    assert [line.split()[0] for line in lines if line.startswith("  ") and "m-tp" in line] == [
        *("m-tp{1,16,2}", "test_x[m-tp{1,16,2}]", "hits:m-tp{1,16,2}")
    ]


def test_names_with_nothing_in_common_are_listed():
    assert [join_with_braces(["a-one", "a-other"]), join_with_braces(["ab", "cd"])] == [
        "a-{one,other}",
        "ab, cd",
    ]


def test_a_case_that_is_named_policy_is_still_a_case(tmp_path):
    path = write_case(tmp_path, "policy", CHAT, version=1)
    assert [case.id for case in load_cases([path.parent])] == ["qwen30-trace-policy"]
