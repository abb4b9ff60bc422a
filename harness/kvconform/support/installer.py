"""Sets up uv to use the user's package index, but none of the settings of the user's project."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_INDEX_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL")


def uv_environment() -> dict[str, str]:
    """Return the environment variables for uv, with pip's index as uv's unless uv has an index set."""
    index = None if any(map(os.environ.get, _INDEX_VARIABLES)) else os.environ.get("PIP_INDEX_URL")
    return {**os.environ, **({"UV_DEFAULT_INDEX": index} if index else {})}


@contextmanager
def isolated_uv_folder() -> Iterator[Path]:
    """Yield a temporary folder in which uv sees none of the user's project settings.

    uv applies the overrides of the nearest project above its working folder, so this one is an empty project.
    """
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "pyproject.toml").write_text("[tool.uv.workspace]\n")
        yield Path(folder)
