"""What each reader finds: the commands that a file would start."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from kvconform.errors import InputError
from kvconform.support import limits
from kvconform.support.documents import Document
from kvconform.support.files import whole_text


@dataclass(frozen=True)
class VisibleFiles:
    """The files that a command sees."""

    folder: Path
    """The deployment file's own."""
    texts: dict[str, str] = field(default_factory=dict)
    """By path: those that the deployment file holds, as in a ConfigMap."""
    mounts: Mapping[str, Path] = field(default_factory=dict)
    read: list[Path] = field(default_factory=list)
    """Those of this machine that were needed."""
    within: str = ""
    """Where a script has moved to with `cd`, as a path from `folder`."""

    def path_of(self, name: str) -> Path | None:
        """Find a file where it is mounted from, else as it is named, else beside the deployment file.

        One inside the project wins over one outside it.
        """
        path = PurePosixPath(name)
        mounted = (
            host / path.relative_to(place)
            for place, host in self.mounts.items()
            if path.is_relative_to(place)
        )
        files = list(
            filter(
                os.path.isfile,
                [*mounted, self.folder / self.within / name, self.folder / name, self.folder / path.name],
            )
        )
        found = min(files, key=self._is_outside, default=None)
        self.read.extend(filter(None, [found]))
        return found

    def text_of(self, name: str) -> str | None:
        """Return a file's text, or None if it is not there. A file outside the project is refused."""
        if (text := self.texts.get(os.path.normpath(name))) is not None:
            return text
        if not (path := self.path_of(name)):
            return None
        if self._is_outside(path):
            raise InputError(
                f"it names {path.name}, which lies outside its repository and so is not read. "
                "Put a copy beside this file."
            )
        return whole_text(path, limits.YAML_CHARACTERS)

    def variables_outside(self, name: str) -> dict[str, bool] | None:
        """For a file outside the project, return the names that it assigns, and whether each is exported.

        Their values stay unread, since the file may hold anything of this machine's. Otherwise return None.
        """
        path = None if os.path.normpath(name) in self.texts else self.path_of(name)
        if not (path and self._is_outside(path)):
            return None
        text = whole_text(path, limits.YAML_CHARACTERS)
        exported = " ".join(re.findall(r"\bexport\b(.*)", text))
        exported_names = set(re.findall(r"\w+", exported))
        return {one: one in exported_names for one in re.findall(r"\b([A-Za-z_]\w*)\+?=", text)}

    def _is_outside(self, path: Path) -> bool:
        """The project is the git repository that holds the deployment file, or else that file's folder."""
        folder = self.folder.resolve()
        project = next((one for one in (folder, *folder.parents) if (one / ".git").exists()), folder)
        real = path.resolve()
        return not real.is_relative_to(project) or ".git" in real.relative_to(project).parts


@dataclass(frozen=True)
class DeclaredProcess:
    name: str
    """What --service takes."""
    words: tuple[str, ...]
    env: Mapping[str, str]
    disk: VisibleFiles
    image: str | None = None
    uses_entrypoint: bool = False
    """Its words go to the image's own command."""
    replicas: str = "1"
    gpus: tuple[str, ...] = ()
    """The GPUs or instance types that the file allows for it, in the file's own words."""
    hints: tuple[str, ...] = ()
    """Other words on where it runs, such as a node pool's name, which may tell a GPU."""
    routing: str | None = None
    """In the file's own word."""
    assumed: tuple[str, ...] = ()
    uncovered: tuple[str, ...] = ()
    doubt: str | None = None
    """Why it may differ from what was read. A vLLM server that has one is refused."""
    condition: int | None = None
    """The line of a script's condition that decides whether it runs."""
    is_in_background: bool = False
    origin: str = ""
    """The container that it runs in, after its pod and a slash if it has one. Several may share a `name`."""
    is_dormant: bool = False
    """It is started only on request, as with a profile of compose."""
    namespace: str = ""
    role: str | None = None
    """`prefill` or `decode`, under prefill/decode disaggregation."""


def text(value: object) -> str:
    """A YAML scalar, as a command gets it."""
    return str(value).lower() if isinstance(value, bool) else "" if value is None else str(value)


def mapping_at(parent: Document, *keys: str) -> Document:
    for key in keys:
        parent = parent.get(key) or {}
        if not isinstance(parent, dict):
            raise InputError(f"{key}: expected keys with their values")
    return parent


def list_at(parent: Document, key: str) -> list[object]:
    if not isinstance(items := parent.get(key) or [], list):
        raise InputError(f"{key}: expected a list")
    return items


def mappings_at(parent: Document, key: str) -> list[Document]:
    mappings = [item for item in list_at(parent, key) if isinstance(item, dict)]
    if len(mappings) < len(list_at(parent, key)):
        raise InputError(f"{key}: expected each item to have keys with their values")
    return mappings
