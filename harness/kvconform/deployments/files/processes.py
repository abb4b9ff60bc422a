"""`DeclaredProcess`, which each reader of deployment files produces, and helpers for reading YAML."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from kvconform.errors import InputError
from kvconform.support import limits
from kvconform.support.documents import Document
from kvconform.support.files import read_whole_text
from kvconform.weightless.protocol import RouterSettings, Routing


@dataclass(frozen=True)
class VisibleFiles:
    """`VisibleFiles` finds and reads the files that a process in a deployment file can see."""

    folder: Path
    """The folder that holds the deployment file."""
    texts: dict[str, str] = field(default_factory=dict)
    """The text of each file that the deployment file itself defines, such as in a ConfigMap, by path."""
    mounts: Mapping[str, Path] = field(default_factory=dict)
    """The path on this machine for each path that is mounted into the container."""
    read: list[Path] = field(default_factory=list)
    """The files on this machine that have been needed so far."""
    within: str = ""
    """The directory that a script has changed to with `cd`, relative to `folder`."""

    def path_of(self, name: str) -> Path | None:
        """Return the path on this machine of a file that the deployment names, or None if it is not found.

        The file is looked for where it is mounted from, then under its given name, and then beside the
        deployment file. A file inside the project is preferred to one outside it.
        """
        path = PurePosixPath(name)
        mounted = (
            host / path.relative_to(mount_point)
            for mount_point, host in self.mounts.items()
            if path.is_relative_to(mount_point)
        )
        candidates = [*mounted, self.folder / self.within / name, self.folder / name, self.folder / path.name]
        found = min(filter(os.path.isfile, candidates), key=self._is_outside, default=None)
        if found:
            self.read.append(found)
        return found

    def text_of(self, name: str) -> str | None:
        """Return a file's text, or None if it is not there. A file outside the project is refused."""
        if (text := self.texts.get(os.path.normpath(name))) is not None:
            return text
        if not (path := self.path_of(name)):
            return None
        if self._is_outside(path):
            raise InputError(
                f"the deployment file names {path.name}, which lies outside its repository and so is not "
                "read. Put a copy beside the deployment file."
            )
        return read_whole_text(path, limits.YAML_CHARACTERS)

    def variables_outside(self, name: str) -> dict[str, bool] | None:
        """Return the variables that a file outside the project assigns, each with whether it is exported.

        Their values are not read, because such a file may hold anything on this machine. Returns None for a
        file that is inside the project or is not found.
        """
        path = None if os.path.normpath(name) in self.texts else self.path_of(name)
        if not (path and self._is_outside(path)):
            return None
        text = read_whole_text(path, limits.YAML_CHARACTERS)
        exported = " ".join(re.findall(r"\bexport\b(.*)", text))
        exported_names = set(re.findall(r"\w+", exported))
        return {
            variable: variable in exported_names for variable in re.findall(r"\b([A-Za-z_]\w*)\+?=", text)
        }

    def _is_outside(self, path: Path) -> bool:
        """Return whether a path is outside the project, or inside a .git folder.

        The project is the git repository that holds the deployment file, or else that file's folder.
        """
        folder = self.folder.resolve()
        project = next((parent for parent in (folder, *folder.parents) if (parent / ".git").exists()), folder)
        real = path.resolve()
        return not real.is_relative_to(project) or ".git" in real.relative_to(project).parts


@dataclass(frozen=True)
class DeclaredRouter:
    """A `DeclaredRouter` is the routing policy that a deployment file sets, as kvconform models it."""

    routing: Routing | None = None
    unmodelled: str | None = None
    """The file's name for the router or its policy, if `routing` only approximates it."""
    settings: RouterSettings = field(default_factory=RouterSettings)
    uncovered: tuple[str, ...] = ()
    """The router's settings and plugins that kvconform does not model."""
    assumed: tuple[str, ...] = ()


@dataclass(frozen=True)
class DeclaredProcess:
    """A `DeclaredProcess` is one command that a deployment file would start, with its environment."""

    name: str
    """The name by which --service selects the process."""
    words: tuple[str, ...]
    """The command line."""
    env: Mapping[str, str]
    visible_files: VisibleFiles
    image: str | None = None
    uses_entrypoint: bool = False
    """True if `words` are arguments for the image's entrypoint, and not a whole command."""
    replicas: str = "1"
    gpus: tuple[str, ...] = ()
    """The GPU models or instance types that the process may run on, as the file spells them."""
    hints: tuple[str, ...] = ()
    """Other text about where the process runs, such as a node pool's name, which may reveal the GPU model."""
    routing: str | None = None
    """The routing policy for the process's replicas, as the file spells it."""
    picker_configs: Mapping[str, str] = field(default_factory=dict)
    """The text of each config of llm-d's router in the process's namespace, by its file name."""
    shared_folders: tuple[str, ...] = ()
    """The folders of the process's container that are the same for all replicas."""
    external_ranks: int = 0
    """The whole data-parallel size, if the process has only some of the ranks."""
    assumed: tuple[str, ...] = ()
    """Sentences that tell the user what kvconform assumed while reading the process."""
    uncovered: tuple[str, ...] = ()
    """The parts of the process's setup that kvconform cannot run, worded as for `Deployment.uncovered`."""
    refusal_reason: str | None = None
    """Why the real process may differ from what was read. A vLLM server with such a reason is refused."""
    condition: int | None = None
    """The line number of a condition in the script that decides whether the process runs."""
    is_in_background: bool = False
    origin: str = ""
    """An id for the process's container, as POD/CONTAINER in Kubernetes. Containers may share a `name`."""
    is_dormant: bool = False
    """True if the process does not run by default, such as a service in an inactive compose profile."""
    namespace: str = ""
    role: str | None = None
    """The server's role under prefill/decode (P/D) disaggregation: `prefill` or `decode`."""


def text(value: object) -> str:
    """Return a YAML scalar as the string that a command would get for it."""
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value)


def mapping_at(parent: Document, *keys: str) -> Document:
    """Return the mapping at a path of keys, or an empty one if a key is missing."""
    for key in keys:
        parent = parent.get(key) or {}
        if not isinstance(parent, dict):
            raise InputError(f"{key}: expected a mapping of keys to values")
    return parent


def list_at(parent: Document, key: str) -> list[object]:
    """Return the list under a key, or an empty one if the key is missing."""
    if not isinstance(items := parent.get(key) or [], list):
        raise InputError(f"{key}: expected a list")
    return items


def mappings_at(parent: Document, key: str) -> list[Document]:
    """Return the list of mappings under a key, or an empty one if the key is missing."""
    mappings = [item for item in list_at(parent, key) if isinstance(item, dict)]
    if len(mappings) < len(list_at(parent, key)):
        raise InputError(f"{key}: expected each item to be a mapping of keys to values")
    return mappings
