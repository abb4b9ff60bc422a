"""This check compares a case's dataset with its snapshot, which is a committed summary of the dataset."""

from pathlib import Path
from typing import Any

from syrupy.assertion import SnapshotAssertion
from syrupy.data import SnapshotCollections
from syrupy.extensions.single_file import SingleFileSnapshotExtension, WriteMode

from kvconform.cases.case import Case
from kvconform.cases.folder import CaseFolder
from kvconform.cases.snapshot import snapshot_path, snapshot_text
from kvconform.cases.snapshot_diff import snapshot_difference
from kvconform.checks.marks import applies_to
from kvconform.support.files import text_lines


def _snapshot_extension(path: Path) -> type[SingleFileSnapshotExtension]:
    """Return a syrupy extension that stores its snapshot at `path`."""

    class CaseSnapshotExtension(SingleFileSnapshotExtension):
        """A syrupy extension that keeps one case's snapshot in a text file beside the case file."""

        _write_mode = WriteMode.TEXT

        @classmethod
        def get_location(cls, **_: Any) -> str:
            return str(path)

        @classmethod
        def matches_test_location(cls, **_: Any) -> bool:
            return True

        def read_snapshot_data_from_location(self, **_: Any) -> str | None:
            return "".join(text_lines(path)) if path.exists() else None

        def discover_snapshots(self, **_: Any) -> SnapshotCollections:
            """Report no snapshots, or syrupy would delete those of the cases that were not run, as unused."""
            return SnapshotCollections()

    return CaseSnapshotExtension


@applies_to(lambda case: case.snapshot)
def test_snapshot(kv_case: Case, kv_folder: CaseFolder, snapshot: SnapshotAssertion) -> None:
    """Each request's arrival time, lengths, ideal hit and prompt hash match the committed snapshot."""
    path = snapshot_path(kv_case)
    text = snapshot_text(kv_case, kv_folder)
    is_same = text == snapshot.use_extension(_snapshot_extension(path))
    assert is_same or path.exists(), (
        f"{kv_case.id} has no snapshot yet. Run with --snapshot-update to write it."
    )
    assert is_same, (
        f"{kv_case.id} differs from its snapshot. If the change is intended, run with --snapshot-update.\n"
        + snapshot_difference("".join(text_lines(path)), text, kv_case.snapshot == "hashed")
    )
