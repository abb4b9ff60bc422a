"""One deployment, out of a file of any kind."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvconform.deployments.files import compose, containers, helm, kubernetes
from kvconform.deployments.files.commands import SERVE, programs_of
from kvconform.deployments.files.fallback_advice import way_in
from kvconform.deployments.files.fleet import DescribedDeployment, described
from kvconform.deployments.files.processes import DeclaredProcess, VisibleFiles
from kvconform.deployments.files.replicas import as_one_replica
from kvconform.deployments.files.shell import commands_in
from kvconform.deployments.files.startup_log import is_startup_log
from kvconform.deployments.files.unknowns import (
    RENDER_IT,
    TEMPLATE,
    ExternalVariables,
    ReadingBudget,
    UnknownValue,
    unknown,
)
from kvconform.errors import InputError
from kvconform.flags import vocabulary
from kvconform.flags.parsing import flags_in_config
from kvconform.support import limits
from kvconform.support.documents import Document
from kvconform.support.files import whole_text
from kvconform.support.yaml_files import yaml_documents

KINDS = (
    "a serve config, a shell script, a compose file, Kubernetes manifests, the Helm values of "
    "production-stack, or what `kubectl get pods -o yaml` or `docker inspect` prints"
)
_YAML_SUFFIXES = (".yaml", ".yml", ".json")
_BEGINS_AS_YAML = re.compile(r"(\s*#[^!\n]?.*\n|\s*\n)*+(---|\{|\[\s*\{|[\w\"'-]+:(\s|$))")
_TEMPLATE = re.compile(r"\{\{-?\s*[\w.$\"(][^{}\n]{0,200}\}\}")
_MOST_DEFAULTS_TOLD = 40
_MOST_UNKNOWNS_TOLD = 20


@dataclass(frozen=True)
class DeploymentFile:
    """A file, with what its user says of it."""

    path: Path
    service: str | None = None
    given: Mapping[str, str] = field(default_factory=dict)
    overridden: Collection[str] = ()
    """Flags and variables whose values come from elsewhere, and so need not be known."""


def read_deployment(reading: DeploymentFile) -> DescribedDeployment:
    """Raises InputError, with a way forward, for a file that is not understood exactly."""
    text, outside = whole_text(reading.path, limits.YAML_CHARACTERS), ExternalVariables(reading.given)
    try:
        return _read(reading, outside)
    except InputError as error:
        others = " ".join(f"--set {name}=VALUE" for name in _further_unknowns(error, reading, outside.budget))
        more = f" It also needs {others}." if others else ""
        raise type(error)(f"{error}{more}\n{way_in(reading.path, text)}") from None


def _further_unknowns(error: InputError, reading: DeploymentFile, budget: ReadingBudget) -> list[str]:
    """Return the variables that would be asked for after this error's, by giving each a value in turn."""
    given, names = dict(reading.given), [error.variable] if isinstance(error, UnknownValue) else []
    for name in names:
        if name is None or name in given or len(names) > _MOST_UNKNOWNS_TOLD:
            break
        for given[name] in ("1", ""):
            try:
                _read(reading, ExternalVariables(given, budget=budget))
            except UnknownValue as further:
                names.append(further.variable)
            except InputError:
                continue
            break
    return [name for name in dict.fromkeys(names) if name][1:]


def defaults_taken(reading: DeploymentFile) -> list[str]:
    """The variables that were taken to be unset, as far as another value would change the deployment."""
    found = _read(reading, outside := ExternalVariables(reading.given))
    names = list(outside.taken_as_unset)[:_MOST_DEFAULTS_TOLD]
    return [name for name in names if not _gives(found, reading, {**reading.given, name: unknown(name)})]


def values_needed(reading: DeploymentFile) -> dict[str, str]:
    """Of those given. Any other may be a secret, and is not to be stored."""
    found, needed = read_deployment(reading), dict(reading.given)
    for name in reading.given:
        if _gives(found, reading, fewer := {key: value for key, value in needed.items() if key != name}):
            needed = fewer
    return needed


