"""The regression corpus: reported bugs, each with the releases and the case that show it."""

from pathlib import Path
from typing import Literal

from msgspec import field

from kvconform.gating.sides import EngineSide, parse_side
from kvconform.records.compare import compare
from kvconform.records.cost import percent_text
from kvconform.records.policy import Policy
from kvconform.records.record import CheckRecord, RunRecord
from kvconform.support.directories import BUILT_IN_CASES, FIXTURES
from kvconform.support.documents import StoredStruct, convert_document
from kvconform.support.yaml_files import read_yaml

CORPUS = FIXTURES / "regressions.yaml"
# The second folder has the cases that current releases refuse, or run only with skipped checks.
CASE_FOLDERS = (BUILT_IN_CASES, FIXTURES / "regressions")
Result = Literal["caught", "missed", "false alarm", "inconclusive"]


class Regression(StoredStruct, frozen=True, kw_only=True):
    """A reported bug, with the case that shows it, a release that has it, and a release that does not."""

    name: str
    report: str
    kind: str = field(name="class")
    symptom: str
    case: str
    bad: str
    good: str | None = None
    """A release without the bug, or None while the bug is open."""
    check: str | None = None
    """The check that fails on `bad`, or None if the gate from `good` to `bad` blocks instead."""
    shows: str = ""
    """Text that the check's failure must contain, so that another fault is not taken for this bug."""

    def __post_init__(self) -> None:
        if not (self.check or self.good):
            raise ValueError(f"{self.name} needs a check, or a good release to compare with")

    @property
    def engines(self) -> list[EngineSide]:
        """Return the release with the bug, followed by the good release if there is one."""
        sides = (parse_side(text, None) for text in (self.bad, self.good) if text)
        return [side for side in sides if isinstance(side, EngineSide)]


class _Corpus(StoredStruct, frozen=True):
    """The contents of regressions.yaml."""

    version: Literal[1]
    regressions: list[Regression]


def load_corpus(path: Path = CORPUS) -> list[Regression]:
    return convert_document(read_yaml(path), _Corpus, path).regressions


def evaluate_regression(
    regression: Regression, bad: RunRecord, good: RunRecord | None = None
) -> tuple[Result, str]:
    """Return whether the runs of the bad and the good release caught the bug, and what was observed."""
    if regression.check is None:
        assert good
        return _evaluate_gate(regression.case, bad, good)
    on_bad, on_good = (_check_in(side, regression) if side else None for side in (bad, good))
    for record, check in ((bad, on_bad), (good, on_good)):
        if record and not (check and check.outcome in ("passed", "failed")):
            return "inconclusive", f"{record.engine_name}: {_first_line(check) or 'the check did not run'}"
    assert on_bad
    if on_bad.outcome == "passed":
        return "missed", f"the check passes on {bad.engine_name}"
    if regression.shows not in on_bad.message:
        return "missed", f"the check fails for another reason: {_first_line(on_bad)}"
    if on_good and on_good.outcome == "failed":
        return "false alarm", f"the check fails on the good release too: {_first_line(on_good)}"
    return "caught", _first_line(on_bad)


def _evaluate_gate(case: str, bad: RunRecord, good: RunRecord) -> tuple[Result, str]:
    """Return whether the gate from the good release to the bad one blocks on the case, and why."""
    comparison = compare(good, bad, [], Policy())
    for refusal in comparison.refusals:
        if refusal.case == case:
            return "caught", refusal.detail
    for record in (bad, good):
        if errors := [check for check in record.checks if check.case == case and check.outcome == "error"]:
            return "inconclusive", f"{record.engine_name}: {_first_line(errors[0])}"
    if not (cost := comparison.costs.get(case)):
        return "inconclusive", "the case's hits were not measured on both releases"
    rates = f"the hit rate goes from {cost.old.rate:.1%} to {cost.new.rate:.1%}"
    if case not in (*comparison.costly_cases, *comparison.cases_whose_cost_is("in doubt")):
        return "missed", f"{rates}, which does not block"
    return "caught", f"{rates}, and {percent_text(cost.percent)} more is prefilled"


def _check_in(record: RunRecord, regression: Regression) -> CheckRecord | None:
    wanted = regression.check, regression.case
    return next((check for check in record.checks if (check.check, check.case) == wanted), None)


def _first_line(check: CheckRecord | None) -> str:
    return check.first_line.removeprefix(f"{check.case}, ") if check else ""
