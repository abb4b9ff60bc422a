"""The containers of Kubernetes manifests and of Pod lists. A Secret is never read."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from kvconform.deployments.files.commands import SCRIPT_OPTION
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
    in_namespace,
    is_scaler,
    name_of,
    pods_in,
    routing_to,
)
from kvconform.flags.variables import is_engines
from kvconform.support.documents import Document

ConfigMaps = Mapping[str, Mapping[str, str]]
_REFERENCE = re.compile(r"\$\$(?=\()|\$\(([A-Za-z_]\w*)\)")
# Kubernetes leaves these as they are. In what no shell reads, they are for envsubst or the like.
_PLACEHOLDER = re.compile(r"\$\{(\w+)\}|\$([A-Z_][A-Z_\d]+)")
_INJECTED = "the tier that LMCache's operator adds to the pod, which `kubectl get pods -o yaml` would show"
_SECRET = "The Secret that envFrom names sets no variable of vLLM or LMCache."


@dataclass(frozen=True)
class ContainerEnvironment:
    variables: dict[str, str]
    assumed: tuple[str, ...]
    uncovered: tuple[str, ...]


def is_manifest(document: Document) -> bool:
    return "apiVersion" in document and "kind" in document


def kubernetes_processes(
    documents: list[Document], disk: VisibleFiles, outside: ExternalVariables
) -> Iterator[DeclaredProcess]:
    objects = [one for document in documents for one in mappings_at(document, "items") or [document]]
    config_maps = [one for one in objects if one.get("kind") == "ConfigMap"]
    entrances = [one for one in objects if one.get("kind") in ("Service", "InferencePool")]
    scalers = list(filter(is_scaler, objects))
    for pods in pods_in(objects, scalers):
        outside.budget.spend(len(objects))
        maps = {
            name_of(one): {key: text(value) for key, value in mapping_at(one, "data").items()}
            for one in in_namespace(config_maps, pods.namespace)
        }
        sidecars = [
            one for one in mappings_at(pods.spec, "initContainers") if one.get("restartPolicy") == "Always"
        ]
        for place, container in enumerate([*mappings_at(pods.spec, "containers"), *sidecars]):
            process = _process(pods, container, maps, disk, outside)
            yield replace(process, routing=routing_to(pods, entrances), origin=f"{pods.origin}/{place}")


def _process(
    pods: PodSet, container: Document, maps: ConfigMaps, disk: VisibleFiles, outside: ExternalVariables
) -> DeclaredProcess:
    env = environment_of(container, maps, outside)
    placement = placement_of_pod(pods.spec, mapping_at(container, "resources", "limits"))
    return DeclaredProcess(
        name=pods.name,
        words=_words(container, env.variables, outside),
        env=env.variables,
        disk=replace(disk, texts=dict(_mounted(container, pods.spec, maps))),
        image=_filled(text(container.get("image")), outside),
        uses_entrypoint=not container.get("command"),
        replicas=_filled(pods.count, outside),
        gpus=placement.gpus,
        hints=placement.hints,
        assumed=(*pods.assumed, *env.assumed),
        uncovered=(*env.uncovered, *_injected(pods)),
        doubt=pods.doubt,
        namespace=pods.namespace,
        role=pods.role,
    )


def _injected(pods: PodSet) -> list[str]:
    keys = [*pods.labels, *mapping_at(pods.metadata, "annotations")]
    is_asked = any("lmcache" in key and "inject" in key for key in keys)
    return [_INJECTED] if is_asked and "uid" not in pods.metadata else []


def environment_of(container: Document, maps: ConfigMaps, outside: ExternalVariables) -> ContainerEnvironment:
    env: dict[str, str] = {}
    assumed, uncovered = [], []
    for source in mappings_at(container, "envFrom"):
        name = text(mapping_at(source, "configMapRef").get("name"))
        outside.budget.spend(len(maps.get(name, {})))
        env |= {text(source.get("prefix")) + key: value for key, value in maps.get(name, {}).items()}
        if name not in maps:
            assumed += [] if name else [_SECRET]
            uncovered += [f"the variables of the ConfigMap {name}, which is not in the file"] if name else []
            env |= {key: value for key, value in outside.given.items() if is_engines(key)}
    for entry in mappings_at(container, "env"):
        name, wanted = text(entry.get("name")), mapping_at(entry, "valueFrom", "configMapKeyRef")
        if entry.get("valueFrom"):
            env[name] = maps.get(text(wanted.get("name")), {}).get(
                text(wanted.get("key")), outside.value(name)
            )
        else:
            env[name] = _filled(_expanded(text(entry.get("value")), env, outside), outside)
    return ContainerEnvironment(env, tuple(assumed), tuple(uncovered))


def _expanded(word: str, env: Mapping[str, str], outside: ExternalVariables, is_script: bool = False) -> str:
    """In a script, a $(NAME) that is no variable is left to the shell."""

    def replaced(found: re.Match[str]) -> str:
        if not (name := found[1]):
            return "$"
        other = found[0] if is_script and not name.isupper() else outside.value(name)
        return outside.budget.expansion(env.get(name, other))

    return _REFERENCE.sub(replaced, word)


def _filled(word: str, outside: ExternalVariables) -> str:
    return _PLACEHOLDER.sub(lambda found: outside.value(found[1] or found[2]), word)


def _is_a_script(words: list[str]) -> bool:
    return any(map(SCRIPT_OPTION.fullmatch, words[1:4])) and words[0].endswith("sh")


def _words(container: Document, env: Mapping[str, str], outside: ExternalVariables) -> tuple[str, ...]:
    words = list(map(text, (*list_at(container, "command"), *list_at(container, "args"))))
    if _is_a_script(words):
        return tuple(_expanded(word, env, outside, is_script=True) for word in words)
    return tuple(_filled(_expanded(word, env, outside), outside) for word in words)


def _mounted(container: Document, pod: Document, maps: ConfigMaps) -> Iterator[tuple[str, str]]:
    volumes = {one.get("name"): mapping_at(one, "configMap") for one in mappings_at(pod, "volumes")}
    for mount in mappings_at(container, "volumeMounts"):
        volume = volumes.get(mount.get("name"), {})
        renamed = {one.get("key"): one.get("path") for one in mappings_at(volume, "items")}
        for key, content in maps.get(text(volume.get("name")), {}).items():
            place, name = text(mount.get("mountPath")), renamed.get(key, key)
            if mount.get("subPath") in (None, name):
                yield os.path.normpath(place if mount.get("subPath") else f"{place}/{name}"), content
