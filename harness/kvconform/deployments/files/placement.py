"""Detection of the GPU model in a deployment file, from the labels of the nodes that it may run on."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from kvconform.deployments.files.processes import DeclaredProcess, list_at, mapping_at, mappings_at, text
from kvconform.deployments.files.unknowns import known_part
from kvconform.models.hardware import hardware_named_in
from kvconform.support.documents import Document

_NAMES_A_GPU = re.compile(
    r"gpu[./_-]?(product|name|model|type)$|accelerator$|gpu\.nvidia\.com/(class|model)$"
)
_NAMES_A_MACHINE = re.compile(r"instance-type$")
_NAMES_NO_MODEL = re.compile(r"(nvidia(\.com)?[-/]?)?(gpu)?|true", re.IGNORECASE)
# These words rule out the default GPU, even if they do not say which GPU is used instead.
_ANOTHER_GPU = re.compile(
    r"amd\.com|(?<![a-z\d])(rocm|habana|gaudi|xpu|tpu|neuron|ascend|rtx|mi\d{3}x?|[av]100|a10g?|l40?s?|t4|h200?"
    r"|g?[bh][23]00)(?![a-z\d])",
    re.IGNORECASE,
)
_LONGEST_NAME = 63


@dataclass(frozen=True)
class GpuPlacement:
    """A `GpuPlacement` holds the node labels that name a GPU or instance type, with all labels as hints."""

    gpus: tuple[str, ...] = ()
    hints: tuple[str, ...] = ()


def placement_by_labels(labels: Iterable[tuple[str, str]]) -> GpuPlacement:
    """Return the placement that node labels give. A GPU's name is preferred to an instance type."""
    labels = [(key, value) for key, value in labels if not _NAMES_NO_MODEL.fullmatch(value)]
    gpus = [value for key, value in labels if _NAMES_A_GPU.search(key)]
    machines = [value for key, value in labels if _NAMES_A_MACHINE.search(key)]
    return GpuPlacement(tuple(gpus or machines), tuple(value for _, value in labels))


def placement_of_pod(pod: Document, resources: Iterable[str]) -> GpuPlacement:
    """Return the placement that a pod's node selector, node affinity and resources require.

    A preference or a `NotIn` rule is ignored, because it does not say where the pod runs.
    """
    required = mapping_at(pod, "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution")
    labels = [(key, text(value)) for key, value in mapping_at(pod, "nodeSelector").items()]
    labels += _allowed_labels(mappings_at(required, "nodeSelectorTerms"))
    slices = [("gpu.product", name) for name in resources if "/mig-" in name]
    return placement_by_labels(slices or [*labels, *(("resource", name) for name in resources)])


def _allowed_labels(terms: list[Document]) -> Iterator[tuple[str, str]]:
    """Yield each label and value that an `In` rule of these node selector terms allows."""
    for term in terms:
        for rule in mappings_at(term, "matchExpressions"):
            if rule.get("operator") == "In":
                yield from ((text(rule.get("key")), text(value)) for value in list_at(rule, "values"))


def find_hardware(servers: Sequence[DeclaredProcess]) -> tuple[str | None, str | None]:
    """Return (the name of the servers' GPU, None), or (None, None) if the file names no GPU.

    If the file names an unknown GPU, or several, return (None, the file's text for them).
    """
    if named := list(dict.fromkeys(word for server in servers for word in server.gpus)):
        found = set(map(hardware_named_in, named))
    else:
        words = dict.fromkeys(word for server in servers for word in (*server.hints, server.image or ""))
        named = list(filter(hardware_named_in, words)) or list(filter(_ANOTHER_GPU.search, words))
        found = set(map(hardware_named_in, named))
    if len(found) > 1 or None in found:
        return None, " or ".join(known_part(word)[:_LONGEST_NAME] or "a variable" for word in named[:4])
    return next(iter(found), None), None
