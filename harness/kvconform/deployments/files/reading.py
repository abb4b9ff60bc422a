"""The entry point for reading a deployment file of any kind into a `DescribedDeployment`."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvconform.deployments.files import compose, containers, helm, kubernetes
from kvconform.deployments.files.commands import SERVE, resolve_programs
from kvconform.deployments.files.fallback_advice import fallback_advice
from kvconform.deployments.files.fleet import DescribedDeployment, describe_deployment
from kvconform.deployments.files.processes import DeclaredProcess, VisibleFiles
from kvconform.deployments.files.replicas import reduce_to_one_replica
from kvconform.deployments.files.shell import find_commands
from kvconform.deployments.files.startup_log import is_startup_log
from kvconform.deployments.files.unknowns import (
    RENDER_ADVICE,
    TEMPLATE,
    ExternalVariables,
    ReadingBudget,
    UnknownValue,
    unknown,
)
from kvconform.errors import InputError
from kvconform.flags import vocabulary
from kvconform.flags.parsing import parse_serve_config
from kvconform.support import limits
from kvconform.support.documents import Document
from kvconform.support.files import read_whole_text
from kvconform.support.yaml_files import yaml_documents

SUPPORTED_FILES = (
    "a serve config, a shell script, a compose file, Kubernetes manifests, the Helm values of "
    "production-stack, or what `kubectl get pods -o yaml` or `docker inspect` prints"
)
_YAML_SUFFIXES = (".yaml", ".yml", ".json")
_BEGINS_AS_YAML = re.compile(r"(\s*#[^!\n]?.*\n|\s*\n)*+(---|\{|\[\s*\{|[\w\"'-]+:(\s|$))")
_TEMPLATE = re.compile(r"\{\{-?\s*[\w.$\"(][^{}\n]{0,200}\}\}")
_MAX_DEFAULTS_REPORTED = 40
_MAX_UNKNOWNS_REPORTED = 20


@dataclass(frozen=True)
class DeploymentFile:
    """A `DeploymentFile` is the path of a deployment file, with the user's options for reading it."""

    path: Path
    service: str | None = None
    """The name of the vLLM server to read, if the file has several."""
    given: Mapping[str, str] = field(default_factory=dict)
    """The values of variables that the file uses but does not define, from --set or `engine.set`."""
    overridden: Collection[str] = ()
    """The flags and variables that are set elsewhere, so that the file need not give their values."""


def read_deployment(deployment_file: DeploymentFile) -> DescribedDeployment:
    """Return the deployment that a file describes.

    Raises InputError if the file cannot be read exactly. The message ends with other ways to read the
    deployment.
    """
    text = read_whole_text(deployment_file.path, limits.YAML_CHARACTERS)
    external = ExternalVariables(deployment_file.given)
    try:
        return _read(deployment_file, external)
    except InputError as error:
        others = " ".join(
            f"--set {name}=VALUE" for name in _further_unknowns(error, deployment_file, external.budget)
        )
        more = f" The file also needs {others}." if others else ""
        raise type(error)(f"{error}{more}\n{fallback_advice(deployment_file.path, text)}") from None


def _further_unknowns(error: InputError, deployment_file: DeploymentFile, budget: ReadingBudget) -> list[str]:
    """Return the other variables that the user would be asked for, after the one that `error` names.

    They are found by reading the file again and again, each time with a trial value for one more variable.
    """
    given = dict(deployment_file.given)
    names = [error.variable] if isinstance(error, UnknownValue) else []
    for name in names:  # The loop adds to this list as it finds more names.
        if name is None or name in given or len(names) > _MAX_UNKNOWNS_REPORTED:
            break
        for trial_value in ("1", ""):
            given[name] = trial_value
            try:
                _read(deployment_file, ExternalVariables(given, budget=budget))
            except UnknownValue as further:
                names.append(further.variable)
            except InputError:
                continue
            break
    return [name for name in dict.fromkeys(names) if name][1:]


def variables_assumed_unset(deployment_file: DeploymentFile) -> list[str]:
    """Return the variables that were assumed to be unset, and whose value would change the deployment."""
    external = ExternalVariables(deployment_file.given)
    found = _read(deployment_file, external)
    names = list(external.assumed_unset)[:_MAX_DEFAULTS_REPORTED]
    return [
        name
        for name in names
        if not _reads_the_same(found, deployment_file, {**deployment_file.given, name: unknown(name)})
    ]


def needed_values(deployment_file: DeploymentFile) -> dict[str, str]:
    """Return only those --set values that change the deployment.

    The others may be secrets, and must not be stored.
    """
    found = read_deployment(deployment_file)
    needed = dict(deployment_file.given)
    for name in deployment_file.given:
        fewer = {key: value for key, value in needed.items() if key != name}
        if _reads_the_same(found, deployment_file, fewer):
            needed = fewer
    return needed


