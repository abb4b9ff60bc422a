"""The pods that Kubernetes objects stand for: how many there are, and which Service leads to them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from kvconform.deployments.files.processes import mapping_at, mappings_at, text
from kvconform.deployments.files.unknowns import COMPUTED, unknown
from kvconform.support.documents import Document

# The pods of these kinds are what their templates say. An operator of any other kind may add to them.
_PLAIN_KINDS = """
Pod Deployment StatefulSet ReplicaSet ReplicationController DaemonSet Job CronJob Rollout DeploymentConfig
LeaderWorkerSet Service InferenceService
"""
_UNCOUNTED = unknown(COMPUTED)
_AUTOSCALED = "The autoscaler keeps the number of replicas as it is. --replicas N gives another."
ROLES = ("prefill", "decode")


@dataclass(frozen=True)
class PodSet:
    """The pods of one template, or a single Pod."""

    name: str
    """That of their workload, such as a Deployment."""
    origin: str
    namespace: str
    spec: Document
    metadata: Document
    count: str
    assumed: tuple[str, ...]
    doubt: str | None

    @property
    def labels(self) -> dict[str, str]:
        return {key: text(value) for key, value in mapping_at(self.metadata, "labels").items()}

    @property
    def role(self) -> str | None:
        named = (value for key, value in self.labels.items() if re.search(r"(role|type|component)$", key))
        return next((value for value in named if value in ROLES), None)


def name_of(one: Document) -> str:
    return text(mapping_at(one, "metadata").get("name"))


def namespace_of(one: Document) -> str:
    return text(mapping_at(one, "metadata").get("namespace"))


def in_namespace(objects: list[Document], namespace: str) -> list[Document]:
    """An object that states no namespace is applied to the same one as the others."""
    return [one for one in objects if not namespace or namespace_of(one) in (namespace, "")]


def pods_in(objects: list[Document], scalers: list[Document]) -> Iterator[PodSet]:
    """Where a list holds both an object and those that it owns, only the latter count."""
    owners = {(namespace_of(one), name) for one in objects for name in _owners(one)}
    for number, one in enumerate(objects):
        kind, namespace = text(one.get("kind")), namespace_of(one)
        if ((namespace, name_of(one)) in owners and kind != "Pod") or _has_ended(one):
            continue
        doubt = None
        if kind not in _PLAIN_KINDS.split():
            doubt = f"its pods are made by the operator of a {kind}, which may add flags to them."
        for place, (template, spec, stated) in enumerate(_templates(one, one, None)):
            count, assumed = _scaled(one, _count(one, template, stated), in_namespace(scalers, namespace))
            name = [name_of(one), *_owners(one)][-1]
            metadata = mapping_at(template, "metadata")
            yield PodSet(name, f"{number}.{place}", namespace, spec, metadata, count, assumed, doubt)


def _owners(one: Document) -> list[str]:
    """Return the name of an object's owner, and after a ReplicaSet's that of its Deployment."""
    metadata = mapping_at(one, "metadata")
    names = [text(owner.get("name")) for owner in mappings_at(metadata, "ownerReferences")][:1]
    ending = f"-{text(mapping_at(metadata, 'labels').get('pod-template-hash'))}"
    return [*names, *(name.removesuffix(ending) for name in names)]


def _has_ended(one: Document) -> bool:
    is_over = mapping_at(one, "status").get("phase") in ("Succeeded", "Failed")
    return is_over or bool(mapping_at(one, "metadata").get("deletionTimestamp"))


def _templates(value: object, parent: Document, count: object) -> Iterator[tuple[Document, Document, object]]:
    """Yield each pod's template and spec, with the nearest count of replicas above it."""
    if isinstance(value, list):
        for item in value:
            yield from _templates(item, parent, count)
    elif isinstance(value, dict):
        count = next(
            (value[key] for key in ("replicas", "minReplicas", "parallelism") if key in value), count
        )
        if isinstance(value.get("containers"), list):
            yield parent, value, count
            return
        for item in value.values():
            yield from _templates(item, value, count)


def _count(workload: Document, template: Document, stated: object) -> str:
    group = mapping_at(workload, "spec", "leaderWorkerTemplate")
    count = text(1 if stated is None else stated)
    if workload.get("kind") == "DaemonSet":
        return text(mapping_at(workload, "status").get("desiredNumberScheduled", _UNCOUNTED))
    if template is group.get("workerTemplate"):
        size = text(group.get("size", 1))
        if not re.fullmatch(r"\d{1,9} [1-9]\d{0,8}", f"{count} {size}"):
            return _UNCOUNTED
        return str(int(count) * (int(size) - ("leaderTemplate" in group)))
    annotations = mapping_at(template, "metadata", "annotations")
    return next(
        (text(value) for key, value in annotations.items() if re.search("/min-?[sS]cale$", key)), count
    )


def is_scaler(one: Document) -> bool:
    return bool(mapping_at(one, "spec", "scaleTargetRef"))


def _scaled(workload: Document, count: str, scalers: list[Document]) -> tuple[str, tuple[str, ...]]:
    """An autoscaler moves the count into its range."""
    for spec in (mapping_at(one, "spec") for one in scalers):
        target = mapping_at(spec, "scaleTargetRef")
        if target.get("name") != name_of(workload) or target.get("kind") not in (None, workload.get("kind")):
            continue
        least = text(spec.get("minReplicas") or spec.get("minReplicaCount") or 1)
        most = text(spec.get("maxReplicas") or spec.get("maxReplicaCount") or 10**8)
        if not re.fullmatch(r"(\d{1,9} ){3}", f"{count} {least} {most} "):
            return _UNCOUNTED, ()
        return str(min(max(int(count), int(least)), int(most))), (_AUTOSCALED,)
    return count, ()


def routing_to(pods: PodSet, objects: list[Document]) -> str | None:
    """Return how the Services and InferencePools that select these pods spread requests over them."""
    found = set()
    for one in in_namespace(objects, pods.namespace):
        spec = mapping_at(one, "spec")
        selector = mapping_at(spec, "selector", "matchLabels") or mapping_at(spec, "selector")
        if selector and {key: text(value) for key, value in selector.items()}.items() <= pods.labels.items():
            is_sticky = spec.get("sessionAffinity") == "ClientIP"
            found.add("llm_d" if one.get("kind") == "InferencePool" else "session" if is_sticky else None)
    return next((word for word in ("llm_d", "session") if word in found), None)
