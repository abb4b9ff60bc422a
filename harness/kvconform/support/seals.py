"""A last line by which we know a text file as ours, and as unchanged since."""

import hashlib
import re
from pathlib import Path

_SEAL = re.compile(
    r"^(?:#|<!--) kvconform replaces this file until it is edited \(([0-9a-f]{12})\)(?: -->)?\n\Z",
    re.MULTILINE,
)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def sealed(text: str, comment: str) -> str:
    """`comment` is one in the file's language, with {} for its words."""
    return text + comment.format(f"kvconform replaces this file until it is edited ({_digest(text)})") + "\n"


def is_sealed(path: Path) -> bool | None:
    """None if it has no seal, and False if it was edited since it got one."""
    text = path.read_text(errors="replace") if path.is_file() else ""
    if "kvconform replaces this file" not in text:
        return None
    seal = _SEAL.search(text)
    return seal is not None and seal[1] == _digest(text[: seal.start()])
