"""Runs a chat template, which is untrusted code, within limits of CPU time and memory."""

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
    """A chat template went over the limit of CPU time or memory that the message names.

    It does not derive from Exception, because Jinja catches those while it evaluates constant expressions.
    """


class _ResourceMeter:
    """Measures the CPU time and memory of one piece of work.

    Measuring starts at the first check, so short work pays nothing for it.
    """

    def __init__(self, seconds: float, max_bytes: int) -> None:
        self._seconds = seconds
        self._max_bytes = max_bytes
        self._start: tuple[float, int] | None = None

    def check(self) -> None:
        """Raise TemplateBudgetExceeded if the work is over its time, or MemoryError if over its memory."""
        now = time.thread_time()
        size = psutil.Process().memory_info().rss
        self._start = self._start or (now, size)
        if now - self._start[0] > self._seconds:
            raise TemplateBudgetExceeded(f"{self._seconds:.0f} s of CPU time")
        if size - self._start[1] > self._max_bytes:
            raise MemoryError


_active_meters: list[_ResourceMeter] = []


def within_budget(work: Callable[[], _Result], seconds: float, max_bytes: int) -> _Result:
    """Return the result of `work`, or raise TemplateBudgetExceeded if it takes too much time or memory."""
    meter = _ResourceMeter(seconds, max_bytes)
    try:
        if threading.current_thread() is not threading.main_thread():
            return _run_with_tracing(work, meter)
        # RLIMIT_AS also stops a single huge allocation. It is used only without other threads, because a
        # process that another thread started meanwhile would inherit the limit.
        if sum(not thread.daemon for thread in threading.enumerate()) == 1:
            return _run_with_memory_limit(lambda: _run_with_timer(work, meter), max_bytes)
        return _run_with_timer(work, meter)
    except MemoryError:
        raise TemplateBudgetExceeded(f"{max_bytes / 2**30:g} GiB of memory") from None


@functools.cache
def _install_timer_handler() -> None:
    signal.signal(signal.SIGVTALRM, lambda *_: _active_meters[-1].check() if _active_meters else None)


def _run_with_timer(work: Callable[[], _Result], meter: _ResourceMeter) -> _Result:
    """Run `work` on the main thread, while a CPU timer's signal checks the meter."""
    _install_timer_handler()
    _active_meters.append(meter)
    signal.setitimer(signal.ITIMER_VIRTUAL, _CHECK_EVERY_SECONDS, _CHECK_EVERY_SECONDS)
    try:
        return work()
    finally:
        _active_meters.pop()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _run_with_tracing(work: Callable[[], _Result], meter: _ResourceMeter) -> _Result:
    """Run `work` under a trace function that checks the meter.

    This is slower than a timer, but only the main thread gets signals.
    """
    due = time.monotonic() + _CHECK_EVERY_SECONDS

    def on_line(*_: Any) -> Any:
        nonlocal due
        if time.monotonic() > due:
            meter.check()
            due = time.monotonic() + _CHECK_EVERY_SECONDS
        return on_line

    previous_tracer = sys.gettrace()
    sys.settrace(on_line)
    try:
        return work()
    finally:
        sys.settrace(previous_tracer)


@ttl_cache(ttl=0.25)
def _address_space() -> int:
    return int(psutil.Process().memory_info().vms)


def _run_with_memory_limit(work: Callable[[], _Result], max_bytes: int) -> _Result:
    """Run `work` while the process's address space may grow by at most `max_bytes`, on Linux."""
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    limit = _address_space() + max_bytes
    if sys.platform != "linux" or (soft != resource.RLIM_INFINITY and soft <= limit):
        return work()
    resource.setrlimit(resource.RLIMIT_AS, (limit, hard))
    try:
        return work()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
