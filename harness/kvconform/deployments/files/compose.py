"""The services of a compose file, as `docker compose up` in its folder would start them."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from kvconform.deployments.files.commands import mounts_in
from kvconform.deployments.files.env_files import compose_env_file, interpolated, not_there
from kvconform.deployments.files.placement import GpuPlacement, placement_by_labels
from kvconform.deployments.files.processes import DeclaredProcess, VisibleFiles, list_at, mapping_at, text
from kvconform.deployments.files.unknowns import COMPUTED, ExternalVariables, require_known, unknown
from kvconform.errors import InputError
from kvconform.support import limits
from kvconform.support.documents import Document
from kvconform.support.yaml_files import yaml_documents

_DEFAULT_NAME = re.compile(r"((?:docker-)?compose)\.ya?ml")
_UP_TO_AN_OPERATOR = re.compile(
    r"""\A((?:\\.|'[^']*'|"(?:\\.|[^"\\])*"|(?!\s\d>)[^;&|<>'"\\])*+)\s?\d?[;&|<>].*""", re.DOTALL
)
_REPLACED_WHOLE = ("command", "entrypoint")
_Service = tuple[str, Document, VisibleFiles]
"""Its name, its keys, and the files of its project."""


def is_compose(document: Document) -> bool:
    return isinstance(document.get("services"), dict) or isinstance(document.get("include"), list)


def compose_processes(
    document: Document, name: str, disk: VisibleFiles, outside: ExternalVariables
) -> Iterator[DeclaredProcess]:
    """`name` is the file's own. Compose merges an override file into one that has a default name."""
    default = _DEFAULT_NAME.fullmatch(name)
    names = [f"{default[1]}.override.{suffix}" for suffix in ("yml", "yaml")] if default else []
    override = next(filter(disk.path_of, names), None)
    documents = [document, _document(override, disk)] if override else [document]
    told = (f"{override} is merged in, as `docker compose up` does without -f.",) * bool(override)
    outside = _with_its_dotenv(disk, outside)
    # An included project's .env fills in its services, but not the files of variables that those name.
    for service_name, service, own_disk in _project(documents, disk, outside, 0):
        yield replace(_process(service_name, service, own_disk, outside), assumed=told)


def _with_its_dotenv(disk: VisibleFiles, outside: ExternalVariables) -> ExternalVariables:
    given = (compose_env_file(".env", disk, outside) or {}) | dict(outside.given)
    if given.get("COMPOSE_FILE"):
        raise InputError("its .env sets COMPOSE_FILE. Give what `docker compose config` prints.")
    return replace(outside, given=given)


def _project(
    documents: list[Document], disk: VisibleFiles, outside: ExternalVariables, depth: int
) -> Iterator[_Service]:
    if depth > limits.NESTING:
        raise InputError(f"it includes files past the limit of {limits.NESTING} levels")
    services: dict[str, Document] = {}
    for document in documents:
        for entry in interpolated(list_at(document, "include"), outside):
            yield from _included(entry, disk, outside, depth)
        for name in mapping_at(document, "services"):
            services[name] = _merged(services.get(name, {}), _service(document, name, disk, outside, ""))
    for name, service in services.items():
        passed_on = {
            key: outside.given.get(key) for key, value in service["environment"].items() if value is None
        }
        yield name, service | {"environment": service["environment"] | passed_on}, disk


def _included(
    entry: object, disk: VisibleFiles, outside: ExternalVariables, depth: int
) -> Iterator[_Service]:
    entry = entry if isinstance(entry, dict) else {"path": entry}
    if others := ", ".join(sorted(entry.keys() - {"path"})):
        raise InputError(f"include: {others} is not read. Give what `docker compose config` prints.")
    names = list(map(text, _listed(entry, "path")))
    documents = [_document(name, disk) for name in names]
    if names and (first := disk.path_of(names[0])):
        disk = replace(disk, folder=first.parent)
        yield from _project(documents, disk, _with_its_dotenv(disk, outside), depth + 1)


def _document(name: str, disk: VisibleFiles) -> Document:
    if (content := disk.text_of(require_known(name, "the name of a compose file"))) is None:
        raise InputError(f"it needs {PurePosixPath(name).name}, which is not there")
    return next((one for one in yaml_documents(content, name) if isinstance(one, dict)), {})


