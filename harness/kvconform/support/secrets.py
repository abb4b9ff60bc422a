"""What must not be stored: a running server's API key, and this machine's folders."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from kvconform.errors import InputError

API_KEY_VARIABLE = "VLLM_API_KEY"
_ABSOLUTE_PATH = re.compile(r"(?<![\w.:/])(/[^\s/]+)(?:/[^\s/]+)*/(?=[^\s/])")


def api_key() -> str:
    key = os.environ.get(API_KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{API_KEY_VARIABLE} holds characters that cannot go into an HTTP header")
    return key


def without_secrets(text: str) -> str:
    key = os.environ.get(API_KEY_VARIABLE, "").strip()
    return text.replace(key, "[API key]") if key else text


def storable(text: str, known_folders: Iterable[Path]) -> str:
    """Without the API key, and with files named but not their folders."""
    # The known folders first, since their names can hold spaces.
    folders = {str(folder) for folder in known_folders if folder != folder.parent and folder.is_absolute()}
    for folder in sorted(folders, key=len, reverse=True):
        text = text.replace(f"{folder}/", "")
    # An endpoint such as /v1/completions is not on the disk.
    return without_secrets(
        _ABSOLUTE_PATH.sub(lambda path: "" if Path(path[1][:200]).is_dir() else path[0], text)
    )
