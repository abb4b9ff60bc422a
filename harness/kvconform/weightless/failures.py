"""Notes each error that may end a server, and whose it is. processes/failures.py reads the notes."""

import argparse
import logging
import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from .hooks import described, tried
from .protocol import FAILURES_FILE, FailureNote, FailurePlace, encode

_OURS = Path(__file__).parent
# These stand on the stack while vLLM does its own work.
_CALLERS_OF_VLLM = frozenset(
    _OURS / f"{name}.py"
    for names in (
        "parent failures scheduler burst_scheduler ranks lmcache_server",
        "simulation/main simulation/loop simulation/cores simulation/startup simulation/sidecar",
    )
    for name in names.split()
)
# What a worker or a platform should have provided, and what only a GPU would run.
_IN_OUR_PLACE = re.compile(
    r"/(vllm/(v1/(worker/|executor/|serial_utils)|platforms/|model_executor/)|torch/|triton/)"
)
_A_DEPENDENCY = re.compile(r"/site-packages/(?!vllm/)")
_OF_THE_PAIR = re.compile(r"(lmcache|vllm)(\.(?!c_ops)[a-z]\w*)+")  # and no module of kernels
_A_CONNECTOR = re.compile(r"/(lmcache/.*integration|kv_connector)/")
_ABOUT_US = re.compile(r"Weightless|kvconform|(?i:\b(lib)?(cuda|nvidia|rocm|triton|platform)\b)")


class SilentEngineFault(Exception):
    """Our code raises it, about what the release would let pass in silence."""


@contextmanager
def noting() -> Iterator[None]:
    """Around a server's main function. The processes that it forks go on noting."""
    server, make_record, refuse = os.getpid(), logging.getLogRecordFactory(), argparse.ArgumentParser.error

    def make_and_note(*args: Any, **named: Any) -> logging.LogRecord:
        record = make_record(*args, **named)
        if record.levelno >= logging.ERROR and record.exc_info and record.exc_info[1]:
            note_error("logged" if os.getpid() == server else "engine", record.exc_info[1])
        return record

    def note_and_refuse(parser: argparse.ArgumentParser, message: str) -> NoReturn:
        _note("usage", False, message)
        refuse(parser, message)

    logging.setLogRecordFactory(make_and_note)
    argparse.ArgumentParser.error = note_and_refuse  # type: ignore[method-assign, assignment]
    try:
        yield
    except Exception as error:
        note_error("server", error)
        raise


def _note(where: FailurePlace, is_ours: bool, reason: str) -> None:
    with Path(FAILURES_FILE).open("ab") as notes:
        notes.write(encode(FailureNote(where, is_ours, reason)) + b"\n")


def note_error(where: FailurePlace, error: BaseException) -> None:
    if isinstance(error, OSError | MemoryError):  # those are the machine's
        return
    if theirs := next(filter(_is_theirs, _with_its_causes(error)), None):
        _note(where, False, _reason(theirs))
    elif ours := next(filter(_is_ours, _with_its_causes(error)), None):
        _note(where, True, _reason(ours))
    elif _is_from_importing_a_dependency(error):  # the environment's, whatever the flags are
        return
    elif missing := [hook.name for hook in tried() if hook.changes_hits and hook.problem]:
        _note(where, True, f'Our hook "{missing[0]}" did not apply, and then: {_reason(error)}')
    else:
        _note(where, False, _reason(error))


def _is_from_importing_a_dependency(error: BaseException) -> bool:
    frames = traceback.extract_tb(error.__traceback__)
    return any(frame.name == "<module>" and _A_DEPENDENCY.search(frame.filename) for frame in frames)


def _with_its_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _is_theirs(error: BaseException) -> bool:
    """Where vLLM and LMCache do not fit each other, they would not on a GPU either."""
    files = [
        frame.filename
        for frame in traceback.extract_tb(error.__traceback__)
        if "importlib" not in frame.filename
    ]
    missing = isinstance(error, ImportError) and _OF_THE_PAIR.fullmatch(error.name or "")
    return isinstance(error, SilentEngineFault) or bool(missing and files and _A_CONNECTOR.search(files[-1]))


def _is_ours(error: BaseException) -> bool:
    """In doubt it is, since blaming vLLM blocks an upgrade."""
    files = [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)] or [Path()]
    return bool(
        isinstance(error, ImportError)  # kernels are left out of the environment
        or type(getattr(error, "obj", None)).__module__.startswith(f"{__package__}.")
        or any(file.is_relative_to(_OURS) and file not in _CALLERS_OF_VLLM for file in files)
        or files[-1].is_relative_to(_OURS)
        or _IN_OUR_PLACE.search(str(files[-1]))
        or _ABOUT_US.search(_complaint(error))
    )


def _complaint(error: BaseException) -> str:
    """Without the advice that follows it, which may speak of GPUs, and without paths, which may be ours."""
    return re.sub(r"\S*/\S*", "", _reason(error).partition(". ")[0])


def _reason(error: BaseException) -> str:
    if callable(problems := getattr(error, "errors", None)):  # pydantic's own text quotes the whole config
        first = problems()[0]
        reason = ": ".join([*map(str, first["loc"]), first["msg"].removeprefix("Value error, ")])
        return reason.partition("\n")[0]
    if str(error) or not (frames := traceback.extract_tb(error.__traceback__)):
        return described(error)
    return f"{described(error)} in {frames[-1].name}"
