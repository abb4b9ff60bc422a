"""The folder that a gate leaves."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kvconform.errors import InputError
from kvconform.gating.sides import Side, Stored
from kvconform.records.compare import compare
from kvconform.records.policy import Policy
from kvconform.records.record import RunRecord
from kvconform.records.storage import load_record, record_text
from kvconform.reports.model import Report
from kvconform.reports.outputs import write_reports
from kvconform.reports.run import run_report
from kvconform.reports.text import markdown
from kvconform.support.outputs import refuse_clashes, refuse_unwritable, write_text, writing
from kvconform.support.seals import is_sealed, sealed

_SIDES = ("old", "new")
_RUN_PAGES = ("old.html", "new.html")
_VERDICTS = ("verdict.html", "verdict.md")
_EARLIER = "earlier"
_OUR_PAGE = re.compile(r"<!doctype html>.{0,400}<title>kvconform: ", re.DOTALL)
_OUR_VERDICT = re.compile(r"## (OK|BLOCKED|INCONCLUSIVE)\\: ")


def refuse_foreign(paths: list[Path]) -> None:
    for path in paths:
        if (path.exists() or path.is_symlink()) and not _is_ours(path):
            raise InputError(
                f"{path}: this is not what an earlier run of this command left, so it is not replaced. "
                "Move it, or give --out another folder."
            )


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    if path.suffix == ".json":
        # A gate leaves a page beside each record. One without is a baseline that someone keeps.
        if path.stem in _SIDES and not _is_ours(path.with_suffix(".html")):
            return False
        with suppress(InputError):
            return bool(load_record(path))
        return False
    if (is_unchanged := is_sealed(path)) is not None:
        return is_unchanged
    return bool(
        (_OUR_PAGE if path.suffix == ".html" else _OUR_VERDICT).match(path.read_text(errors="replace"))
    )


@dataclass(frozen=True)
class Results:
    folder: Path
    old: Side
    new: Side
    also_record: Path | None
    also_html: Path | None
    also_markdown: Path | None

    @property
    def earlier(self) -> Path:
        """Where the last gate that measured something has its files, once a later one has not."""
        return self.folder / _EARLIER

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
        return [*self._records.values(), *(self.folder / name for name in (*_RUN_PAGES, *_VERDICTS))]

    def refuse_unusable(self, inputs: list[Path]) -> None:
        if self.folder.exists() and not self.folder.is_dir():
            raise InputError(f"--out {self.folder}: not a folder")
        outputs = [*self._files, *filter(None, [self.also_record, self.also_html, self.also_markdown])]
        refuse_unwritable(outputs)
        refuse_clashes(
            outputs, [*inputs, *(side.path for side in (self.old, self.new) if isinstance(side, Stored))]
        )
        refuse_foreign(self._files)

    def set_aside(self) -> bool:
        """For a gate that measured nothing. Returns whether an earlier one's results are now in `earlier`."""
        refuse_foreign(self._files)
        if _hold_a_measurement(self.folder):
            self._move_to_earlier()
        for path in self._files:
            path.unlink(missing_ok=True)
        return _hold_a_measurement(self.earlier)

    def _move_to_earlier(self) -> None:
        names = [*(f"{side}.json" for side in _SIDES), *_RUN_PAGES, *_VERDICTS]
        refuse_foreign([self.earlier / name for name in names])
        with writing(self.earlier):
            self.earlier.mkdir(exist_ok=True)
            for path in map(self.folder.joinpath, names):
                if not path.exists():
                    (self.earlier / path.name).unlink(missing_ok=True)
                elif path in self._files:
                    path.replace(self.earlier / path.name)
                else:  # a side of this gate, which stays where the command line has it
                    write_text(self.earlier / path.name, path.read_text())

    def write_runs(self, old: RunRecord, new: RunRecord) -> None:
        refuse_foreign(self._files)
        for name in _VERDICTS:  # so that the last verdict never stands beside these records
            (self.folder / name).unlink(missing_ok=True)
        for name, record in zip(_SIDES, (old, new), strict=True):
            write_reports(run_report(record), self.folder / f"{name}.html", None)
            if name in self._records:
                write_text(self._records[name], record_text(record))
        if self.also_record:
            write_text(self.also_record, record_text(new))

    def write_verdict(self, verdict: Report) -> None:
        write_reports(verdict, self.folder / "verdict.html", None)
        write_text(self.folder / "verdict.md", sealed(markdown(verdict) + "\n", "<!-- {} -->"))
        write_reports(verdict, self.also_html, self.also_markdown)


def _hold_a_measurement(folder: Path) -> bool:
    """Hits on both sides, or a verdict that needed none."""
    with suppress(InputError):
        old, new = (load_record(folder / f"{side}.json") for side in _SIDES)
        comparison = compare(old, new, [], Policy())
        return bool(comparison.costs or not comparison.gaps)
    return False
