"""The containers of Kubernetes manifests, in whatever kind of object. A Secret is never read."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from kvconform.deployments.files.commands import SCRIPT_OPTION
from kvconform.deployments.files.processes import Disk, Process, list_at, mapping_at, mappings_at, text
from kvconform.deployments.files.unknowns import Outside
from kvconform.flags.variables import is_engines
from kvconform.support.documents import Document

ConfigMaps = Mapping[str, Mapping[str, str]]
_REFERENCE = re.compile(r"\$\$(?=\()|\$\(([A-Za-z_]\w*)\)")
# Kubernetes leaves these as they are. In what no shell reads, they are for envsubst or the like.
_PLACEHOLDER = re.compile(r"\$\{(\w+)\}|\$([A-Z_][A-Z_\d]+)")
_INJECTED = (
    "There is no tier, though LMCache's operator is asked to add one to the pod. "
    "To gate that, give what `kubectl get pod NAME -o yaml` prints."
)


def is_manifest(document: Document) -> bool:
    return "apiVersion" in document and "kind" in document


def kubernetes_processes(documents: list[Document], disk: Disk, outside: Outside) -> Iterator[Process]:
    objects = [one for document in documents for one in mappings_at(document, "items") or [document]]
    maps = {
        _name(one): {key: text(value) for key, value in mapping_at(one, "data").items()}
        for one in objects
        if one.get("kind") == "ConfigMap"
    }
    routing = _routing(objects)
    for workload in objects:
        for pod, replicas in _pods(workload, None):
            count, scaled = _replicas(workload, replicas, objects)
            for container in (*mappings_at(pod, "containers"), *_sidecars(pod)):
                env, unseen = environment_of(container, maps, outside)
                limits = mapping_at(container, "resources", "limits")
                yield Process(
                    name=_name(workload),
                    words=_words(container, env, outside),
                    env=env,
                    disk=replace(disk, texts=dict(_mounted(container, pod, maps))),
                    image=_filled(text(container.get("image")), outside),
                    uses_entrypoint=not container.get("command"),
                    replicas=_filled(count, outside),
                    placement=str([pod.get("nodeSelector"), pod.get("affinity"), list(limits)]),
                    routing=routing,
                    assumed=(*scaled, *unseen, *_injected(workload)),
                )


def _name(one: Document) -> str:
    return text(mapping_at(one, "metadata").get("name"))


def _pods(value: object, replicas: object) -> Iterator[tuple[Document, object]]:
    """Each with the nearest count of replicas above it."""
    if isinstance(value, dict):
        replicas = value.get("replicas", value.get("minReplicas", replicas))
        if isinstance(value.get("containers"), list):
            yield value, replicas
            return
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _pods(item, replicas)


def _sidecars(pod: Document) -> list[Document]:
    return [one for one in mappings_at(pod, "initContainers") if one.get("restartPolicy") == "Always"]


def _replicas(workload: Document, stated: object, objects: list[Document]) -> tuple[str, list[str]]:
    for scaler in objects:
        spec = mapping_at(scaler, "spec")
        if mapping_at(spec, "scaleTargetRef").get("name") == _name(workload):
            count = text(stated or spec.get("minReplicas") or spec.get("minReplicaCount") or 1)
            return count, ["The autoscaler keeps the number of replicas as it is."]
    return text(1 if stated is None else stated), []


def _injected(workload: Document) -> list[str]:
    about = mapping_at(workload, "spec", "template", "metadata")
    keys = [*mapping_at(about, "labels"), *mapping_at(about, "annotations")]
    is_asked = any("lmcache" in key and "inject" in key for key in keys)
    return [_INJECTED] if is_asked else []


def _routing(objects: list[Document]) -> str | None:
    if any(one.get("kind") == "InferencePool" for one in objects):
        return "prefix"
    is_sticky = any(mapping_at(one, "spec").get("sessionAffinity") == "ClientIP" for one in objects)
    return "session" if is_sticky else None


def environment_of(
    container: Document, maps: ConfigMaps, outside: Outside
) -> tuple[dict[str, str], list[str]]:
    """Also what had to be assumed of it."""
    env: dict[str, str] = {}
    assumed = []
    for source in mappings_at(container, "envFrom"):
        name = text(mapping_at(source, "configMapRef").get("name"))
        env |= {text(source.get("prefix")) + key: value for key, value in maps.get(name, {}).items()}
        if name not in maps:
            assumed.append("What envFrom takes from outside the file sets no variable of vLLM or LMCache.")
            env |= {key: value for key, value in outside.given.items() if is_engines(key)}
    for entry in mappings_at(container, "env"):
        name, wanted = text(entry.get("name")), mapping_at(entry, "valueFrom", "configMapKeyRef")
        if entry.get("valueFrom"):
            env[name] = maps.get(text(wanted.get("name")), {}).get(
                text(wanted.get("key")), outside.value(name)
            )
        else:
            env[name] = _filled(_expanded(text(entry.get("value")), env, outside), outside)
    return env, assumed


def _expanded(word: str, env: Mapping[str, str], outside: Outside, is_script: bool = False) -> str:
    """In a script, a $(NAME) that is no variable is left to the shell."""

    def replaced(found: re.Match[str]) -> str:
        if not (name := found[1]):
            return "$"
        return env.get(name, found[0] if is_script and not name.isupper() else outside.value(name))

    return _REFERENCE.sub(replaced, word)


def _filled(word: str, outside: Outside) -> str:
    return _PLACEHOLDER.sub(lambda found: outside.value(found[1] or found[2]), word)


def _words(container: Document, env: Mapping[str, str], outside: Outside) -> tuple[str, ...]:
    words = list(map(text, (*list_at(container, "command"), *list_at(container, "args"))))
    if any(map(SCRIPT_OPTION.fullmatch, words[1:4])) and words[0].endswith("sh"):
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
