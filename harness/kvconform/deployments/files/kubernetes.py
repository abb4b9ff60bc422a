"""The reader for Kubernetes manifests and Pod lists. A Secret is never read."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from kvconform.deployments.files.commands import SCRIPT_OPTION
from kvconform.deployments.files.llm_d import picker_configs
from kvconform.deployments.files.placement import placement_of_pod
from kvconform.deployments.files.processes import (
    DeclaredProcess,
    VisibleFiles,
    list_at,
    mapping_at,
    mappings_at,
    text,
)
from kvconform.deployments.files.unknowns import ExternalVariables
from kvconform.deployments.files.workloads import (
    PodSet,
    find_pod_sets,
    in_namespace,
    is_scaler,
    name_of,
    routing_to,
)
from kvconform.flags.variables import is_engine_variable
from kvconform.support.documents import Document

ConfigMaps = Mapping[str, Mapping[str, str]]
_REFERENCE = re.compile(r"\$\$(?=\()|\$\(([A-Za-z_]\w*)\)")
# Kubernetes does not expand ${NAME} or $NAME. Outside a shell script, they are meant for envsubst or similar.
_PLACEHOLDER = re.compile(r"\$\{(\w+)\}|\$([A-Z_][A-Z_\d]+)")
_INJECTED = "the tier that LMCache's operator adds to the pod, which `kubectl get pods -o yaml` would show"
_SECRET_ASSUMPTION = (
    "The Secret that envFrom names is not read, and is assumed to set no variable of vLLM or LMCache."
)


@dataclass(frozen=True)
class ContainerEnvironment:
    """A `ContainerEnvironment` is a container's variables, with what was assumed or could not be read."""

    variables: dict[str, str]
    assumed: tuple[str, ...]
    uncovered: tuple[str, ...]


def is_manifest(document: Document) -> bool:
    return "apiVersion" in document and "kind" in document


def kubernetes_processes(
    documents: list[Document], visible_files: VisibleFiles, external: ExternalVariables
) -> Iterator[DeclaredProcess]:
    """Yield the process of each container and sidecar that Kubernetes manifests declare."""
    objects = [
        resource for document in documents for resource in mappings_at(document, "items") or [document]
    ]
    config_maps = [resource for resource in objects if resource.get("kind") == "ConfigMap"]
    services = [resource for resource in objects if resource.get("kind") in ("Service", "InferencePool")]
    scalers = list(filter(is_scaler, objects))
    for pods in find_pod_sets(objects, scalers):
        external.budget.spend(len(objects))
        maps = {
            name_of(resource): {key: text(value) for key, value in mapping_at(resource, "data").items()}
            for resource in in_namespace(config_maps, pods.namespace)
        }
        configs = picker_configs(list(in_namespace(objects, pods.namespace)))
        init_containers = mappings_at(pods.spec, "initContainers")
        sidecars = [container for container in init_containers if container.get("restartPolicy") == "Always"]
        for index, container in enumerate([*mappings_at(pods.spec, "containers"), *sidecars]):
            process = _container_process(pods, container, maps, visible_files, external)
            yield replace(
                process,
                routing=routing_to(pods, services),
                picker_configs=configs,
                origin=f"{pods.origin}/{index}",
            )


def _container_process(
    pods: PodSet,
    container: Document,
    maps: ConfigMaps,
    visible_files: VisibleFiles,
    external: ExternalVariables,
) -> DeclaredProcess:
    env = environment_of(container, maps, external)
    placement = placement_of_pod(pods.spec, mapping_at(container, "resources", "limits"))
    return DeclaredProcess(
        name=pods.name,
        words=_command_line(container, env.variables, external),
        env=env.variables,
        visible_files=replace(visible_files, texts=dict(_mounted_config_files(container, pods.spec, maps))),
        image=_fill_placeholders(text(container.get("image")), external),
        uses_entrypoint=not container.get("command"),
        replicas=_fill_placeholders(pods.count, external),
        gpus=placement.gpus,
        hints=placement.hints,
        assumed=(*pods.assumed, *env.assumed),
        uncovered=(*env.uncovered, *_injected_connector(pods)),
        refusal_reason=pods.refusal_reason,
        namespace=pods.namespace,
        role=pods.role,
        shared_folders=_shared_folders(container, pods.spec),
    )


