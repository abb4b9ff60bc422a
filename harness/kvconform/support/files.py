"""Reading files, with clear errors."""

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
    """A packed file ends early, as it does while it is being written."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failure to read `path` into an InputError that names it."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    except (EOFError, zlib.error, gzip.BadGzipFile, zstd.ZstdError) as error:
        kind = TruncatedFile if isinstance(error, EOFError) else InputError
        raise kind(
            f"{path}: truncated or damaged {'gzip' if is_gzip(path) else 'zstd'} data: {error}"
        ) from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def user_path(text: str | os.PathLike[str]) -> Path:
    """A path as someone typed it, with ~ for a home folder."""
    if "\0" in os.fspath(text):
        raise InputError(f"{text!r}: a path cannot hold a NUL character")
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise InputError(f"{text}: there is no such user, or it has no home folder") from None


def is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


@contextmanager
def open_text(path: Path, errors: str = "strict") -> Iterator[TextIO]:
    """A UTF-8 file, unpacked if it is named .gz or .zst."""
    opener: Any = gzip.open if is_gzip(path) else zstd.open if path.suffix.lower() in ZSTD_SUFFIXES else open
    with reading(path), opener(path, "rt", encoding="utf-8-sig", errors=errors) as file:
        yield file


def whole_text(path: Path, most_characters: int) -> str:
    with open_text(path) as file:
        text = file.read(most_characters + 1)
    if len(text) > most_characters:
        raise InputError(f"{path}: over the limit of {most_characters:,} characters")
    return text


def text_lines(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        yield from bounded_lines(file, path)


def bounded_lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(limits.LINE_CHARACTERS + 1), ""), 1):
        if len(line) > limits.LINE_CHARACTERS:
            raise InputError(
                f"{path}, line {number}: over the limit of {limits.LINE_CHARACTERS:,} characters a line"
            )
        yield line


def file_sha256(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def files_under(folder: Path) -> list[Path]:
    """Every file at any depth, in order. Links are followed, and a folder that cannot be read is an error."""
    files: list[Path] = []
    seen, pending = set(), [folder]
    while pending:
        current = pending.pop()
        with reading(current):
            if (real := current.resolve()) in seen:
                continue
            seen.add(real)
            for path in sorted(current.iterdir(), reverse=True):
                (pending if path.is_dir() else files).append(path)
    return sorted(files)