def _reads_the_same(
    expected: DescribedDeployment, deployment_file: DeploymentFile, given: Mapping[str, str]
) -> bool:
    """Return whether reading the file with the variables `given` results in the deployment `expected`."""
    try:
        return _read(deployment_file, ExternalVariables(given)) == expected
    except InputError:
        return False


def _read(deployment_file: DeploymentFile, external: ExternalVariables) -> DescribedDeployment:
    """Detect a deployment file's kind, and read the file once with these external variables."""
    path = deployment_file.path
    text = read_whole_text(path, limits.YAML_CHARACTERS)
    visible_files = VisibleFiles(path.parent, read=[path])
    is_yaml = path.suffix.lower() in _YAML_SUFFIXES or _BEGINS_AS_YAML.match(text)
    documents = _parse_documents(text, path) if is_yaml else []
    if len(documents) == 1 and _is_serve_config(documents[0]):
        server, flags = reduce_to_one_replica(
            DeclaredProcess("", SERVE, {}, visible_files), parse_serve_config(documents[0], path)
        )
        return DescribedDeployment("a serve config", flags, uncovered=server.uncovered, files=(path,))
    try:
        if not is_yaml and is_startup_log(text):
            raise InputError(
                "this file is a vLLM start-up log. Give it with --startup-log in place of --config."
            )
        if is_yaml:
            kind, processes = _find_processes(documents, path.name, visible_files, external)
        else:
            kind = "a shell script"
            processes = find_commands(text, DeclaredProcess("", (), {}, visible_files), external)
        programs = [program for process in processes for program in resolve_programs(process, external)]
        return describe_deployment(kind, programs, deployment_file.service, deployment_file.overridden)
    except RecursionError:
        raise InputError(
            f"{path}: the file's scripts or functions are nested too deeply to be read."
        ) from None
    except InputError as error:
        error.args = (f"{path}: {error}",)
        raise


def _parse_documents(text: str, path: Path) -> list[Document]:
    """Parse a YAML or JSON file into mappings. The output of `docker inspect` gives one per container."""
    try:
        documents = yaml_documents(text, path)
    except InputError:
        if not (found := _TEMPLATE.search(text)):
            raise
        line = text.count("\n", 0, found.start()) + 1
        raise UnknownValue(f"{path}, line {line}: this file is a template. {RENDER_ADVICE}") from None
    if len(documents) == 1 and isinstance(listed := documents[0], list) and listed:
        is_container_list = all(
            isinstance(item, dict) and containers.is_inspect_output(item) for item in listed
        )
        documents = listed if is_container_list else documents
    if not all(isinstance(document, dict) for document in documents):
        raise InputError(
            f"{path}: expected {SUPPORTED_FILES}. "
            "A serve config maps flags to values, as in 'block-size: 32'."
        )
    return documents


def _is_serve_config(document: Document) -> bool:
    """Return whether a YAML document is a file for `vllm serve --config`.

    Some unknown keys are allowed, because they may be flags that are newer than kvconform.
    """
    if compose.is_compose(document):
        return False
    unknown_key_values = [
        value for key, value in document.items() if not vocabulary.is_known(f"--{key.lstrip('-')}")
    ]
    return 2 * len(unknown_key_values) < len(document) or not any(
        isinstance(value, dict | list) for value in unknown_key_values
    )


def _find_processes(
    documents: list[Document], name: str, visible_files: VisibleFiles, external: ExternalVariables
) -> tuple[str, list[DeclaredProcess]]:
    """Return a name for the kind of YAML file, and the processes that the file declares."""
    if documents and all(map(containers.is_inspect_output, documents)):
        return "Docker's containers", list(containers.inspected_processes(documents, visible_files))
    documents = list(map(_mark_templates, documents))
    if manifests := list(filter(kubernetes.is_manifest, documents)):
        return "Kubernetes manifests", list(
            kubernetes.kubernetes_processes(manifests, visible_files, external)
        )
    if compose.is_compose(documents[0]):
        return "a compose file", list(compose.compose_processes(documents[0], name, visible_files, external))
    if helm.is_helm_values(documents[0]):
        return "Helm values", list(helm.helm_processes(documents[0], visible_files, external))
    raise InputError(
        f"expected {SUPPORTED_FILES}. For any other Helm chart, give what `helm template` prints."
    )


def _mark_templates(value: Any) -> Any:
    """Return a YAML value with each {{ template }} expression replaced by the mark of an unknown value.

    A Jinja chat template is left as it is.
    """
    if isinstance(value, dict):
        return {key: _mark_templates(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_mark_templates, value))
    return _TEMPLATE.sub(unknown(TEMPLATE), value) if isinstance(value, str) and "{%" not in value else value
