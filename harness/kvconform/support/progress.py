"""Shows what a long command is doing and how much is left, as a bar in a terminal or else as lines."""

import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from tqdm import tqdm

from kvconform.support.wording import duration_text

T = TypeVar("T")
FOLDER_VARIABLE = "KVCONFORM_PROGRESS"
"""The variable that names the folder in which a run of the checks reports progress to its parent process."""
HOLD_FILE, FIRST_RECORD_FILE = "hold", "first-record.json"
"""While that folder has the first file, a run pauses after the user's load, and writes the second."""
_LINE_AFTER_S = 3
_REPEAT_AFTER_S = 20
_MEASURE_FOR_S = 3
_BAR = "{desc}: {percentage:3.0f}%|{bar:20}| {n}/{total_fmt} {unit} [{elapsed}]{postfix}"


def progress(items: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
    """Yield the items, with a bar on standard error if that is a terminal and they take over a second."""
    total = total or (len(items) if isinstance(items, Sized) else None)
    bar = tqdm(items, desc=label, total=total, unit=" requests", disable=None, delay=1, leave=False)
    return _report_each(bar, label, total) if FOLDER_VARIABLE in os.environ else iter(bar)


def _report_each(items: Iterable[T], label: str, total: int | None) -> Iterator[T]:
    """Yield the items, and report how many have been reached to the parent process."""
    with report_request_progress(label, total) as report:
        for done, item in enumerate(items):
            report(done + 1)
            yield item


class _TimeLeft:
    """Estimates the time that a task still needs, from its rate since it first made progress."""

    def __init__(self) -> None:
        self._first: tuple[float, int] | None = None

    def text(self, done: int, total: int) -> str:
        """Return a text such as "about 2 min left", or "" while the rate is not known."""
        now = time.monotonic()
        if done and not self._first:
            self._first = now, done
        started, done_then = self._first or (now, done)
        if done <= done_then or now < started + _MEASURE_FOR_S:
            return ""
        return f"about {duration_text((now - started) * (total - done) / (done - done_then))} left"


@contextmanager
def report_request_progress(label: str, total: int | None) -> Iterator[Callable[[int], str]]:
    """Yield a function that reports which request the work has reached, and returns the reported text.

    The text changes at most once per second.
    """
    reported_at, time_left, text = time.monotonic(), _TimeLeft(), ""

    def report(reached: int) -> str:
        nonlocal reported_at, text
        if time.monotonic() > reported_at + 1:
            text = f"{label} request {reached:,}"
            if total:
                text = ", ".join(filter(None, [f"{text} of {total:,}", time_left.text(reached, total)]))
            _write_progress_file("detail", text)
            reported_at = time.monotonic()
        return text

    with report_detail(""):
        yield report


@contextmanager
def report_detail(text: str) -> Iterator[None]:
    """Report `text` to the parent process as the current step, while the `with` block runs."""
    _write_progress_file("detail", text)
    try:
        yield
    finally:
        _write_progress_file("detail", "")


def report_activity(text: str) -> None:
    """Report to the parent process what this run of the checks is working on."""
    _write_progress_file("activity", text)


def report_count(done: int, total: int) -> None:
    """Report to the parent process how many of the checks are done."""
    _write_progress_file("count", f"{done} {total}")


def _write_progress_file(name: str, text: str) -> None:
    """Replace one file in the progress folder, if the parent process named such a folder."""
    if FOLDER_VARIABLE in os.environ and threading.current_thread() is threading.main_thread():
        with suppress(OSError):  # An xdist worker may be on another machine.
            partial = Path(os.environ[FOLDER_VARIABLE], f"{name}.{os.getpid()}")
            partial.write_text(text)
            partial.replace(partial.with_name(name))


@dataclass(frozen=True)
class ProgressStatus:
    """What a task is doing, and how many of its units are done. A `total` of 0 means unknown."""

    activity: str
    done: int = 0
    total: int = 0


def read_progress_status(folder: Path) -> ProgressStatus:
    """Return the status that a run of the checks has reported in its progress folder."""

    def read(name: str) -> str:
        path = folder / name
        return path.read_text() if path.exists() else ""

    activity = ", ".join(filter(None, [read("activity") or "collecting the checks", read("detail")]))
    return ProgressStatus(activity, *map(int, read("count").split()))


class ProgressMeter:
    """Shows a task's status from a background thread, so that it updates while the caller waits."""

    def __init__(
        self, name: str, unit: str, status: Callable[[], ProgressStatus], started: float | None = None
    ) -> None:
        self._started = started or time.monotonic()
        self._name = name
        self._unit = unit
        self._status = status
        self._has_ended = threading.Event()
        self._thread = threading.Thread(
            target=self._draw_bar if sys.stderr.isatty() else self._print_lines, daemon=True
        )

    def __enter__(self) -> "ProgressMeter":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._has_ended.set()
        self._thread.join()

    def _draw_bar(self) -> None:
        with tqdm(desc=self._name, unit=self._unit, bar_format=_BAR, leave=False, dynamic_ncols=True) as bar:
            while not self._has_ended.wait(0.2):
                status = self._status()
                bar.n = status.done
                bar.total = status.total or None
                bar.set_postfix_str(status.activity)

    def _print_lines(self) -> None:
        """Print the status as plain lines: soon after the activity changes, and seldom while it does not."""
        printed_at = -math.inf
        printed_activity = None
        while not self._has_ended.wait(0.2):
            status = self._status()
            now = time.monotonic()
            activity = status.activity.partition(",")[0]
            delay_s = _REPEAT_AFTER_S if activity == printed_activity else _LINE_AFTER_S
            is_finished = 0 < status.total == status.done and printed_activity is not None
            if not is_finished and now > printed_at + delay_s:
                left = ""
                if status.total:
                    left = f"{status.total - status.done} of {status.total} {self._unit} left, "
                say(f"{self._name}: {status.activity} ({left}{now - self._started:.0f} s so far)")
                printed_activity = activity
                printed_at = now


def say(text: str) -> None:
    """Print a message on standard error without breaking a progress bar."""
    tqdm.write(f"kvconform: {text}", file=sys.stderr)
    sys.stderr.flush()
