"""Seals: a last line with a hash, which shows that kvconform wrote a text file and nobody has edited it."""

import hashlib
import re
from pathlib import Path

_SEAL = re.compile(
    r"^(?:#|<!--) kvconform replaces this file until it is edited \(([0-9a-f]{12})\)(?: -->)?\n\Z",
    re.MULTILINE,
)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def add_seal(text: str, comment: str) -> str:
    """Return the text with a seal as its last line.

    `comment` is a comment in the file's language, with {} where the seal's words go.
    """
    return text + comment.format(f"kvconform replaces this file until it is edited ({_digest(text)})") + "\n"


def is_sealed(path: Path) -> bool | None:
    """Return True if a file is unchanged since it was sealed, False if it was edited, or None if unsealed."""
    text = path.read_text(errors="replace") if path.is_file() else ""
    if "kvconform replaces this file" not in text:
        return None
    seal = _SEAL.search(text)
    return seal is not None and seal[1] == _digest(text[: seal.start()])