def _service(
    document: Document, name: str, disk: VisibleFiles, outside: ExternalVariables, folder: str, depth: int = 0
) -> Document:
    """Return a service with what it extends. `folder` is that of its file, from the project's."""
    outside.budget.spend(steps=10)
    own = _in_long_form(interpolated(mapping_at(document, "services", name), outside), folder)
    if not (extends := own.pop("extends", None)):
        return own
    if depth > limits.NESTING:
        raise InputError(f"{name}: extends past the limit of {limits.NESTING} levels")
    extends = extends if isinstance(extends, dict) else {"service": extends}
    if file := text(extends.get("file")):
        path = PurePosixPath(folder, file)
        document, folder = _document(str(path), disk), str(path.parent)
    if (base := text(extends.get("service"))) not in mapping_at(document, "services"):
        raise InputError(f"{name} extends a service that is not there")
    return dict(_merged(_service(document, base, disk, outside, folder, depth + 1), own))


def _in_long_form(service: Document, folder: str) -> Document:
    environment = service.get("environment") or {}
    if not isinstance(environment, dict):
        pairs = (text(one).partition("=") for one in list_at(service, "environment"))
        environment = {
            require_known(key, "the name of a variable"): value if equals else None
            for key, equals, value in pairs
        }
    files = [one if isinstance(one, dict) else {"path": one} for one in _listed(service, "env_file")]
    volumes = [
        f"{one.get('source')}:{one.get('target')}" if isinstance(one, dict) else text(one)
        for one in list_at(service, "volumes")
    ]
    return service | {
        "environment": environment,
        "env_file": [one | {"path": str(PurePosixPath(folder, text(one.get("path"))))} for one in files],
        "volumes": [f"{folder}/{one}" if folder and one.startswith(".") else one for one in volumes],
    }


def _merged(base: Any, other: Any) -> Any:
    """Compose merges mappings and appends lists."""
    if isinstance(base, dict) and isinstance(other, dict):
        return base | {
            key: value if key in _REPLACED_WHOLE else _merged(base.get(key), value)
            for key, value in other.items()
        }
    return base + other if isinstance(base, list) and isinstance(other, list) else other


def _process(name: str, service: Document, disk: VisibleFiles, outside: ExternalVariables) -> DeclaredProcess:
    env: dict[str, str] = {}
    doubt = None
    for file in service["env_file"]:
        found = compose_env_file(file["path"], disk, replace(outside, given=env | dict(outside.given)))
        if found is None and text(file.get("required", True)) != "false":
            doubt = not_there(file["path"])
        elif found and file.get("format"):
            doubt = "the `format` of an env_file is not read. Give what `docker compose config` prints."
        env |= found or {}
    for key, value in service["environment"].items():
        env.pop(key, None)
        if (given := outside.if_set(key) if value is None else text(value)) is not None:
            env[key] = given
    deploy, profiles = mapping_at(service, "deploy"), set(map(text, list_at(service, "profiles")))
    count = text(deploy.get("replicas", service.get("scale", 1)))
    placement = _placement(deploy)
    return DeclaredProcess(
        name=name,
        words=(*_words(service, "entrypoint"), *_words(service, "command")),
        env=env,
        disk=replace(disk, mounts=mounts_in(service["volumes"], disk.folder)),
        image=text(service.get("image")) or None,
        uses_entrypoint=service.get("entrypoint") is None,
        replicas=unknown(COMPUTED) if deploy.get("mode") == "global" else count,
        gpus=placement.gpus,
        hints=placement.hints,
        doubt=doubt,
        origin=name,
        is_dormant=bool(profiles) and not _has_an_active_profile(profiles, outside),
    )


def _has_an_active_profile(profiles: set[str], outside: ExternalVariables) -> bool:
    active = require_known(outside.if_set("COMPOSE_PROFILES") or "", "the active profiles")
    return bool({*profiles, "*"} & set(map(str.strip, active.split(","))))


def _placement(deploy: Document) -> GpuPlacement:
    pairs = (text(one).partition("==") for one in list_at(mapping_at(deploy, "placement"), "constraints"))
    return placement_by_labels((key.strip(), value.strip()) for key, equals, value in pairs if equals)


def _listed(service: Document, key: str) -> list[Any]:
    return [service[key]] if isinstance(service.get(key), str) else list_at(service, key)


def _words(service: Document, key: str) -> list[str]:
    """Compose splits a string as a shell would, and runs no shell."""
    if not isinstance(service.get(key), str):
        return list(map(text, list_at(service, key)))
    # It stops at an operator of the shell that is not in quotes.
    line = _UP_TO_AN_OPERATOR.sub(r"\1", service[key], count=1)
    try:
        return [word.strip() for word in shlex.split(line.replace("\\\n", " ")) if word.strip()]
    except ValueError as error:
        raise InputError(f"{key}: cannot be read as a command line: {error}") from None
