"""The reader for a compose file, which finds the services that `docker compose up` would start."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from kvconform.deployments.files.commands import parse_mounts
from kvconform.deployments.files.env_files import compose_env_file, interpolate, missing_env_file_message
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
_USE_RESOLVED_CONFIG = "Give the output of `docker compose config` instead."
_Service = tuple[str, Document, VisibleFiles]
"""A compose service's name, its keys, and the files that its project can see."""


def is_compose(document: Document) -> bool:
    return isinstance(document.get("services"), dict) or isinstance(document.get("include"), list)


def compose_processes(
    document: Document, name: str, visible_files: VisibleFiles, external: ExternalVariables
) -> Iterator[DeclaredProcess]:
    """Yield the process of each service in the compose file called `name`.

    If that is one of compose's default file names, an override file beside it is merged in, as compose does.
    """
    default = _DEFAULT_NAME.fullmatch(name)
    names = [f"{default[1]}.override.{suffix}" for suffix in ("yml", "yaml")] if default else []
    override = next(filter(visible_files.path_of, names), None)
    documents = [document, _read_compose_file(override, visible_files)] if override else [document]
    assumed = (f"{override} is merged in, as `docker compose up` does without -f.",) if override else ()
    external = _load_dotenv(visible_files, external)
    # An included project's .env applies to its services, but not to the env files that they name.
    for service_name, service, project_files in _project_services(documents, visible_files, external, 0):
        yield replace(_service_process(service_name, service, project_files, external), assumed=assumed)


def _load_dotenv(visible_files: VisibleFiles, external: ExternalVariables) -> ExternalVariables:
    """Return the external variables with those of the project's .env added. The user's values win."""
    given = (compose_env_file(".env", visible_files, external) or {}) | dict(external.given)
    if given.get("COMPOSE_FILE"):
        raise InputError(
            f"the project's .env sets COMPOSE_FILE, which kvconform does not follow. {_USE_RESOLVED_CONFIG}"
        )
    return replace(external, given=given)


def _project_services(
    documents: list[Document], visible_files: VisibleFiles, external: ExternalVariables, depth: int
) -> Iterator[_Service]:
    """Yield the services of a compose project, including those of the projects that it includes."""
    if depth > limits.NESTING:
        raise InputError(
            f"`include` is nested past the limit of {limits.NESTING} levels. {_USE_RESOLVED_CONFIG}"
        )
    services: dict[str, Document] = {}
    for document in documents:
        for entry in interpolate(list_at(document, "include"), external):
            yield from _included_services(entry, visible_files, external, depth)
        for name in mapping_at(document, "services"):
            services[name] = _merge(
                services.get(name, {}), _resolve_service(document, name, visible_files, external, "")
            )
    for name, service in services.items():
        passed_on = {
            key: external.given.get(key) for key, value in service["environment"].items() if value is None
        }
        yield name, service | {"environment": service["environment"] | passed_on}, visible_files


def _included_services(
    entry: object, visible_files: VisibleFiles, external: ExternalVariables, depth: int
) -> Iterator[_Service]:
    entry = entry if isinstance(entry, dict) else {"path": entry}
    if others := ", ".join(sorted(entry.keys() - {"path"})):
        raise InputError(f"include: kvconform does not read {others}. {_USE_RESOLVED_CONFIG}")
    names = list(map(text, _as_list(entry, "path")))
    documents = [_read_compose_file(name, visible_files) for name in names]
    if names and (first := visible_files.path_of(names[0])):
        visible_files = replace(visible_files, folder=first.parent)
        yield from _project_services(
            documents, visible_files, _load_dotenv(visible_files, external), depth + 1
        )


def _read_compose_file(name: str, visible_files: VisibleFiles) -> Document:
    if (content := visible_files.text_of(require_known(name, "the name of a compose file"))) is None:
        raise InputError(
            f"the compose file needs {PurePosixPath(name).name}, which is not there. Put a copy beside it."
        )
    return next((document for document in yaml_documents(content, name) if isinstance(document, dict)), {})


def _resolve_service(
    document: Document,
    name: str,
    visible_files: VisibleFiles,
    external: ExternalVariables,
    folder: str,
    depth: int = 0,
) -> Document:
    """Return a service's keys, merged with those of any service that it extends.

    `folder` is the folder of the service's file, relative to the project's.
    """
    external.budget.spend(steps=10)
    service = _normalise_service(interpolate(mapping_at(document, "services", name), external), folder)
    if not (extends := service.pop("extends", None)):
        return service
    if depth > limits.NESTING:
        raise InputError(
            f"the service {name} extends past the limit of {limits.NESTING} levels. "
            "Check its `extends` keys for a cycle."
        )
    extends = extends if isinstance(extends, dict) else {"service": extends}
    if file := text(extends.get("file")):
        path = PurePosixPath(folder, file)
        document = _read_compose_file(str(path), visible_files)
        folder = str(path.parent)
    if (base := text(extends.get("service"))) not in mapping_at(document, "services"):
        raise InputError(f"{name} extends a service that is not there. Check the name in its `extends` key.")
    return dict(_merge(_resolve_service(document, base, visible_files, external, folder, depth + 1), service))


