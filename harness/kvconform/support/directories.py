"""The locations of kvconform's built-in data and of its cache folder."""

import os
from collections.abc import Callable
from pathlib import Path

import platformdirs
from filelock import FileLock

from kvconform.support.files import user_path
from kvconform.support.outputs import atomic_folder, writing

# Links are not resolved, because pytest must see the path by which the package was imported.
_PACKAGE = Path(__file__).absolute().parents[1]
# A wheel carries the data inside the package; a checkout has it at the top level.
DATA = _PACKAGE / "data" if (_PACKAGE / "data" / "schemas").is_dir() else _PACKAGE.parents[1]
SCHEMAS = DATA / "schemas"
FIXTURES = DATA / "fixtures"
BUILT_IN_CASES = DATA / "cases"
CHECKS = _PACKAGE / "checks"


def cache_dir(*parts: str) -> Path:
    """Return a path inside kvconform's cache folder, which KVCONFORM_CACHE can move."""
    root = os.environ.get("KVCONFORM_CACHE") or platformdirs.user_cache_dir("kvconform")
    return user_path(root).joinpath(*parts).absolute()


def build_once(folder: Path, build: Callable[[Path], object]) -> Path:
    """Return `folder`, after calling `build` to fill it unless some process already has."""
    if not folder.is_dir():
        with writing(folder):
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{folder}.lock"):
                if not folder.is_dir():
                    with atomic_folder(folder) as staging:
                        build(staging)
    return folder
