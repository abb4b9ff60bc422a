"""Records each error that may end a server, and who is at fault. processes/failures.py reads the records."""

import argparse
import logging
import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from .hooks import attempted_hooks, describe_error
from .protocol import FAILURES_FILE, FailureNote, FailurePlace, encode

_PACKAGE_FOLDER = Path(__file__).parent
# These modules are on the stack while vLLM runs normally, so their frames do not put kvconform at fault.
_CALLERS_OF_VLLM = frozenset(
    _PACKAGE_FOLDER / f"{name}.py"
    for names in (
        "parent failures scheduler burst_scheduler ranks lmcache_server",
        "simulation/main simulation/loop simulation/cores simulation/startup simulation/sidecar",
        "simulation/skipping",
    )
    for name in names.split()
)
# An error in these paths is kvconform's fault: the weightless worker or platform should have replaced the
# code, or only a GPU can run it.
_REPLACED_OR_GPU_CODE = re.compile(
    r"/(vllm/(v1/(worker/|executor/|serial_utils)|platforms/|model_executor/)|torch/|triton/)"
)
_DEPENDENCY_PATH = re.compile(r"/site-packages/(?!vllm/)")
# This matches any module of vLLM or LMCache, except modules of kernels.
_ENGINE_MODULE = re.compile(r"(lmcache|vllm)(\.(?!c_ops)[a-z]\w*)+")
_CONNECTOR_PATH = re.compile(r"/(lmcache/.*integration|kv_connector)/")
_MENTIONS_KVCONFORM_OR_GPU = re.compile(
    r"Weightless|kvconform|(?i:\b(lib)?(cuda|nvidia|rocm|triton|platform)\b)"
)


class SilentEngineFault(Exception):
    """A fault of the release that would otherwise go unnoticed, so kvconform's code raises it."""


@contextmanager
def recording_errors() -> Iterator[None]:
    """Record errors that are raised or logged in a server's main function, and in processes that it forks."""
    server_pid = os.getpid()
    make_record = logging.getLogRecordFactory()
    refuse = argparse.ArgumentParser.error

    def make_and_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if record.levelno >= logging.ERROR and record.exc_info and record.exc_info[1]:
            record_error("logged" if os.getpid() == server_pid else "engine", record.exc_info[1])
        return record

    def record_and_refuse(parser: argparse.ArgumentParser, message: str) -> NoReturn:
        _write_note("usage", False, message)
        refuse(parser, message)

    logging.setLogRecordFactory(make_and_record)
    argparse.ArgumentParser.error = record_and_refuse  # type: ignore[method-assign, assignment]
    try:
        yield
    except Exception as error:
        record_error("server", error)
        raise


def _write_note(where: FailurePlace, is_kvconform_fault: bool, reason: str) -> None:
    with Path(FAILURES_FILE).open("ab") as notes:
        notes.write(encode(FailureNote(where, is_kvconform_fault, reason)) + b"\n")


def record_error(where: FailurePlace, error: BaseException) -> None:
    """Record an error as kvconform's fault or the release's, unless the machine or environment caused it."""
    if isinstance(error, OSError | MemoryError):  # These errors come from the machine.
        return
    if release_error := next(filter(_is_release_fault, _cause_chain(error)), None):
        _write_note(where, False, _reason(release_error))
    elif kvconform_error := next(filter(_may_be_kvconform_fault, _cause_chain(error)), None):
        _write_note(where, True, _reason(kvconform_error))
    elif _is_from_importing_a_dependency(error):  # The environment is broken, whatever the flags are.
        return
    elif missing := [hook.name for hook in attempted_hooks() if hook.changes_hits and hook.problem]:
        cause = f'kvconform\'s hook "{missing[0]}" did not apply'
        _write_note(where, True, f"{cause}, and then this error occurred: {_reason(error)}")
    else:
        _write_note(where, False, _reason(error))


def _is_from_importing_a_dependency(error: BaseException) -> bool:
    frames = traceback.extract_tb(error.__traceback__)
    return any(frame.name == "<module>" and _DEPENDENCY_PATH.search(frame.filename) for frame in frames)


def _cause_chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _is_release_fault(error: BaseException) -> bool:
    """Return whether an error is certainly the release's fault.

    That is a `SilentEngineFault`, or a KV connector's failed import of a vLLM or LMCache module. Releases of
    vLLM and LMCache that do not fit each other would fail on a GPU too.
    """
    files = [
        frame.filename
        for frame in traceback.extract_tb(error.__traceback__)
        if "importlib" not in frame.filename
    ]
    missing = isinstance(error, ImportError) and _ENGINE_MODULE.fullmatch(error.name or "")
    return isinstance(error, SilentEngineFault) or bool(
        missing and files and _CONNECTOR_PATH.search(files[-1])
    )


def _may_be_kvconform_fault(error: BaseException) -> bool:
    """Return whether an error may be kvconform's fault.

    Doubtful cases count as kvconform's, because blaming vLLM blocks an upgrade.
    """
    files = [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)] or [Path()]
    return bool(
        isinstance(error, ImportError)  # kvconform leaves the kernels out of the environment.
        or type(getattr(error, "obj", None)).__module__.startswith(f"{__package__}.")
        or any(file.is_relative_to(_PACKAGE_FOLDER) and file not in _CALLERS_OF_VLLM for file in files)
        or files[-1].is_relative_to(_PACKAGE_FOLDER)
        or _REPLACED_OR_GPU_CODE.search(str(files[-1]))
        or _MENTIONS_KVCONFORM_OR_GPU.search(_first_sentence(error))
    )


def _first_sentence(error: BaseException) -> str:
    """Return the first sentence of an error's message, without any paths.

    The advice that follows may mention GPUs, and a path may contain "kvconform". Either would wrongly put
    kvconform at fault.
    """
    return re.sub(r"\S*/\S*", "", _reason(error).partition(". ")[0])


def _reason(error: BaseException) -> str:
    """Return a one-line description of an error."""
    # pydantic's full message quotes the whole config.
    if callable(problems := getattr(error, "errors", None)):
        first = problems()[0]
        reason = ": ".join([*map(str, first["loc"]), first["msg"].removeprefix("Value error, ")])
        return reason.partition("\n")[0]
    if str(error) or not (frames := traceback.extract_tb(error.__traceback__)):
        return describe_error(error)
    return f"{describe_error(error)} in {frames[-1].name}"
