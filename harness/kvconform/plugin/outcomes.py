"""What a check's end becomes: a plain message, a skip or a failure, and its part of the run record.

This runs where the check ran. What it attaches to a report reaches the controller under xdist.
"""

import re
from collections.abc import Generator

import msgspec
import pytest

from kvconform.cases.case import Case, Subject, profile_of, subject_id
from kvconform.errors import (
    BeyondLimit,
    CheckFailure,
    EngineError,
    HarnessFailure,
    Inconclusive,
    InputError,
    NoEstimate,
    ReleaseFailure,
    SetupFailure,
    UnavailableError,
    Unsupported,
)
from kvconform.plugin.applicability import requirements_of
from kvconform.plugin.subjects import MEASUREMENTS, SUITE, subject_of
from kvconform.records.junit_properties import case_figures
from kvconform.records.record import Blame, CaseRecord, CheckRecord, ModelRecord, Outcome
from kvconform.releases import is_newer_than_our_rules
from kvconform.support.directories import CHECKS
from kvconform.support.progress import tell_activity
from kvconform.support.secrets import without_secrets

_OUR_ERRORS = (CheckFailure, EngineError, Inconclusive, InputError, SetupFailure)
_SKIPS = (NoEstimate, UnavailableError, Unsupported)
_BROKEN_RULES = (AssertionError, pytest.fail.Exception)
_ALREADY_TOLD = pytest.StashKey[set[object]]()


class Finding(msgspec.Struct, frozen=True):
    """What one phase of one check adds to the record."""

    check: CheckRecord
    model_name: str
    is_bad_input: bool
    model: ModelRecord | None = None
    case: CaseRecord | None = None
    engine_packages: dict[str, str] = {}


def finding_in(report: pytest.TestReport) -> Finding | None:
    return msgspec.convert(getattr(report, "kvconform", None), Finding | None)


def skip_reason(report: pytest.TestReport) -> str:
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else str(report.longrepr)
    return reason.removeprefix("Skipped: ")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if subject := subject_of(item):
        activity = "measuring" if requirements_of(item).is_live else "checking the dataset of"
        tell_activity(f"{activity} {subject_id(subject)}")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """A known deviation is marked only now, so that it never excuses a failed set-up."""
    suite = item.config.stash[SUITE]
    if isinstance(item, pytest.Function) and (subject := subject_of(item)):
        for deviation in suite.deviations:
            if deviation.names(item.originalname, subject_id(subject)) and deviation.releases.include(
                *suite.releases
            ):
                item.add_marker(pytest.mark.xfail(reason=deviation.reason, strict=True, raises=_BROKEN_RULES))
    yield


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    subject, error = subject_of(item), call.excinfo.value if call.excinfo else None
    if subject and isinstance(error, _SKIPS):
        more = ". The hits are still recorded for comparison." if isinstance(error, NoEstimate) else ""
        reason = item.config.stash[SUITE].storable(f"{error}{more}")
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, f"Skipped: {reason}")
    message = _message(report, error)
    is_forbidden_skip = (
        report.skipped and not hasattr(report, "wasxfail") and item.config.stash[SUITE].options.no_skips
    )
    if is_forbidden_skip:
        report.outcome = "failed"
        report.longrepr = message = f"skipped, which --no-skips forbids: {message}"
    if subject and isinstance(item, pytest.Function):
        outcome = "failed" if is_forbidden_skip else _outcome(item, report, error)
        if report.failed and error and not is_forbidden_skip:
            _make_plain(item, report, error, message)
        vars(report)["kvconform"] = msgspec.to_builtins(
            _finding(item, subject, call.when, outcome, message, error)
        )
    return report


def _make_plain(item: pytest.Item, report: pytest.TestReport, error: BaseException, message: str) -> None:
    """A team's own assertion keeps its traceback. Ours say all in their message."""
    is_our_assertion = isinstance(error, AssertionError) and item.path.parent.samefile(CHECKS)
    if isinstance(error, _OUR_ERRORS) or is_our_assertion:
        report.longrepr = without_secrets(message)
    details = str(error).partition("\n")[2]
    if isinstance(error, EngineError) and details and _is_new(item, details):
        report.sections.append(("Details, which no report holds", without_secrets(details)))


