"""Text as it may go into a record, a report or JUnit."""

import re
from pathlib import Path

from kvconform.plugin.suite import Suite
from kvconform.targets.http import without_secrets

_ABSOLUTE_PATH = re.compile(r"(?<![\w.:/])(/[^\s/]+)(?:/[^\s/]+)*/(?=[^\s/])")


def storable(text: str, suite: Suite) -> str:
    """Without the API key, and with files named but not their folders."""
    # The known folders first, since their names can hold spaces.
    folders = {str(folder) for folder in suite.folders if folder != folder.parent and folder.is_absolute()}
    for folder in sorted(folders, key=len, reverse=True):
        text = text.replace(f"{folder}/", "")
    # An endpoint such as /v1/completions is not on the disk.
    return without_secrets(
        _ABSOLUTE_PATH.sub(lambda path: "" if Path(path[1][:200]).is_dir() else path[0], text)
    )
