"""What a check's end becomes: a plain message, a skip or a failure, and its part of the run record.

This runs where the check ran. What it attaches to a report reaches the controller under xdist.
"""

from collections.abc import Generator
from dataclasses import dataclass, field

import pytest

from kvconform.engines.client import without_secrets
from kvconform.errors import CheckFailure, EngineError, InputError, UnavailableError, Unsupported
from kvconform.plugin.selection import subject_id, subject_of
from kvconform.plugin.suite import profile_of
from kvconform.records.figures import case_figures
from kvconform.support.documents import Document


@dataclass
class Notes:
    case: Document = field(default_factory=dict)
    model: Document = field(default_factory=dict)


_NOTES = pytest.StashKey[Notes]()


def notes_of(item: pytest.Item) -> Notes:
    return item.stash.setdefault(_NOTES, Notes())


def skip_reason(report: pytest.TestReport) -> str:
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else str(report.longrepr)
    return reason.removeprefix("Skipped: ")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    subject, error = subject_of(item), call.excinfo.value if call.excinfo else None
    if subject and isinstance(error, Unsupported | UnavailableError):
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, f"Skipped: {error}")
    elif subject and report.failed and isinstance(error, CheckFailure | EngineError | InputError):
        report.longrepr = without_secrets(str(error))
    message = _message(report, error)
    if report.skipped and not hasattr(report, "wasxfail") and item.config.option.no_skips:
        report.outcome = "failed"
        report.longrepr = message = f"skipped, which --no-skips forbids: {message}"

    if subject and isinstance(item, pytest.Function):
        notes = notes_of(item)
        if call.when == "setup":
            item.user_properties += case_figures(notes.case).items()
        vars(report)["kvconform"] = {
            "check": item.originalname,
            "subject": subject_id(subject),
            "model": profile_of(subject).name,
            "live": bool(item.get_closest_marker("live")),
            "message": without_secrets(message),
            "outcome": _outcome(report, error),
            "is_bad_input": isinstance(error, InputError) and not isinstance(error, UnavailableError),
            "notes": vars(notes if call.when == "setup" else Notes()),
        }
    return report


def _outcome(report: pytest.TestReport, error: BaseException | None) -> str:
    """A rule that does not hold has failed. Anything else that goes wrong is an error."""
    if hasattr(report, "wasxfail"):
        return "xfailed"
    is_verdict = error is None or isinstance(error, AssertionError | Unsupported | UnavailableError)
    return report.outcome if is_verdict else "error"


def _message(report: pytest.TestReport, error: BaseException | None) -> str:
    """Only words that we wrote: a traceback, a log's end or a server's reply could quote a prompt."""
    if hasattr(report, "wasxfail"):
        return str(report.wasxfail)
    if report.skipped:
        return skip_reason(report)
    if isinstance(error, EngineError):
        return str(error).partition("\n")[0]
    if isinstance(error, CheckFailure | InputError):
        return str(error)
    if error:
        return f"{type(error).__name__}; the terminal has the traceback"
    return (
        f"passed, but is a known deviation. Remove it from the list: {report.longrepr}"
        if report.failed
        else ""
    )
