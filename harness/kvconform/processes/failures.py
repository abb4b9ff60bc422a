"""Why a server of ours failed, and whose fault that is. weightless/failures.py takes the notes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from kvconform.errors import EngineError, HarnessFailure, ReleaseFailure, UnknownFlag
from kvconform.flags.masking import quoted
from kvconform.flags.parsing import Flag
from kvconform.weightless.protocol import FAILURES_FILE, FailureNote

_NO_SUCH_FLAG = ("unrecognized arguments", "ambiguous option")  # as argparse says it


@dataclass(frozen=True)
class FailureNotes:
    name: str
    folder: Path
    flags: Sequence[Flag] = ()
    """The team's. All others are ours."""

    def at_start(self, details: str) -> EngineError | None:
        notes = self._notes()
        if ours := [note for note in notes if note.is_ours or self._is_about_our_flags(note)]:
            return HarnessFailure(f"{self.name} did not start. {self._reason(ours[0])}{details}")
        # The engine's error comes first, and the server's then only repeats that it failed.
        if fatal := [note for note in notes if note.where != "logged"]:
            kind = UnknownFlag if fatal[0].reason.startswith(_NO_SUCH_FLAG) else ReleaseFailure
            return kind(f"{self.name} does not start: {self._reason(fatal[0])}{details}")
        return None

    def while_serving(self, details: str) -> EngineError | None:
        notes = [note for note in self._notes() if note.where == "engine"]
        if ours := [note for note in notes if note.is_ours]:
            return HarnessFailure(
                f"{self.name} failed in a call to our code. {self._reason(ours[0])}{details}"
            )
        return ReleaseFailure(f"{self.name} died: {self._reason(notes[0])}{details}") if notes else None

    def forget(self) -> None:
        """Once the server is up, nothing that was noted so far has ended it."""
        (self.folder / FAILURES_FILE).unlink(missing_ok=True)

    def _notes(self) -> list[FailureNote]:
        path = self.folder / FAILURES_FILE
        return msgspec.json.Decoder(FailureNote).decode_lines(path.read_bytes()) if path.exists() else []

    def _is_about_our_flags(self, note: FailureNote) -> bool:
        named = {Flag(name).setting for name in re.findall(r"(?<![\w-])--?[A-Za-z][\w-]*", note.reason)}
        return note.where == "usage" and not named & {flag.setting for flag in self.flags}

    def _reason(self, note: FailureNote) -> str:
        return quoted(note.reason, self.flags)
