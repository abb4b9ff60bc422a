"""The regression corpus names existing cases and checks, and counts a bug only if a run shows it."""

import msgspec
import pytest
from msgspec.structs import replace

from kvconform.cases.loading import load_cases
from kvconform.gating import replay as replaying
from kvconform.gating.corpus import CASE_FOLDERS, Regression, evaluate_regression, load_corpus
from kvconform.records.deviations import load_deviations
from kvconform.records.record import CheckRecord, Hits, RunRecord
from kvconform.support.directories import BUILT_IN_CASES, FIXTURES
from records import run_record
from samples import CHECKOUT, check_names

CORPUS = load_corpus()
BUILT_IN = {case.id for case in load_cases([BUILT_IN_CASES])}
RECORD = msgspec.convert(run_record(), RunRecord)
CASE = next(iter(RECORD.cases))
BY_THE_GATE = Regression(name="bug", report="", kind="Eviction", symptom="", case=CASE, bad="2", good="1")
BY_A_CHECK = replace(BY_THE_GATE, check="test_it", shows="the symptom")


def test_every_entry_names_a_case_and_a_check_and_is_in_the_manual():
    cases, manual = (
        {case.id for case in load_cases(CASE_FOLDERS)},
        (CHECKOUT / "docs/concepts/regressions.md").read_text(),
    )
    assert len({one.name for one in CORPUS}) == len({one.report for one in CORPUS}) == len(CORPUS)
    for one in CORPUS:
        assert (one.case in cases, one.check in (None, *check_names())) == (True, True), one.name
        assert (f"`{one.name}`" in manual, f"({one.report})" in manual) == (True, True), one.name


@pytest.mark.parametrize(
    "one", [one for one in CORPUS if one.check and one.case in BUILT_IN], ids=lambda one: one.name
)
def test_the_known_deviations_cover_the_bad_release_and_not_the_good_one(one):
    named = [
        entry
        for entry in load_deviations(FIXTURES / "known-deviations.yaml")
        if entry.matches(one.check, one.case)
    ]
    listed = [
        any(entry.releases.includes(side.vllm, side.lmcache) for entry in named) for side in one.engines
    ]
    assert listed == [True, False][: len(listed)]


def with_check(outcome, message="the symptom"):
    return replace(
        RECORD, checks=[CheckRecord("test_it", CASE, outcome, message, True, True)] if outcome else []
    )


@pytest.mark.parametrize(
    ("bad", "good", "result"),
    [
        (with_check("failed"), with_check("passed"), "caught"),
        (with_check("failed"), None, "caught"),
        (with_check("passed"), with_check("passed"), "missed"),
        (with_check("failed", "something else"), with_check("passed"), "missed"),
        (with_check("failed"), with_check("failed"), "false alarm"),
        (with_check("error"), with_check("passed"), "inconclusive"),
        (with_check("failed"), with_check("skipped"), "inconclusive"),
        (with_check("failed"), with_check(None), "inconclusive"),
    ],
)
def test_a_check_counts_only_if_it_fails_on_the_bad_release_alone(bad, good, result):
    assert evaluate_regression(BY_A_CHECK, bad, good)[0] == result


def test_a_verdict_counts_only_if_the_case_blocks():
    case = RECORD.cases[CASE]
    cold = replace(RECORD, cases={CASE: replace(case, hits=Hits(None, [0] * len(case.hits.observed)))})
    unmeasured = replace(RECORD, cases={CASE: replace(case, hits=None)})
    results = [evaluate_regression(BY_THE_GATE, bad, RECORD)[0] for bad in (cold, RECORD, unmeasured)]
    assert results == ["caught", "missed", "inconclusive"]


def test_the_command_runs_each_release_once_and_removes_what_it_installed(cli, monkeypatch, tmp_path):
    ran, removed = [], []
    monkeypatch.setenv("KVCONFORM_CACHE", str(tmp_path))
    monkeypatch.setattr(
        replaying.SideRunner, "records", lambda _, engine: ran.append(engine.vllm) or [RECORD]
    )
    monkeypatch.setattr("kvconform.installation.environments.remove", removed.append)
    result = cli("regressions", "salt-as-adapter", "reloaded-adapter", "--out", tmp_path / "out")
    assert (result.status, ran, removed) == (2, ["0.30.0", "0.31.0"], ["vllm-0.30.0", "vllm-0.31.0"])
    assert "Caught 0 of 2" in result.out
    assert "salt-as-adapter" in cli("regressions", "salt-as-adaptor").err
    assert cli("regressions", "--list").out.count("https://") == len(CORPUS)
