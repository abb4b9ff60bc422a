"""The output folder of a gate, which holds the verdict and each side's run record and page."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from kvconform.errors import InputError, WriteError
from kvconform.gating.sides import RecordedSide, Side
from kvconform.records.compare import compare
from kvconform.records.policy import Policy
from kvconform.records.record import RunRecord
from kvconform.records.storage import load_record, record_text
from kvconform.reports.model import Report
from kvconform.reports.outputs import page_text
from kvconform.reports.run import run_report
from kvconform.reports.text import markdown
from kvconform.support.outputs import refuse_clashes, refuse_unwritable, write_together
from kvconform.support.seals import add_seal, is_sealed

_SIDES = ("old", "new")
_RUN_PAGES = ("old.html", "new.html")
_VERDICTS = ("verdict.html", "verdict.md")
_EARLIER = "earlier"
_KVCONFORM_PAGE = re.compile(r"<!doctype html>.{0,400}<title>kvconform: ", re.DOTALL)
_KVCONFORM_VERDICT = re.compile(r"## (OK|BLOCKED|INCONCLUSIVE)\\: ")


def refuse_foreign_files(paths: list[Path]) -> None:
    """Raise InputError if any of the paths holds something that kvconform did not write there."""
    for path in paths:
        if (path.exists() or path.is_symlink()) and not _is_gate_output(path):
            raise InputError(
                f"{path}: this was edited, or not written by this command, so it is not replaced. "
                "Move it, or give --out another folder."
            )


def _is_gate_output(path: Path) -> bool:
    """Return whether a file is an earlier gate's output, which may be replaced."""
    if not path.is_file():
        return False
    if path.suffix == ".json":
        # A gate writes a page beside each record. A record with no page is a baseline that someone keeps.
        if path.stem in _SIDES and not _is_gate_output(path.with_suffix(".html")):
            return False
        with suppress(InputError):
            return bool(load_record(path))
        return False
    if (is_unchanged := is_sealed(path)) is not None:
        return is_unchanged
    pattern = _KVCONFORM_PAGE if path.suffix == ".html" else _KVCONFORM_VERDICT
    return bool(pattern.match(path.read_text(errors="replace")))


@dataclass
class ResultsFolder:
    """The folder that --out names, and the extra output files (`also_*`) that other options name."""

    folder: Path
    old: Side
    new: Side
    also_record: Path | None
    also_html: Path | None
    also_markdown: Path | None
    _has_interim: bool = field(default=False, init=False)

    @property
    def earlier(self) -> Path:
        """Return the folder to which the last results move when a later gate measures nothing."""
        return self.folder / _EARLIER

    @property
    def _records(self) -> dict[str, Path]:
        """Return the path to write each side's record to, unless that path is the side's own input."""
        paths = {name: self.folder / f"{name}.json" for name in _SIDES}
        return {
            name: path
            for (name, path), side in zip(paths.items(), (self.old, self.new), strict=True)
            if not (isinstance(side, RecordedSide) and path.exists() and path.samefile(side.path))
        }

    @property
    def _files(self) -> list[Path]:
        return [*self._records.values(), *(self.folder / name for name in (*_RUN_PAGES, *_VERDICTS))]

    def refuse_unusable(self, inputs: list[Path]) -> None:
        """Raise InputError if an output cannot be written, or would replace an input or a user's file."""
        if self.folder.exists() and not self.folder.is_dir():
            raise InputError(f"--out {self.folder}: not a folder")
        outputs = [*self._files, *filter(None, [self.also_record, self.also_html, self.also_markdown])]
        refuse_unwritable(outputs)
        refuse_clashes(
            outputs,
            [*inputs, *(side.path for side in (self.old, self.new) if isinstance(side, RecordedSide))],
        )
        refuse_foreign_files(self._files)

    @property
    def keeps_earlier_results(self) -> bool:
        """Return whether `earlier` will hold results once a gate that measured nothing is saved."""
        return _has_measured_results(self.folder) or _has_measured_results(self.earlier)

    def save_interim(self, verdict: Report, records: tuple[RunRecord, RunRecord]) -> None:
        """Save a verdict before its causes are known. A full disk is reported only by the final save."""
        with suppress(WriteError):
            self.save(verdict, records)
            self._has_interim = True

    def save(
        self, verdict: Report, records: tuple[RunRecord, RunRecord] | None, has_measured: bool = True
    ) -> None:
        """Replace all of the gate's files together, so that a full disk leaves the previous files intact."""
        refuse_foreign_files(self._files)
        texts: dict[Path, str | None] = dict.fromkeys(self._files)
        if not has_measured and _has_measured_results(self.folder):
            texts |= self._copies_for_earlier()
        for name, record in zip(_SIDES, records or (), strict=False):
            texts[self.folder / f"{name}.html"] = page_text(run_report(record))
            if name in self._records:
                texts[self._records[name]] = record_text(record)
        page = page_text(verdict)
        text = markdown(verdict)
        texts[self.folder / "verdict.html"] = page
        texts[self.folder / "verdict.md"] = add_seal(text + "\n", "<!-- {} -->")
        extra_outputs = (
            (self.also_record, records and record_text(records[1])),
            (self.also_html, page),
            (self.also_markdown, text),
        )
        try:
            write_together(texts | {path: content for path, content in extra_outputs if path and content})
        except WriteError as error:
            if self._has_interim:
                raise WriteError(
                    error.cause, "The saved verdict is this gate's, but lacks its causes."
                ) from None
            raise

    def _copies_for_earlier(self) -> dict[Path, str | None]:
        names = [*(f"{side}.json" for side in _SIDES), *_RUN_PAGES, *_VERDICTS]
        refuse_foreign_files([self.earlier / name for name in names])
        return {
            self.earlier / path.name: path.read_text() if path.exists() else None
            for path in map(self.folder.joinpath, names)
        }


def _has_measured_results(folder: Path) -> bool:
    """Return whether a folder's two records have hits to compare, or gave a verdict that needed none."""
    with suppress(InputError):
        old, new = (load_record(folder / f"{side}.json") for side in _SIDES)
        comparison = compare(old, new, [], Policy())
        return bool(comparison.costs or not comparison.gaps)
    return False
