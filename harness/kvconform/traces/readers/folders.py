"""Expansion of the user's paths into the files that make up a trace."""

import os
from collections.abc import Iterable
from pathlib import Path

from kvconform.errors import InputError
from kvconform.support.files import ZSTD_SUFFIXES, files_under, reading, user_path

PathLike = str | os.PathLike[str]
_COMPRESSION_SUFFIXES = ("", ".gz", *ZSTD_SUFFIXES)
_TEXT_KINDS = (".jsonl", ".json", ".csv", ".har")
_SUFFIXES = (
    *(kind + compression for kind in _TEXT_KINDS for compression in _COMPRESSION_SUFFIXES),
    ".parquet",
)
_LOG_SUFFIXES = tuple(".log" + compression for compression in _COMPRESSION_SUFFIXES)


def trace_files(paths: Iterable[PathLike]) -> list[Path]:
    """Return the given files and the trace files in the given folders, without duplicates."""
    files: dict[str, Path] = {}
    for path in map(user_path, paths):
        found = [path]
        if path.is_dir():
            found = _files_in_folder(path)
        files.update((os.path.realpath(file), file) for file in found)
    if not files:
        raise InputError("no trace file was given. Name at least one file or folder.")
    return list(files.values())


def _files_in_folder(folder: Path) -> list[Path]:
    """Return a folder's trace files, searching its subfolders only if it has none itself.

    If any of the files are LMCache lookup logs, only those are returned.
    """
    with reading(folder):
        found = _with_suffixes(sorted(folder.iterdir()), _SUFFIXES)
    if not found:  # An export to a bucket has a subfolder for each day.
        deeper = files_under(folder)
        found = _with_suffixes(deeper, _SUFFIXES) or _with_suffixes(deeper, _LOG_SUFFIXES)
    if not found:
        raise InputError(
            f"{folder}: no .jsonl, .json, .csv, .parquet, .har or .log file is in this folder. "
            "If the trace has another extension, name the file itself."
        )
    return [path for path in found if path.name.startswith("lookup_hashes_")] or found


def _with_suffixes(paths: list[Path], suffixes: tuple[str, ...]) -> list[Path]:
    visible = (path for path in paths if not path.name.startswith("."))
    return [path for path in visible if path.name.lower().endswith(suffixes) and not path.is_dir()]
