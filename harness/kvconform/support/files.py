"""Reading with clear errors, and writing whole or not at all."""

import gzip
import hashlib
import shutil
import tempfile
import uuid
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from kvconform.errors import InputError
from kvconform.support import limits


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failure to read `path` into an InputError that names it."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path}: truncated or damaged gzip data: {error}") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def text_lines(path: Path) -> Iterator[str]:
    """The lines of a UTF-8 file, gzipped if it is named so."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with reading(path), opener(path, "rt", encoding="utf-8-sig") as file:
        for number, line in enumerate(iter(lambda: file.readline(limits.LINE_CHARACTERS + 1), ""), 1):
            if len(line) > limits.LINE_CHARACTERS:
                raise InputError(
                    f"{path}, line {number}: over the limit of {limits.LINE_CHARACTERS:,} characters a line"
                )
            yield line


def file_sha256(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def refuse_overwriting(output: Path, inputs: Iterable[Path]) -> None:
    if any(output.resolve() == path.resolve() for path in inputs):
        raise InputError(f"{output}: this is also an input. Write somewhere else.")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot write: {error.strerror or error}. Nothing was changed.") from None


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only when the block ends well."""
    with writing(path):
        if path.exists() and not path.is_file():
            # A pipe or a device cannot be replaced, only written to.
            with path.open("wb") as file:
                yield file
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            with partial.open("wb") as file:
                if target.exists():
                    shutil.copymode(target, partial)  # a file of prompts may have been made private
                yield file
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text.encode())


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """A folder beside `path` that becomes `path`, which must be absent or empty, when the block ends well."""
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
    """A staging folder whose `names` replace those under `root` together. Other files there stay."""
    with writing(root):
        created = not root.exists()
        root.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(dir=root, prefix=".partial-"))
        try:
            for name in names:
                (staging / name).parent.mkdir(parents=True, exist_ok=True)
            yield staging
            _swap_in(staging, root, names)
        except BaseException:
            if created:
                shutil.rmtree(root, ignore_errors=True)
            raise
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _swap_in(staging: Path, root: Path, names: tuple[str, ...]) -> None:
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