def _shared_folders(container: Document, pod: Document) -> tuple[str, ...]:
    """Return where a container mounts the volumes that all pods of a workload have in common."""
    volumes = mappings_at(pod, "volumes")
    shared = [entry.get("name") for entry in volumes if entry.keys() & {"persistentVolumeClaim", "nfs"}]
    mounts = mappings_at(container, "volumeMounts")
    return tuple(
        text(mount.get("mountPath"))
        for mount in mounts
        if mount.get("name") in shared and "subPathExpr" not in mount
    )


def _injected_connector(pods: PodSet) -> list[str]:
    """Return a not-covered entry if LMCache's operator would add a KV connector to these pods.

    A live Pod, which has a uid, already shows what was added.
    """
    keys = [*pods.labels, *mapping_at(pods.metadata, "annotations")]
    requests_injection = any("lmcache" in key and "inject" in key for key in keys)
    return [_INJECTED] if requests_injection and "uid" not in pods.metadata else []


def environment_of(
    container: Document, maps: ConfigMaps, external: ExternalVariables
) -> ContainerEnvironment:
    """Return the variables that a container gets from its `envFrom` and `env` keys."""
    env: dict[str, str] = {}
    assumed = []
    uncovered = []
    for source in mappings_at(container, "envFrom"):
        name = text(mapping_at(source, "configMapRef").get("name"))
        external.budget.spend(len(maps.get(name, {})))
        env |= {text(source.get("prefix")) + key: value for key, value in maps.get(name, {}).items()}
        if name not in maps:
            if name:
                uncovered.append(f"the variables of the ConfigMap {name}, which is not in the file")
            else:
                assumed.append(_SECRET_ASSUMPTION)
            env |= {key: value for key, value in external.given.items() if is_engine_variable(key)}
    for entry in mappings_at(container, "env"):
        name = text(entry.get("name"))
        reference = mapping_at(entry, "valueFrom", "configMapKeyRef")
        if entry.get("valueFrom"):
            env[name] = maps.get(text(reference.get("name")), {}).get(
                text(reference.get("key")), external.value(name)
            )
        else:
            env[name] = _fill_placeholders(
                _expand_references(text(entry.get("value")), env, external), external
            )
    return ContainerEnvironment(env, tuple(assumed), tuple(uncovered))


def _expand_references(
    word: str, env: Mapping[str, str], external: ExternalVariables, is_script: bool = False
) -> str:
    """Expand Kubernetes' $(NAME) references. In a script, one that is not a variable is left to the shell."""

    def substitute(found: re.Match[str]) -> str:
        if not (name := found[1]):
            return "$"
        fallback = found[0] if is_script and not name.isupper() else external.value(name)
        return external.budget.charge_for(env.get(name, fallback))

    return _REFERENCE.sub(substitute, word)


def _fill_placeholders(word: str, external: ExternalVariables) -> str:
    """Replace each ${NAME} or $NAME by the value that the user gave, or by the mark of an unknown value."""
    return _PLACEHOLDER.sub(lambda found: external.value(found[1] or found[2]), word)


def _is_a_script(words: list[str]) -> bool:
    return any(map(SCRIPT_OPTION.fullmatch, words[1:4])) and words[0].endswith("sh")


def _command_line(
    container: Document, env: Mapping[str, str], external: ExternalVariables
) -> tuple[str, ...]:
    """Return a container's `command` and `args` as one command line, with its variables filled in."""
    words = list(map(text, (*list_at(container, "command"), *list_at(container, "args"))))
    if _is_a_script(words):
        return tuple(_expand_references(word, env, external, is_script=True) for word in words)
    return tuple(_fill_placeholders(_expand_references(word, env, external), external) for word in words)


def _mounted_config_files(container: Document, pod: Document, maps: ConfigMaps) -> Iterator[tuple[str, str]]:
    """Yield the path and the text of each file that a container mounts from a ConfigMap."""
    volumes = {entry.get("name"): mapping_at(entry, "configMap") for entry in mappings_at(pod, "volumes")}
    for mount in mappings_at(container, "volumeMounts"):
        volume = volumes.get(mount.get("name"), {})
        renamed = {entry.get("key"): entry.get("path") for entry in mappings_at(volume, "items")}
        for key, content in maps.get(text(volume.get("name")), {}).items():
            mount_path = text(mount.get("mountPath"))
            name = renamed.get(key, key)
            if mount.get("subPath") in (None, name):
                yield (
                    os.path.normpath(mount_path if mount.get("subPath") else f"{mount_path}/{name}"),
                    content,
                )
