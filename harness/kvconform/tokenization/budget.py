"""Running a chat template, which is a program of someone else's, within limits of CPU time and memory."""

import functools
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import psutil
from cachetools.func import ttl_cache

_Result = TypeVar("_Result")
_CHECK_EVERY_SECONDS = 0.02


class TemplateBudgetExceeded(BaseException):
    """The work is over the limit that the message names.

    It is no Exception, as Jinja catches those while it works out constant expressions.
    """


class _ResourceMeter:
    """Measures one piece of work from its first check, so that short work costs no measurement."""

    def __init__(self, seconds: float, most_bytes: int) -> None:
        self._seconds, self._most_bytes = seconds, most_bytes
        self._start: tuple[float, int] | None = None

    def check(self) -> None:
        now, size = time.thread_time(), psutil.Process().memory_info().rss
        self._start = self._start or (now, size)
        if now - self._start[0] > self._seconds:
            raise TemplateBudgetExceeded(f"{self._seconds:.0f} s of CPU time")
        if size - self._start[1] > self._most_bytes:
            raise MemoryError


_running: list[_ResourceMeter] = []


def within_budget(work: Callable[[], _Result], seconds: float, most_bytes: int) -> _Result:
    """Return the result of `work`, or raise OverBudget once it has taken too much time or memory."""
    meter = _ResourceMeter(seconds, most_bytes)
    try:
        if threading.current_thread() is not threading.main_thread():
            return _checked_between_lines(work, meter)
        # The system's limit also stops one huge allocation. But a process that another thread started
        # meanwhile would inherit it.
        if sum(not one.daemon for one in threading.enumerate()) == 1:
            return _with_memory_limit(lambda: _checked_by_a_timer(work, meter), most_bytes)
        return _checked_by_a_timer(work, meter)
    except MemoryError:
        raise TemplateBudgetExceeded(f"{most_bytes / 2**30:g} GiB of memory") from None


@functools.cache
def _handle_the_timer() -> None:
    signal.signal(signal.SIGVTALRM, lambda *_: _running[-1].check() if _running else None)


def _checked_by_a_timer(work: Callable[[], _Result], meter: _ResourceMeter) -> _Result:
    _handle_the_timer()
    _running.append(meter)
    signal.setitimer(signal.ITIMER_VIRTUAL, _CHECK_EVERY_SECONDS, _CHECK_EVERY_SECONDS)
    try:
        return work()
    finally:
        _running.pop()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _checked_between_lines(work: Callable[[], _Result], meter: _ResourceMeter) -> _Result:
    """Only the main thread gets signals, so any other is traced, which is slower."""
    due = time.monotonic() + _CHECK_EVERY_SECONDS

    def on_line(*_: Any) -> Any:
        nonlocal due
        if time.monotonic() > due:
            meter.check()
            due = time.monotonic() + _CHECK_EVERY_SECONDS
        return on_line

    earlier = sys.gettrace()
    sys.settrace(on_line)
    try:
        return work()
    finally:
        sys.settrace(earlier)


@ttl_cache(ttl=0.25)
def _address_space() -> int:
    return int(psutil.Process().memory_info().vms)


def _with_memory_limit(work: Callable[[], _Result], most_bytes: int) -> _Result:
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    wanted = _address_space() + most_bytes
    if sys.platform != "linux" or (soft != resource.RLIM_INFINITY and soft <= wanted):
        return work()
    resource.setrlimit(resource.RLIMIT_AS, (wanted, hard))
    try:
        return work()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