def _is_new(item: pytest.Item, key: object) -> bool:
    told = item.config.stash.setdefault(_ALREADY_TOLD, set())
    is_new = key not in told
    told.add(key)
    return is_new


def _finding(
    item: pytest.Function,
    subject: Subject,
    when: str,
    outcome: Outcome,
    message: str,
    error: BaseException | None,
) -> Finding:
    suite, name = item.config.stash[SUITE], subject_id(subject)
    message = suite.storable(message)
    blame = _blame(item, subject, outcome, error)
    check = CheckRecord(
        item.originalname,
        name,
        outcome,
        message,
        requirements_of(item).is_live,
        requirements_of(item).compares_hits,
        blame,
    )
    is_bad_input = isinstance(error, InputError) and not isinstance(error, _SKIPS)
    finding = Finding(check, profile_of(subject).name, is_bad_input)
    if when == "teardown":
        return finding
    measurements = item.config.stash[MEASUREMENTS]
    case = measurements.of_case(subject) if isinstance(subject, Case) else None
    if case and when == "setup":
        item.user_properties += case_figures(case).items()
    # A model is always named, so that its probes are not taken for the checks of a case.
    model = measurements.of_model(profile_of(subject)) or (
        None if isinstance(subject, Case) else ModelRecord()
    )
    parts = tuple(part is None for part in msgspec.structs.astuple(case)) if case else ()
    packages = measurements.engine_packages
    return msgspec.structs.replace(
        finding,
        model=model,
        case=case if case and _is_new(item, (name, parts)) else None,
        engine_packages=packages if packages and _is_new(item, "packages") else {},
    )


def _blame(
    item: pytest.Item, subject: Subject, outcome: Outcome, error: BaseException | None
) -> Blame | None:
    if isinstance(error, NoEstimate):
        return "no estimate"
    if isinstance(error, ReleaseFailure):
        return "release"
    if isinstance(error, HarnessFailure | BeyondLimit) or (outcome == "error" and _is_our_bug(item, error)):
        return "kvconform"
    suite = item.config.stash[SUITE]
    if outcome == "failed" and isinstance(error, AssertionError) and requirements_of(item).uses_the_estimate:
        is_stated = suite.options.assume_rules or (isinstance(subject, Case) and subject.assumed_rules)
        if not is_stated and is_newer_than_our_rules(*suite.releases):
            return "supposed rules"
    return None


def _is_our_bug(item: pytest.Item, error: BaseException | None) -> bool:
    """An error that none of our messages foresaw, in a check that is ours."""
    return (
        requirements_of(item).is_live
        and item.path.parent.samefile(CHECKS)
        and not isinstance(error, _OUR_ERRORS)
    )


def _outcome(item: pytest.Item, report: pytest.TestReport, error: BaseException | None) -> Outcome:
    """A rule that does not hold has failed. Anything else that goes wrong is an error."""
    if hasattr(report, "wasxfail"):
        return "xfailed" if report.skipped else "passed"
    if report.failed and isinstance(error, AssertionError) and item.get_closest_marker("judges_kvconform"):
        return "error"
    if report.failed:
        return "failed" if error is None or isinstance(error, (*_BROKEN_RULES, SetupFailure)) else "error"
    return "skipped" if report.skipped else "passed"


def _message(report: pytest.TestReport, error: BaseException | None) -> str:
    """Only words that a check's author wrote: a traceback, a log or a server's reply could quote a prompt."""
    if hasattr(report, "wasxfail"):
        return str(report.wasxfail)
    if report.skipped:
        return skip_reason(report)
    if isinstance(error, EngineError):
        return str(error).partition("\n")[0]
    if isinstance(error, _OUR_ERRORS):
        return str(error)
    if isinstance(error, _BROKEN_RULES):
        # pytest puts the compared values after an assertion's own message, and indents that message.
        own = re.split(r"(?:^|\n)assert ", str(error))[0].replace("\n  ", "\n").strip()
        return own or "an assertion failed; the terminal has it"
    if error:
        return f"{type(error).__name__}; the terminal has the traceback"
    return (
        f"passed, but is a known deviation. Remove it from the list: {report.longrepr}"
        if report.failed
        else ""
    )
