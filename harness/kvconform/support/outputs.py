"""Writes each output completely or not at all, and never over a file that is still needed."""

import gzip
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, TextIO, cast

from kvconform.errors import InputError, WriteError
from kvconform.support.files import is_gzip

_STANDARD_OUTPUT = 1
_MAX_SYMLINKS = 40
_UNSUPPORTED_SUFFIXES = (".bz2", ".xz", ".zst", ".zstd", ".zip", ".parquet")


def refuse_clashes(outputs: Iterable[Path | None], inputs: Iterable[Path] = ()) -> None:
    """Raise InputError if an output would replace an input or another output, or has an unsupported suffix.

    Call this before the work starts, so that the work is not wasted.
    """
    taken = dict.fromkeys(map(_identity, inputs), "this output file is also an input")
    for output in filter(None, outputs):
        if output.suffix.lower() in _UNSUPPORTED_SUFFIXES:
            raise InputError(
                f"{output}: kvconform writes no {output.suffix} files. "
                "End the name in .gz to compress it, or leave that suffix out."
            )
        if _is_device(output):
            continue
        if reason := taken.get(_identity(output)):
            raise InputError(f"{output}: {reason}. Write somewhere else.")
        if _open_descriptor(output) is None:
            taken[_identity(output)] = "two outputs would be written to this file"


def refuse_unwritable(outputs: Iterable[Path]) -> None:
    """Raise InputError if a file cannot be written at one of these paths."""
    for path in outputs:
        with writing(path):
            nearest = next(parent for parent in path.absolute().parents if parent.exists())
            may_write = os.access(path if path.exists() else nearest, os.W_OK)
            if path.is_dir() or not nearest.is_dir() or not may_write:
                raise InputError(
                    f"{path}: cannot write a file there. Name a file in a folder that you can write to."
                )


def _identity(path: Path) -> object:
    """Return a value that is equal for two paths to the same file, whether or not the file exists yet."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def _is_device(path: Path) -> bool:
    """Return whether the path exists and is not a regular file, such as a pipe or /dev/null."""
    with writing(path):
        return path.exists() and not path.is_file()


def _open_descriptor(path: Path) -> int | None:
    """Return the file descriptor that a path such as /dev/stdout stands for, or None for other paths."""
    for _ in range(_MAX_SYMLINKS):
        if path.name.isdecimal() and os.path.realpath(path.parent) == os.path.realpath("/dev/fd"):
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def message_stream(*outputs: Path | None) -> TextIO:
    """Return the stream to print to: standard output, or standard error if an output file goes there."""
    is_taken = any(_open_descriptor(output) == _STANDARD_OUTPUT for output in filter(None, outputs))
    return sys.stderr if is_taken else sys.stdout


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` into a WriteError that names it."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise WriteError(f"{path}: cannot write: {error.strerror or error}") from None


@contextmanager
def atomic_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Yield a binary file that replaces `path` only if the `with` block ends without an exception."""
    with writing(path):
        descriptor = _open_descriptor(path)
        if descriptor is not None or _is_device(path):
            # A device cannot be replaced. Reopening a descriptor by its name would also undo a shell's >>.
            with path.open("wb") if descriptor is None else os.fdopen(os.dup(descriptor), "wb") as file:
                yield file
            return
        target = Path(os.path.realpath(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            with partial.open("wb") as file:
                if target.exists():
                    # The user may have made a file of prompts private.
                    shutil.copymode(target, partial)
                yield file
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file as `atomic_bytes` does, and compress it if its name ends in .gz."""
    with atomic_bytes(path) as file:
        if is_gzip(path):
            # Without a name or a time, the same content gives the same bytes.
            with gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0) as packed:
                yield cast(IO[bytes], packed)
        else:
            yield file


def write_text(path: Path, text: str) -> None:
    """Write a text file atomically, and compress it if its name ends in .gz."""
    with atomic_file(path) as file:
        file.write(text.encode())


def write_together(texts: Mapping[Path, str | None]) -> None:
    """Write all these files, or none of them if the disk is full. A file whose text is None is removed."""
    with ExitStack() as stack:
        for path, text in texts.items():
            if text is not None:
                file = stack.enter_context(atomic_bytes(path))
                file.write(gzip.compress(text.encode(), mtime=0) if is_gzip(path) else text.encode())
                file.flush()
    for path in texts:
        if texts[path] is None:
            path.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a staging folder that becomes `path` if the `with` block ends without an exception.

    The staging folder is beside `path`, which must be absent or empty.
    """
    with writing(path):
        partial = path.resolve().with_name(f".{uuid.uuid4().hex}.partial")
        partial.mkdir(parents=True)
        try:
            yield partial
            partial.rename(path.resolve())
        finally:
            shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def atomic_files(root: Path, names: tuple[str, ...]) -> Iterator[Path]:
    """Yield a staging folder whose files `names` then replace those under `root` all together.

    Other files under `root` stay as they are.
    """
    with writing(root):
        new_folders = {folder for name in names for folder in (root / name).parents if not folder.exists()}
        root.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(dir=root, prefix=".partial-"))
        try:
            for name in names:
                (staging / name).parent.mkdir(parents=True, exist_ok=True)
            yield staging
            _swap_in(staging, root, names)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            # Only empty folders are removed, because another run may have written into a new one.
            for folder in sorted(new_folders, reverse=True):
                with suppress(OSError):
                    folder.rmdir()


def _swap_in(staging: Path, root: Path, names: tuple[str, ...]) -> None:
    """Move the staged files into `root`, and undo every move if one of them fails."""
    moves = []
    for index, name in enumerate(dict.fromkeys(names)):
        target = root / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.is_file():
            moves.append((target, staging / f"previous-{index}"))
            if (staging / name).exists():
                shutil.copymode(target, staging / name)
        if (staging / name).exists():
            moves.append((staging / name, target))
    try:
        for source, target in moves:
            source.replace(target)
    except BaseException:
        for source, target in reversed(moves):
            if not source.exists():
                target.replace(source)
        raise
