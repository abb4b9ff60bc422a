"""The pods that Kubernetes objects create: how many there are, and how Services route requests to them."""

import difflib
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
_AUTOSCALED = (
    "The autoscaler is assumed not to change the number of replicas. Give --replicas N to test another."
)
ROLES = ("prefill", "decode")


@dataclass(frozen=True)
class PodSet:
    """A `PodSet` is the pods that are created from one pod template, or a single Pod."""

    name: str
    """The name of the workload that owns the pods, such as a Deployment."""
    origin: str
    namespace: str
    spec: Document
    metadata: Document
    count: str
    assumed: tuple[str, ...]
    refusal_reason: str | None

    @property
    def labels(self) -> dict[str, str]:
        return {key: text(value) for key, value in mapping_at(self.metadata, "labels").items()}

    @property
    def role(self) -> str | None:
        """`prefill` or `decode`, if a label gives the pods a role in prefill/decode disaggregation."""
        named = (value for key, value in self.labels.items() if re.search(r"(role|type|component)$", key))
        return next((value for value in named if value in ROLES), None)


def name_of(resource: Document) -> str:
    return text(mapping_at(resource, "metadata").get("name"))


def namespace_of(resource: Document) -> str:
    return text(mapping_at(resource, "metadata").get("namespace"))


def in_namespace(objects: list[Document], namespace: str) -> list[Document]:
    """Return the objects in a namespace. An object that states no namespace counts as being in every one."""
    return [resource for resource in objects if not namespace or namespace_of(resource) in (namespace, "")]


def find_pod_sets(objects: list[Document], scalers: list[Document]) -> Iterator[PodSet]:
    """Yield the pods that Kubernetes objects create, apart from those that have ended.

    If the list holds both an owner and the objects that it owns, only the owned objects count.
    """
    owners = {(namespace_of(resource), name) for resource in objects for name in _owners(resource)}
    for number, resource in enumerate(objects):
        kind = text(resource.get("kind"))
        namespace = namespace_of(resource)
        if ((namespace, name_of(resource)) in owners and kind != "Pod") or _has_ended(resource):
            continue
        refusal_reason = _why_pods_are_unknown(kind, text(resource.get("apiVersion")))
        for index, (template, spec, stated_count) in enumerate(_pod_templates(resource, resource, None)):
            count, assumed = _apply_autoscaler(
                resource, _pod_count(resource, template, stated_count), in_namespace(scalers, namespace)
            )
            name = [name_of(resource), *_owners(resource)][-1]
            metadata = mapping_at(template, "metadata")
            yield PodSet(name, f"{number}.{index}", namespace, spec, metadata, count, assumed, refusal_reason)


def _why_pods_are_unknown(kind: str, api_version: str) -> str | None:
    """Return why an object's pods may not be what its templates say, or None if they are."""
    if kind in _PLAIN_KINDS.split():
        return None
    if not kind:
        return "an object with pods has no `kind`. Give it one, such as Deployment."
    # The API group of a custom resource always has a dot.
    if "." not in api_version and (close := difflib.get_close_matches(kind, _PLAIN_KINDS.split(), 1, 0.8)):
        return f"Kubernetes has no kind {kind!r}. Did you mean {close[0]!r}?"
    return f"the pods are created by the operator of a {kind}, which may add flags to them."


def _owners(resource: Document) -> list[str]:
    """Return the name of an object's owner, followed by the Deployment's name if that is a ReplicaSet."""
    metadata = mapping_at(resource, "metadata")
    names = [text(owner.get("name")) for owner in mappings_at(metadata, "ownerReferences")][:1]
    ending = f"-{text(mapping_at(metadata, 'labels').get('pod-template-hash'))}"
    return [*names, *(name.removesuffix(ending) for name in names)]


def _has_ended(resource: Document) -> bool:
    is_over = mapping_at(resource, "status").get("phase") in ("Succeeded", "Failed")
    return is_over or bool(mapping_at(resource, "metadata").get("deletionTimestamp"))


def _pod_templates(
    value: object, parent: Document, count: object
) -> Iterator[tuple[Document, Document, object]]:
    """Yield each pod's template and spec, with the nearest count of replicas above it."""
    if isinstance(value, list):
        for item in value:
            yield from _pod_templates(item, parent, count)
    elif isinstance(value, dict):
        count = next(
            (value[key] for key in ("replicas", "minReplicas", "parallelism") if key in value), count
        )
        if isinstance(value.get("containers"), list):
            yield parent, value, count
            return
        for item in value.values():
            yield from _pod_templates(item, value, count)


def _pod_count(workload: Document, template: Document, stated: object) -> str:
    """Return the number of pods that a workload creates from one template, as text that may be unknown."""
    group = mapping_at(workload, "spec", "leaderWorkerTemplate")
    count = text(1 if stated is None else stated)
    if workload.get("kind") == "DaemonSet":
        return text(mapping_at(workload, "status").get("desiredNumberScheduled", _UNCOUNTED))
    if template is group.get("workerTemplate"):
        size = text(group.get("size", 1))
        if not re.fullmatch(r"\d{1,9} [1-9]\d{0,8}", f"{count} {size}"):
            return _UNCOUNTED
        workers = int(size) - 1 if "leaderTemplate" in group else int(size)
        return str(int(count) * workers)
    annotations = mapping_at(template, "metadata", "annotations")
    return next(
        (text(value) for key, value in annotations.items() if re.search("/min-?[sS]cale$", key)), count
    )


def is_scaler(resource: Document) -> bool:
    """Return whether a Kubernetes object is an autoscaler, such as a HorizontalPodAutoscaler."""
    return bool(mapping_at(resource, "spec", "scaleTargetRef"))


def _apply_autoscaler(workload: Document, count: str, scalers: list[Document]) -> tuple[str, tuple[str, ...]]:
    """Return a workload's pod count, clamped to its autoscaler's range, and what was assumed about it."""
    for spec in (mapping_at(scaler, "spec") for scaler in scalers):
        target = mapping_at(spec, "scaleTargetRef")
        if target.get("name") != name_of(workload) or target.get("kind") not in (None, workload.get("kind")):
            continue
        minimum = text(spec.get("minReplicas") or spec.get("minReplicaCount") or 1)
        maximum = text(spec.get("maxReplicas") or spec.get("maxReplicaCount") or 10**8)
        if not re.fullmatch(r"(\d{1,9} ){3}", f"{count} {minimum} {maximum} "):
            return _UNCOUNTED, ()
        return str(min(max(int(count), int(minimum)), int(maximum))), (_AUTOSCALED,)
    return count, ()


def routing_to(pods: PodSet, objects: list[Document]) -> str | None:
    """Return how the Services and InferencePools that select these pods spread requests over them."""
    found = set()
    for resource in in_namespace(objects, pods.namespace):
        spec = mapping_at(resource, "spec")
        selector = mapping_at(spec, "selector", "matchLabels") or mapping_at(spec, "selector")
        if selector and {key: text(value) for key, value in selector.items()}.items() <= pods.labels.items():
            if resource.get("kind") == "InferencePool":
                found.add("llm_d")
            elif spec.get("sessionAffinity") == "ClientIP":
                found.add("session")
            elif spec.get("clusterIP") != "None":
                found.add("random")
    return next((word for word in ("llm_d", "session", "random") if word in found), None)
