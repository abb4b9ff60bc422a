"""Turns the result of each check into an outcome, a plain message and its part of the run record.

These hooks run in the process that ran the check. Under xdist, the data that they attach to a test report
reaches the controller.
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
from kvconform.records.junit_properties import case_junit_properties
from kvconform.records.record import Blame, CaseRecord, CheckRecord, ModelRecord, Outcome
from kvconform.releases import is_newer_than_known_rules
from kvconform.support.directories import CHECKS
from kvconform.support.progress import report_activity
from kvconform.support.secrets import redact_api_key

_KVCONFORM_ERRORS = (CheckFailure, EngineError, Inconclusive, InputError, SetupFailure)
_SKIP_ERRORS = (NoEstimate, UnavailableError, Unsupported)
_ASSERTION_ERRORS = (AssertionError, pytest.fail.Exception)
_ALREADY_REPORTED = pytest.StashKey[set[object]]()


class Finding(msgspec.Struct, frozen=True):
    """The data that one phase of a check (setup, call or teardown) adds to the run record."""

    check: CheckRecord
    model_name: str
    is_bad_input: bool
    model: ModelRecord | None = None
    case: CaseRecord | None = None
    engine_packages: dict[str, str] = {}


def finding_in(report: pytest.TestReport) -> Finding | None:
    """Return the `Finding` that is attached to a test report, or None if the test is not a check."""
    return msgspec.convert(getattr(report, "kvconform", None), Finding | None)


def skip_reason(report: pytest.TestReport) -> str:
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else str(report.longrepr)
    return reason.removeprefix("Skipped: ")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if subject := subject_of(item):
        activity = "measuring" if requirements_of(item).is_live else "checking the dataset of"
        report_activity(f"{activity} {subject_id(subject)}")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Mark a known deviation as xfail. This happens after setup, so that it never excuses a failed setup."""
    suite = item.config.stash[SUITE]
    if isinstance(item, pytest.Function) and (subject := subject_of(item)):
        for deviation in suite.deviations:
            if deviation.matches(item.originalname, subject_id(subject)) and deviation.releases.includes(
                *suite.releases
            ):
                item.add_marker(
                    pytest.mark.xfail(reason=deviation.reason, strict=True, raises=_ASSERTION_ERRORS)
                )
    yield


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Turn kvconform's errors into skips or plain failures, and attach a `Finding` to the report."""
    report = yield
    subject = subject_of(item)
    error = call.excinfo.value if call.excinfo else None
    if subject and isinstance(error, _SKIP_ERRORS):
        note = ". The hits are still recorded for comparison." if isinstance(error, NoEstimate) else ""
        reason = item.config.stash[SUITE].storable(f"{error}{note}")
        report.outcome = "skipped"
        report.longrepr = (str(item.path), 0, f"Skipped: {reason}")
    message = _storable_message(report, error)
    is_forbidden_skip = (
        report.skipped and not hasattr(report, "wasxfail") and item.config.stash[SUITE].options.no_skips
    )
    if is_forbidden_skip:
        report.outcome = "failed"
        report.longrepr = message = f"skipped, which --no-skips forbids: {message}"
    if subject and isinstance(item, pytest.Function):
        outcome = "failed" if is_forbidden_skip else _outcome(item, report, error)
        if report.failed and error and not is_forbidden_skip:
            _hide_traceback(item, report, error, message)
        vars(report)["kvconform"] = msgspec.to_builtins(
            _build_finding(item, subject, call.when, outcome, message, error)
        )
    return report


def _hide_traceback(item: pytest.Item, report: pytest.TestReport, error: BaseException, message: str) -> None:
    """Replace the traceback with the message, for kvconform's errors and the built-in checks' assertions.

    Those messages are complete by themselves. An assertion in the user's check keeps its traceback.
    """
    is_builtin_assertion = isinstance(error, AssertionError) and item.path.parent.samefile(CHECKS)
    if isinstance(error, _KVCONFORM_ERRORS) or is_builtin_assertion:
        report.longrepr = redact_api_key(message)
    details = str(error).partition("\n")[2]
    if isinstance(error, EngineError) and details and _mark_if_new(item, details):
        report.sections.append(("Details (not stored in any report)", redact_api_key(details)))


def _mark_if_new(item: pytest.Item, key: object) -> bool:
    """Return whether this process has not yet reported `key`, and mark it as reported."""
    reported = item.config.stash.setdefault(_ALREADY_REPORTED, set())
    is_new = key not in reported
    reported.add(key)
    return is_new


