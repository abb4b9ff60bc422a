"""What a long command is doing, and how much is left: a bar in a terminal, and plain lines elsewhere."""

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

T = TypeVar("T")
FOLDER_VARIABLE = "KVCONFORM_PROGRESS"
"""Where a run of the checks tells the gate that started it how far it is."""
_LINE_AFTER_S, _REPEAT_AFTER_S = 3, 20
_BAR = "{desc}: {percentage:3.0f}%|{bar:20}| {n}/{total_fmt} {unit} [{elapsed}]{postfix}"


def progress(items: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
    """Show a bar on standard error, if that is a terminal and the work takes over a second."""
    total = total or (len(items) if isinstance(items, Sized) else None)
    shown = tqdm(items, desc=label, total=total, unit=" requests", disable=None, delay=1, leave=False)
    return _told(shown, label, total) if FOLDER_VARIABLE in os.environ else iter(shown)


def _told(items: Iterable[T], label: str, total: int | None) -> Iterator[T]:
    with counting(label, total) as tell:
        for done, item in enumerate(items):
            tell(done + 1)
            yield item


@contextmanager
def counting(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Gives a function that takes the number of the request that the work has reached."""
    told_at = time.monotonic()

    def tell(reached: int) -> None:
        nonlocal told_at
        if time.monotonic() > told_at + 1:
            _tell("detail", f"{label} request {reached:,}" + (f" of {total:,}" if total else ""))
            told_at = time.monotonic()

    with detail(""):
        yield tell


@contextmanager
def detail(text: str) -> Iterator[None]:
    _tell("detail", text)
    try:
        yield
    finally:
        _tell("detail", "")


def tell_activity(text: str) -> None:
    _tell("activity", text)


def tell_count(done: int, total: int) -> None:
    _tell("count", f"{done} {total}")


def _tell(name: str, text: str) -> None:
    if FOLDER_VARIABLE in os.environ and threading.current_thread() is threading.main_thread():
        with suppress(OSError):  # an xdist worker may be on another machine
            (own := Path(os.environ[FOLDER_VARIABLE], f"{name}.{os.getpid()}")).write_text(text)
            own.replace(own.with_name(name))


@dataclass(frozen=True)
class ProgressStatus:
    activity: str
    done: int = 0
    total: int = 0


def status_in(folder: Path) -> ProgressStatus:
    activity, more, count = (
        path.read_text() if (path := folder / name).exists() else ""
        for name in ("activity", "detail", "count")
    )
    doing = ", ".join(filter(None, [activity or "collecting the checks", more]))
    return ProgressStatus(doing, *map(int, count.split()))


class ProgressMeter:
    """Shows a status from a thread, so that it goes on while the caller waits for something."""

    def __init__(self, name: str, unit: str, status: Callable[[], ProgressStatus]) -> None:
        self._name, self._unit, self._status = name, unit, status
        self._has_ended = threading.Event()
        self._thread = threading.Thread(
            target=self._draw if sys.stderr.isatty() else self._write, daemon=True
        )

    def __enter__(self) -> "ProgressMeter":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._has_ended.set()
        self._thread.join()

    def _draw(self) -> None:
        with tqdm(desc=self._name, unit=self._unit, bar_format=_BAR, leave=False, dynamic_ncols=True) as bar:
            while not self._has_ended.wait(0.2):
                status = self._status()
                bar.n, bar.total = status.done, status.total or None
                bar.set_postfix_str(status.activity)

    def _write(self) -> None:
        started = time.monotonic()
        written = -math.inf
        shown = None
        while not self._has_ended.wait(0.2):
            status, now = self._status(), time.monotonic()
            is_news = status.activity.partition(",")[0] != shown
            is_finished = 0 < status.total == status.done and shown is not None
            if not is_finished and now > written + (_LINE_AFTER_S if is_news else _REPEAT_AFTER_S):
                left = f"{status.total - status.done} of {status.total} {self._unit} left, " * bool(
                    status.total
                )
                say(f"{self._name}: {status.activity} ({left}{now - started:.0f} s so far)")
                shown, written = status.activity.partition(",")[0], now


def say(text: str) -> None:
    tqdm.write(f"kvconform: {text}", file=sys.stderr)
    sys.stderr.flush()
