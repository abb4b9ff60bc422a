"""The folder that a gate leaves."""

from dataclasses import dataclass
from pathlib import Path

from kvconform.errors import InputError
from kvconform.gating.sides import Side, Stored
from kvconform.records.record import RunRecord
from kvconform.records.storage import record_text
from kvconform.reports.model import Report
from kvconform.reports.outputs import write_reports
from kvconform.reports.run import run_report
from kvconform.support.outputs import refuse_clashes, refuse_unwritable, write_text

_SIDES = ("old", "new")


@dataclass(frozen=True)
class Results:
    folder: Path
    old: Side
    new: Side
    also_record: Path | None
    also_html: Path | None
    also_markdown: Path | None

    @property
    def _records(self) -> dict[str, Path]:
        """A stored record that already lies in its place stays as it is."""
        paths = {name: self.folder / f"{name}.json" for name in _SIDES}
        return {
            name: path
            for (name, path), side in zip(paths.items(), (self.old, self.new), strict=True)
            if not (isinstance(side, Stored) and path.exists() and path.samefile(side.path))
        }

    @property
    def _files(self) -> list[Path]:
        reports = ("old.html", "new.html", "verdict.html", "verdict.md")
        return [*self._records.values(), *(self.folder / name for name in reports)]

    def refuse_unusable(self, inputs: list[Path]) -> None:
        if self.folder.exists() and not self.folder.is_dir():
            raise InputError(f"--out {self.folder}: not a folder")
        outputs = [*self._files, *filter(None, [self.also_record, self.also_html, self.also_markdown])]
        refuse_unwritable(outputs)
        refuse_clashes(
            outputs, [*inputs, *(side.path for side in (self.old, self.new) if isinstance(side, Stored))]
        )

    def clear(self) -> None:
        """So that nothing of an earlier gate is taken for this one's."""
        for path in self._files:
            path.unlink(missing_ok=True)

    def write_runs(self, old: RunRecord, new: RunRecord) -> None:
        self.clear()
        for name, record in zip(_SIDES, (old, new), strict=True):
            if name in self._records:
                write_text(self._records[name], record_text(record))
            write_reports(run_report(record), self.folder / f"{name}.html", None)
        if self.also_record:
            write_text(self.also_record, record_text(new))

    def write_verdict(self, verdict: Report) -> None:
        write_reports(verdict, self.folder / "verdict.html", self.folder / "verdict.md")
        write_reports(verdict, self.also_html, self.also_markdown)