def _build_finding(
    item: pytest.Function,
    subject: Subject,
    when: str,
    outcome: Outcome,
    message: str,
    error: BaseException | None,
) -> Finding:
    """Return the `Finding` for one phase of a check.

    To keep reports small, it has the case's record only if that has gained a part, and the engine's packages
    only once.
    """
    suite = item.config.stash[SUITE]
    name = subject_id(subject)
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
        error.kinds if isinstance(error, CheckFailure) else (),
    )
    is_bad_input = isinstance(error, InputError) and not isinstance(error, _SKIP_ERRORS)
    finding = Finding(check, profile_of(subject).name, is_bad_input)
    if when == "teardown":
        return finding
    measurements = item.config.stash[MEASUREMENTS]
    case = measurements.of_case(subject) if isinstance(subject, Case) else None
    if case and when == "setup":
        item.user_properties += case_junit_properties(case).items()
    model = measurements.of_model(profile_of(subject))
    # A probed model always gets a record, so that its probes are not mistaken for the checks of a case.
    if not model and not isinstance(subject, Case):
        model = ModelRecord()
    missing_parts = tuple(part is None for part in msgspec.structs.astuple(case)) if case else ()
    packages = measurements.engine_packages
    return msgspec.structs.replace(
        finding,
        model=model,
        case=case if case and _mark_if_new(item, (name, missing_parts)) else None,
        engine_packages=packages if packages and _mark_if_new(item, "packages") else {},
    )


def _blame(
    item: pytest.Item, subject: Subject, outcome: Outcome, error: BaseException | None
) -> Blame | None:
    """Return who or what is responsible for a check's outcome, or None if there is no special cause."""
    if isinstance(error, NoEstimate):
        return "no estimate"
    if isinstance(error, ReleaseFailure):
        return "release"
    if isinstance(error, HarnessFailure | BeyondLimit) or (
        outcome == "error" and _is_kvconform_bug(item, error)
    ):
        return "kvconform"
    suite = item.config.stash[SUITE]
    if outcome == "failed" and isinstance(error, AssertionError) and requirements_of(item).uses_the_estimate:
        has_explicit_rules = suite.options.assume_rules or (
            isinstance(subject, Case) and subject.assumed_rules
        )
        if not has_explicit_rules and is_newer_than_known_rules(*suite.releases):
            return "supposed rules"
    return None


def _is_kvconform_bug(item: pytest.Item, error: BaseException | None) -> bool:
    """Return whether a built-in live check raised an error of a type that kvconform does not expect."""
    return (
        requirements_of(item).is_live
        and item.path.parent.samefile(CHECKS)
        and not isinstance(error, _KVCONFORM_ERRORS)
    )


def _outcome(item: pytest.Item, report: pytest.TestReport, error: BaseException | None) -> Outcome:
    """Return a check's outcome: "failed" for a violated rule, and "error" for anything else that broke."""
    if hasattr(report, "wasxfail"):
        return "xfailed" if report.skipped else "passed"
    if report.failed and isinstance(error, AssertionError) and item.get_closest_marker("checks_kvconform"):
        return "error"
    if report.failed:
        return "failed" if error is None or isinstance(error, (*_ASSERTION_ERRORS, SetupFailure)) else "error"
    return "skipped" if report.skipped else "passed"


def _storable_message(report: pytest.TestReport, error: BaseException | None) -> str:
    """Return the message of a check's result that is safe to store in the run record.

    It has only text that the check's author wrote, because a traceback, a log or a server's reply could quote
    a prompt.
    """
    if hasattr(report, "wasxfail"):
        return str(report.wasxfail)
    if report.skipped:
        return skip_reason(report)
    if isinstance(error, EngineError):
        return str(error).partition("\n")[0]
    if isinstance(error, _KVCONFORM_ERRORS):
        return str(error)
    if isinstance(error, _ASSERTION_ERRORS):
        # pytest puts the compared values after an assertion's own message, and indents that message.
        assertion_message = re.split(r"(?:^|\n)assert ", str(error))[0].replace("\n  ", "\n").strip()
        return assertion_message or "an assertion failed; see the terminal for its details"
    if error:
        return f"{type(error).__name__} was raised; see the traceback in the terminal"
    if report.failed:
        return (
            "passed, but is a known deviation. "
            f"Remove its entry from the --known-deviations file: {report.longrepr}"
        )
    return ""
