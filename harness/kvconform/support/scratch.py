"""Temporary folders. They can hold a log's prompts, so a later run removes any that a killed run left."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "kvconform-"
_LOCK = ".in-use-by-kvconform"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a private temporary folder, which is locked for as long as this process uses it."""
    remove_abandoned_folders()
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as name,
        Path(name, ".new").open("w") as lock,
    ):
        fcntl.flock(lock, fcntl.LOCK_EX)
        # The file gets its name only now, so that no other run sees it unlocked.
        Path(name, ".new").rename(Path(name, _LOCK))
        yield Path(name)


def is_in_scratch_folder(path: Path) -> bool:
    """Return whether a file lies in a scratch folder, and so is deleted when the command ends."""
    return any((folder / _LOCK).exists() for folder in path.parents)


def remove_abandoned_folders() -> None:
    """Remove this user's scratch folders whose process has ended.

    The kernel releases a folder's lock however its process dies, so an unlocked folder is abandoned.
    """
    for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if path.is_symlink() or path.stat().st_uid != os.getuid():
                continue
            with (path / _LOCK).open("r+") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path)