def _gives(found: DescribedDeployment, reading: DeploymentFile, given: Mapping[str, str]) -> bool:
    try:
        return _read(reading, ExternalVariables(given)) == found
    except InputError:
        return False


def _read(reading: DeploymentFile, outside: ExternalVariables) -> DescribedDeployment:
    path = reading.path
    text, disk = whole_text(path, limits.YAML_CHARACTERS), VisibleFiles(path.parent, read=[path])
    is_yaml = path.suffix.lower() in _YAML_SUFFIXES or _BEGINS_AS_YAML.match(text)
    documents = _documents(text, path) if is_yaml else []
    if len(documents) == 1 and _is_serve_config(documents[0]):
        server, flags = as_one_replica(
            DeclaredProcess("", SERVE, {}, disk), flags_in_config(documents[0], path)
        )
        return DescribedDeployment("a serve config", flags, uncovered=server.uncovered, files=(path,))
    try:
        if not is_yaml and is_startup_log(text):
            raise InputError("it is a log of vLLM's, which goes to --startup-log in place of --config.")
        if is_yaml:
            kind, processes = _processes(documents, path.name, disk, outside)
        else:
            kind, processes = "a shell script", commands_in(text, DeclaredProcess("", (), {}, disk), outside)
        programs = [program for process in processes for program in programs_of(process, outside)]
        return described(kind, programs, reading.service, reading.overridden)
    except RecursionError:
        raise InputError(f"{path}: its scripts or functions are nested too deeply") from None
    except InputError as error:
        error.args = (f"{path}: {error}",)
        raise


def _documents(text: str, path: Path) -> list[Document]:
    try:
        documents = yaml_documents(text, path)
    except InputError:
        if not (found := _TEMPLATE.search(text)):
            raise
        line = text.count("\n", 0, found.start()) + 1
        raise UnknownValue(f"{path}, line {line}: this file is a template. {RENDER_IT}") from None
    if len(documents) == 1 and isinstance(listed := documents[0], list) and listed:
        is_inspected = all(isinstance(one, dict) and containers.is_inspected(one) for one in listed)
        documents = listed if is_inspected else documents
    if not all(isinstance(document, dict) for document in documents):
        raise InputError(
            f"{path}: expected {KINDS}. A serve config maps flags to values, as in 'block-size: 32'."
        )
    return documents


def _is_serve_config(document: Document) -> bool:
    """A flag that is newer than kvconform may be among its keys."""
    if compose.is_compose(document):
        return False
    foreign = [value for key, value in document.items() if not vocabulary.is_known(f"--{key.lstrip('-')}")]
    return 2 * len(foreign) < len(document) or not any(isinstance(value, dict | list) for value in foreign)


def _processes(
    documents: list[Document], name: str, disk: VisibleFiles, outside: ExternalVariables
) -> tuple[str, list[DeclaredProcess]]:
    if documents and all(map(containers.is_inspected, documents)):
        return "Docker's containers", list(containers.inspected_processes(documents, disk))
    documents = list(map(_with_templates_marked, documents))
    if manifests := list(filter(kubernetes.is_manifest, documents)):
        return "Kubernetes manifests", list(kubernetes.kubernetes_processes(manifests, disk, outside))
    if compose.is_compose(documents[0]):
        return "a compose file", list(compose.compose_processes(documents[0], name, disk, outside))
    if helm.is_helm_values(documents[0]):
        return "Helm values", list(helm.helm_processes(documents[0], disk, outside))
    raise InputError(f"expected {KINDS}. For another chart, give what `helm template` prints.")


def _with_templates_marked(value: Any) -> Any:
    """A chat template keeps its own braces."""
    if isinstance(value, dict):
        return {key: _with_templates_marked(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_templates_marked, value))
    return _TEMPLATE.sub(unknown(TEMPLATE), value) if isinstance(value, str) and "{%" not in value else value
