"""The folder that a gate leaves."""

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


@dataclass
class ResultsFolder:
    folder: Path
    old: Side
    new: Side
    also_record: Path | None
    also_html: Path | None
    also_markdown: Path | None
    _has_interim: bool = field(default=False, init=False)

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
            if not (isinstance(side, RecordedSide) and path.exists() and path.samefile(side.path))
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
            outputs,
            [*inputs, *(side.path for side in (self.old, self.new) if isinstance(side, RecordedSide))],
        )
        refuse_foreign(self._files)

    @property
    def keeps_earlier_results(self) -> bool:
        """Whether `earlier` will hold results once a gate that measured nothing is saved."""
        return _hold_a_measurement(self.folder) or _hold_a_measurement(self.earlier)

    def save_interim(self, verdict: Report, records: tuple[RunRecord, RunRecord]) -> None:
        """Save a verdict that lacks its causes. A full disk is reported when the whole verdict is saved."""
        with suppress(WriteError):
            self.save(verdict, records)
            self._has_interim = True

    def save(
        self, verdict: Report, records: tuple[RunRecord, RunRecord] | None, has_measured: bool = True
    ) -> None:
        """Replace all the gate's files together, so that a full disk leaves the last ones as they are."""
        refuse_foreign(self._files)
        texts: dict[Path, str | None] = dict.fromkeys(self._files)
        if not has_measured and _hold_a_measurement(self.folder):
            texts |= self._copies_for_earlier()
        for name, record in zip(_SIDES, records or (), strict=False):
            texts[self.folder / f"{name}.html"] = page_text(run_report(record))
            if name in self._records:
                texts[self._records[name]] = record_text(record)
        page, text = page_text(verdict), markdown(verdict)
        texts[self.folder / "verdict.html"] = page
        texts[self.folder / "verdict.md"] = sealed(text + "\n", "<!-- {} -->")
        also = (
            (self.also_record, records and record_text(records[1])),
            (self.also_html, page),
            (self.also_markdown, text),
        )
        try:
            write_together(texts | {path: content for path, content in also if path and content})
        except WriteError as error:
            if self._has_interim:
                raise WriteError(
                    error.cause, "The saved verdict is this gate's, but lacks its causes."
                ) from None
            raise

    def _copies_for_earlier(self) -> dict[Path, str | None]:
        names = [*(f"{side}.json" for side in _SIDES), *_RUN_PAGES, *_VERDICTS]
        refuse_foreign([self.earlier / name for name in names])
        return {
            self.earlier / path.name: path.read_text() if path.exists() else None
            for path in map(self.folder.joinpath, names)
        }


def _hold_a_measurement(folder: Path) -> bool:
    """Hits on both sides, or a verdict that needed none."""
    with suppress(InputError):
        old, new = (load_record(folder / f"{side}.json") for side in _SIDES)
        comparison = compare(old, new, [], Policy())
        return bool(comparison.costs or not comparison.gaps)
    return False
