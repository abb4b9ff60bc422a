"""Reads files within size limits, and turns each failure into an error that names the file."""

import gzip
import hashlib
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from kvconform.errors import InputError
from kvconform.support import limits

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

ZSTD_SUFFIXES = (".zst", ".zstd")


class TruncatedFile(InputError):
    """A compressed file ends early, which also happens while it is still being written."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failure to read `path` into an InputError that names it."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    except (EOFError, zlib.error, gzip.BadGzipFile, zstd.ZstdError) as error:
        error_type = TruncatedFile if isinstance(error, EOFError) else InputError
        compression = "gzip" if is_gzip(path) else "zstd"
        raise error_type(f"{path}: truncated or damaged {compression} data: {error}") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def user_path(text: str | os.PathLike[str]) -> Path:
    """Return a path that the user typed, with ~ expanded to the home folder."""
    if "\0" in os.fspath(text):
        raise InputError(f"{text!r}: a path cannot hold a NUL character")
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise InputError(
            f"{text}: there is no such user, or the user has no home folder. Give the full path."
        ) from None


def is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


@contextmanager
def open_text(path: Path, errors: str = "strict") -> Iterator[TextIO]:
    """Open a UTF-8 file for reading, and decompress it if its name ends in .gz or .zst."""
    opener: Any = open
    if is_gzip(path):
        opener = gzip.open
    elif path.suffix.lower() in ZSTD_SUFFIXES:
        opener = zstd.open
    with reading(path), opener(path, "rt", encoding="utf-8-sig", errors=errors) as file:
        yield file


def read_whole_text(path: Path, max_characters: int) -> str:
    """Return all of a file's text, or raise InputError if it has more than `max_characters`."""
    with open_text(path) as file:
        text = file.read(max_characters + 1)
    if len(text) > max_characters:
        raise InputError(
            f"{path}: over the limit of {max_characters:,} characters. Check that this is the right file."
        )
    return text


def text_lines(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        yield from bounded_lines(file, path)


def bounded_lines(file: TextIO, path: Path) -> Iterator[str]:
    """Yield an open file's lines, and raise InputError at a line that is over the length limit."""
    for number, line in enumerate(iter(lambda: file.readline(limits.LINE_CHARACTERS + 1), ""), 1):
        if len(line) > limits.LINE_CHARACTERS:
            raise InputError(
                f"{path}, line {number}: over the limit of {limits.LINE_CHARACTERS:,} characters per line. "
                "Check that the file has one record on each line."
            )
        yield line


def file_sha256(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def files_under(folder: Path) -> list[Path]:
    """Return every file in a folder at any depth, sorted.

    Symbolic links are followed, and a folder that cannot be read raises InputError.
    """
    files: list[Path] = []
    seen = set()
    pending = [folder]
    while pending:
        current = pending.pop()
        with reading(current):
            if (real := current.resolve()) in seen:
                continue
            seen.add(real)
            for path in sorted(current.iterdir(), reverse=True):
                if path.is_dir():
                    pending.append(path)
                else:
                    files.append(path)
    return sorted(files)
