"""Keeps secrets out of stored files: a running server's API key, credentials, and local folder names."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from kvconform.errors import InputError

API_KEY_VARIABLE = "VLLM_API_KEY"
_IMAGE_DIGEST = re.compile(r"@sha256:[0-9a-f]+")
_ABSOLUTE_PATH = re.compile(r"(?<![\w.:/])(/[^\s/]+)(?:/[^\s/]+)*/(?=[^\s/])")
_USER_IN_A_URL = re.compile(r"://[^\s/]*@|:[^\s:@]+@")
_NAMED_SECRET = re.compile(
    r"(?<![a-z])(password|passwd|pwd|secret|token|(api|access|account|secret)[_-]?key|sig|signature|credentials?"
    r"|authorization)[\"']?\s*[=:]\s*[\"']?[^\s\"']|[?&]key=",
    re.IGNORECASE,
)


def holds_credentials(text: str) -> bool:
    """Return whether a value has a URL with a login, or a field that is named like a secret."""
    text = _IMAGE_DIGEST.sub("", text)
    return bool(_USER_IN_A_URL.search(text) or _NAMED_SECRET.search(text))


def api_key() -> str:
    """Return the API key from VLLM_API_KEY, or an empty string if it is not set."""
    key = os.environ.get(API_KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(
            f"{API_KEY_VARIABLE} holds characters that cannot go into an HTTP header. "
            "Set it to the server's key, in printable ASCII."
        )
    return key


def redact_api_key(text: str) -> str:
    """Return the text with the API key replaced by a placeholder."""
    key = os.environ.get(API_KEY_VARIABLE, "").strip()
    return text.replace(key, "[API key]") if key else text


def redact_for_storage(text: str, known_folders: Iterable[Path]) -> str:
    """Return the text without the API key, and with each local path cut down to its file name."""
    # The known folders go first, because their names can have spaces, which the pattern does not match.
    folders = {str(folder) for folder in known_folders if folder != folder.parent and folder.is_absolute()}
    for folder in sorted(folders, key=len, reverse=True):
        text = text.replace(f"{folder}/", "")
    # An endpoint such as /v1/completions stays, because it is not on the disk.
    return redact_api_key(
        _ABSOLUTE_PATH.sub(lambda path: "" if Path(path[1][:200]).is_dir() else path[0], text)
    )
