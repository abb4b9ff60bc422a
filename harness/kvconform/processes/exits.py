"""Explains why a process died, from its exit status and its log."""

import re
import signal
from collections.abc import Sequence

_NATIVE_CRASHES = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV)
_ERROR_LINE = re.compile(r"(Error|Exception)(: |$)|\berror: ")
# vLLM's API server ends with such an error after an engine core has failed, and it names no cause.
_POINTS_TO_ANOTHER_ERROR = re.compile(r"root cause|EngineDeadError")


def describe_status(status: int) -> str:
    """Return an exit status with its meaning, as in "status 3: it exited with an error"."""
    killer = _signal_in(status)
    if killer == signal.SIGKILL:
        meaning = "it was killed by SIGKILL, which usually comes from the out-of-memory killer"
    elif killer in _NATIVE_CRASHES:
        meaning = f"it crashed in native code ({killer.name})"
    elif killer:
        meaning = f"it was killed by {killer.name}"
    elif status:
        meaning = "it exited with an error"
    else:
        meaning = "it exited without reporting an error"
    return f"status {status}: {meaning}"


def next_step(status: int | None) -> str:
    """Return a sentence that says what to do about a process that failed, with this status if it exited."""
    killer = _signal_in(status) if status else None
    if killer == signal.SIGKILL:
        return "Free some memory or raise the container's memory limit, and run again."
    if killer and killer not in _NATIVE_CRASHES:
        return "Find out what sent that signal, such as a job's time limit, and run again."
    return "Look for the cause in the end of its log, which is printed in the terminal."


def last_error(log_lines: Sequence[str]) -> str | None:
    """Return the last line of a log that reports an error, preferring a line that names the cause."""
    errors = [line for line in log_lines if _ERROR_LINE.search(line)]
    causes = [line for line in errors if not _POINTS_TO_ANOTHER_ERROR.search(line)]
    return (causes or errors)[-1] if errors else None


def _signal_in(status: int) -> signal.Signals | None:
    """Return the signal that a status stands for: a shell's 128 + N, or Python's -N."""
    try:
        return signal.Signals(-status if status < 0 else status - 128)
    except ValueError:
        return None
