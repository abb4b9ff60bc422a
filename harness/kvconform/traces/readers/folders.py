"""Which files make up a trace."""

import os
from collections.abc import Iterable
from pathlib import Path

from kvconform.errors import InputError
from kvconform.support.files import ZSTD_SUFFIXES, reading, user_path

PathLike = str | os.PathLike[str]
_PACKED = ("", ".gz", *ZSTD_SUFFIXES)
_SUFFIXES = (*(kind + packing for kind in (".jsonl", ".json", ".csv") for packing in _PACKED), ".parquet")


def trace_files(paths: Iterable[PathLike]) -> list[Path]:
    files: dict[str, Path] = {}
    for path in map(user_path, paths):
        found = [path]
        if path.is_dir():
            with reading(path):
                visible = (p for p in path.iterdir() if not p.name.startswith("."))
                found = sorted(p for p in visible if p.name.lower().endswith(_SUFFIXES) and not p.is_dir())
            found = [p for p in found if p.name.startswith("lookup_hashes_")] or found
            if not found:
                raise InputError(f"{path}: no .jsonl, .json, .csv or .parquet file is in this folder")
        files.update((os.path.realpath(file), file) for file in found)
    if not files:
        raise InputError("no trace file was given")
    return list(files.values())