def _normalise_service(service: Document, folder: str) -> Document:
    """Return a service with `environment`, `env_file` and `volumes` each in a single form.

    Relative paths are rebased from the service's file, which is in `folder`, to the project.
    """
    environment = service.get("environment") or {}
    if not isinstance(environment, dict):
        pairs = (text(entry).partition("=") for entry in list_at(service, "environment"))
        environment = {
            require_known(key, "the name of a variable"): value if equals else None
            for key, equals, value in pairs
        }
    files = [entry if isinstance(entry, dict) else {"path": entry} for entry in _as_list(service, "env_file")]
    volumes = [
        f"{entry.get('source')}:{entry.get('target')}" if isinstance(entry, dict) else text(entry)
        for entry in list_at(service, "volumes")
    ]
    return service | {
        "environment": environment,
        "env_file": [
            entry | {"path": str(PurePosixPath(folder, text(entry.get("path"))))} for entry in files
        ],
        "volumes": [f"{folder}/{entry}" if folder and entry.startswith(".") else entry for entry in volumes],
    }


def _merge(base: Any, other: Any) -> Any:
    """Merge two parts of a service as compose does: mappings are merged, and lists are appended."""
    if isinstance(base, dict) and isinstance(other, dict):
        return base | {
            key: value if key in _REPLACED_WHOLE else _merge(base.get(key), value)
            for key, value in other.items()
        }
    return base + other if isinstance(base, list) and isinstance(other, list) else other


def _service_process(
    name: str, service: Document, visible_files: VisibleFiles, external: ExternalVariables
) -> DeclaredProcess:
    env: dict[str, str] = {}
    refusal_reason = None
    for file in service["env_file"]:
        found = compose_env_file(
            file["path"], visible_files, replace(external, given=env | dict(external.given))
        )
        if found is None and text(file.get("required", True)) != "false":
            refusal_reason = missing_env_file_message(file["path"])
        elif found and file.get("format"):
            refusal_reason = f"kvconform does not read the `format` of an env_file. {_USE_RESOLVED_CONFIG}"
        env |= found or {}
    for key, value in service["environment"].items():
        env.pop(key, None)
        resolved = external.if_set(key) if value is None else text(value)
        if resolved is not None:
            env[key] = resolved
    deploy = mapping_at(service, "deploy")
    profiles = set(map(text, list_at(service, "profiles")))
    count = text(deploy.get("replicas", service.get("scale", 1)))
    placement = _placement(deploy)
    return DeclaredProcess(
        name=name,
        words=(*_command_words(service, "entrypoint"), *_command_words(service, "command")),
        env=env,
        visible_files=replace(visible_files, mounts=parse_mounts(service["volumes"], visible_files.folder)),
        image=text(service.get("image")) or None,
        uses_entrypoint=service.get("entrypoint") is None,
        replicas=unknown(COMPUTED) if deploy.get("mode") == "global" else count,
        gpus=placement.gpus,
        hints=placement.hints,
        refusal_reason=refusal_reason,
        origin=name,
        shared_folders=tuple(entry.split(":")[1] for entry in service["volumes"] if ":" in entry),
        is_dormant=bool(profiles) and not _has_an_active_profile(profiles, external),
    )


def _has_an_active_profile(profiles: set[str], external: ExternalVariables) -> bool:
    active = require_known(external.if_set("COMPOSE_PROFILES") or "", "the list of active compose profiles")
    return bool({*profiles, "*"} & set(map(str.strip, active.split(","))))


def _placement(deploy: Document) -> GpuPlacement:
    pairs = (
        text(constraint).partition("==")
        for constraint in list_at(mapping_at(deploy, "placement"), "constraints")
    )
    return placement_by_labels((key.strip(), value.strip()) for key, equals, value in pairs if equals)


def _as_list(service: Document, key: str) -> list[Any]:
    """Return the value of a key that takes either one string or a list, as a list."""
    return [service[key]] if isinstance(service.get(key), str) else list_at(service, key)


def _command_words(service: Document, key: str) -> list[str]:
    """Return a service's `command` or `entrypoint` as a list of words.

    Compose splits a string as a shell would, but runs no shell.
    """
    if not isinstance(service.get(key), str):
        return list(map(text, list_at(service, key)))
    # Compose stops reading at the first shell operator that is not in quotes.
    line = _UP_TO_AN_OPERATOR.sub(r"\1", service[key], count=1)
    try:
        return [word.strip() for word in shlex.split(line.replace("\\\n", " ")) if word.strip()]
    except ValueError as error:
        raise InputError(f"{key}: cannot be read as a command line: {error}. Check its quoting.") from None
