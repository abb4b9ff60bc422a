"""What each reader finds: the commands that a file would start."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from kvconform.errors import InputError
from kvconform.support import limits
from kvconform.support.documents import Document
from kvconform.support.files import whole_text


@dataclass(frozen=True)
class Disk:
    """The files that a command sees."""

    folder: Path
    """The deployment file's own."""
    texts: dict[str, str] = field(default_factory=dict)
    """By path: those that the deployment file holds, as in a ConfigMap."""
    mounts: Mapping[str, Path] = field(default_factory=dict)
    read: list[Path] = field(default_factory=list)
    """Those of this machine that were needed."""

    def path_of(self, name: str) -> Path | None:
        """Where it is mounted from, else as it is named, else a copy beside the deployment file."""
        path = PurePosixPath(name)
        mounted = (
            host / path.relative_to(place)
            for place, host in self.mounts.items()
            if path.is_relative_to(place)
        )
        found = next(filter(os.path.isfile, [*mounted, self.folder / name, self.folder / path.name]), None)
        self.read.extend(filter(None, [found]))
        return found

    def text_of(self, name: str) -> str | None:
        if (text := self.texts.get(os.path.normpath(name))) is not None:
            return text
        return whole_text(path, limits.YAML_CHARACTERS) if (path := self.path_of(name)) else None


@dataclass(frozen=True)
class Process:
    name: str
    """What --service takes."""
    words: tuple[str, ...]
    env: Mapping[str, str]
    disk: Disk
    image: str | None = None
    uses_entrypoint: bool = False
    """Its words go to the image's own command."""
    replicas: str = "1"
    placement: str = ""
    """Whatever the file says of the machines that it runs on."""
    routing: str | None = None
    """In the file's own word."""
    assumed: tuple[str, ...] = ()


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
