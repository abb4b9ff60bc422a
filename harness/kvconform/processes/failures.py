"""Reads why a server that kvconform started has failed, and whether vLLM or kvconform is at fault.

weightless/failures.py writes the notes that this module reads.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from kvconform.errors import EngineError, HarnessFailure, ReleaseFailure, UnknownFlag
from kvconform.flags.masking import mask_server_message
from kvconform.flags.parsing import Flag
from kvconform.weightless.protocol import FAILURES_FILE, FailureNote

_NO_SUCH_FLAG = ("unrecognized arguments", "ambiguous option")  # These are argparse's words.


@dataclass(frozen=True)
class FailureNotes:
    """The errors that one server's processes have recorded in its folder."""

    name: str
    folder: Path
    flags: Sequence[Flag] = ()
    """The user's flags. kvconform added every other flag on the command line."""

    def startup_error(self, details: str) -> EngineError | None:
        """Return the error that kept the server from starting, followed by `details`, if any was recorded."""
        notes = self._read_notes()
        if harness_notes := [
            note for note in notes if note.is_kvconform_fault or self._is_about_added_flags(note)
        ]:
            return HarnessFailure(
                f"{self.name} did not start. {self._masked_reason(harness_notes[0])}{details}"
            )
        # The engine core's error comes first. The API server's error then only repeats that it failed.
        if fatal_notes := [note for note in notes if note.where != "logged"]:
            error_class = UnknownFlag if fatal_notes[0].reason.startswith(_NO_SUCH_FLAG) else ReleaseFailure
            return error_class(f"{self.name} does not start: {self._masked_reason(fatal_notes[0])}{details}")
        return None

    def serving_error(self, details: str) -> EngineError | None:
        """Return the error that killed a running engine core, followed by `details`, if any was recorded."""
        notes = [note for note in self._read_notes() if note.where == "engine"]
        if harness_notes := [note for note in notes if note.is_kvconform_fault]:
            return HarnessFailure(
                f"{self.name} failed in a call to kvconform's code. "
                f"{self._masked_reason(harness_notes[0])}{details}"
            )
        return (
            ReleaseFailure(f"{self.name} died: {self._masked_reason(notes[0])}{details}") if notes else None
        )

    def clear(self) -> None:
        """Delete the notes. Call this once the server is up, since no error so far was fatal."""
        (self.folder / FAILURES_FILE).unlink(missing_ok=True)

    def _read_notes(self) -> list[FailureNote]:
        path = self.folder / FAILURES_FILE
        return msgspec.json.Decoder(FailureNote).decode_lines(path.read_bytes()) if path.exists() else []

    def _is_about_added_flags(self, note: FailureNote) -> bool:
        """Return whether a note is a usage error that names none of the user's flags."""
        named = {Flag(name).setting for name in re.findall(r"(?<![\w-])--?[A-Za-z][\w-]*", note.reason)}
        return note.where == "usage" and not named & {flag.setting for flag in self.flags}

    def _masked_reason(self, note: FailureNote) -> str:
        """Return a note's reason with private values masked, so that it can be stored."""
        return mask_server_message(note.reason, self.flags)
