"""The reader for the Helm values of vLLM's production-stack, which mirrors that chart's templates."""

from collections.abc import Iterator
from dataclasses import replace

from kvconform.deployments.files.commands import SERVE
from kvconform.deployments.files.kubernetes import environment_of
from kvconform.deployments.files.placement import GpuPlacement, placement_of_pod
from kvconform.deployments.files.processes import (
    DeclaredProcess,
    VisibleFiles,
    list_at,
    mapping_at,
    mappings_at,
    text,
)
from kvconform.deployments.files.unknowns import ExternalVariables
from kvconform.support.documents import Document, compact_json

_FLAGS = {
    "maxModelLen": "--max-model-len",
    "dtype": "--dtype",
    "tensorParallelSize": "--tensor-parallel-size",
    "pipelineParallelSize": "--pipeline-parallel-size",
    "maxNumSeqs": "--max-num-seqs",
    "gpuMemoryUtilization": "--gpu-memory-utilization",
    "maxLoras": "--max-loras",
    "runner": "--runner",
    "convert": "--convert",
    "toolCallParser": "--tool-call-parser",
}
_SWITCHES = {
    "enableLoRA": "--enable-lora",
    "enableTool": "--enable-auto-tool-choice",
    "enableChunkedPrefill": "--enable-chunked-prefill",
    "enablePrefixCaching": "--enable-prefix-caching",
}
_LMCACHE_DISAGGREGATION = "LMCache's P/D disaggregation"
_RAY_REFUSAL = "with raySpec, the chart starts vLLM from another template, which kvconform does not read."
_CACHING_OFF = (
    "Prefix caching is off, because the chart turns it off for a vllmConfig without enablePrefixCaching. "
    "If it is on in your deployment, add that key."
)


def is_helm_values(document: Document) -> bool:
    return "servingEngineSpec" in document


def helm_processes(
    document: Document, visible_files: VisibleFiles, external: ExternalVariables
) -> Iterator[DeclaredProcess]:
    """Yield the vLLM server of each enabled `modelSpec` in production-stack's Helm values."""
    engines = mapping_at(document, "servingEngineSpec")
    shared = {name: text(value) for name, value in mapping_at(engines, "configs").items()}
    for number, model in enumerate(mappings_at(engines, "modelSpec")):
        config = mapping_at(model, "vllmConfig")
        template = text(model.get("chatTemplate"))
        settings = model | ({"enablePrefixCaching": False} if config else {}) | config
        is_off_by_default = config and "enablePrefixCaching" not in config
        words = [*SERVE, *filter(None, [text(model.get("modelURL"))]), *_flags(settings)]
        if template:
            words.append(f"--chat-template={template}")
        words += map(text, list_at(config, "extraArgs"))
        connector, lmcache = _lmcache_setup(mapping_at(model, "lmcacheConfig"), document)
        template_text = model.get("chatTemplateConfigMap")
        environments = [environment_of(spec, {}, external) for spec in (engines, model)]
        placement = _placement(model)
        ray = mapping_at(model, "raySpec")
        role = _role(mapping_at(model, "lmcacheConfig"))
        uncovered = [part for environment in environments for part in environment.uncovered]
        if role:
            uncovered.append(_LMCACHE_DISAGGREGATION)
        if model.get("enabled", True):
            yield DeclaredProcess(
                name=text(model.get("name")),
                words=(*words, *connector),
                env=shared | environments[0].variables | environments[1].variables | lmcache,
                visible_files=replace(
                    visible_files, texts={template: text(template_text)} if template_text else {}
                ),
                image=f"{text(model.get('repository'))}:{text(model.get('tag'))}",
                replicas=text(model.get("replicaCount", 1)),
                gpus=placement.gpus,
                hints=placement.hints,
                uncovered=tuple(uncovered),
                refusal_reason=_RAY_REFUSAL if ray and ray.get("enabled", True) else None,
                origin=str(number),
                role=role,
                routing=text(mapping_at(document, "routerSpec").get("routingLogic", "roundrobin")),
                assumed=(_CACHING_OFF,)
                if is_off_by_default and "--enable-prefix-caching" not in words
                else (),
            )


def _role(lmcache: Document) -> str | None:
    """Return a server's role under LMCache's prefill/decode disaggregation, or None if that is off."""
    if not (lmcache.get("enabled") and lmcache.get("enablePD")):
        return None
    return "prefill" if lmcache.get("kvRole") == "kv_producer" else "decode"


def _placement(model: Document) -> GpuPlacement:
    required = {"nodeSelectorTerms": model.get("nodeSelectorTerms")}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}
    pod = {"affinity": model.get("affinity") or affinity, "nodeSelector": model.get("nodeSelector")}
    return placement_of_pod(pod, [text(model.get("requestGPUType"))])


def _flags(settings: Document) -> Iterator[str]:
    """Yield the serve flags that the chart makes of a model's settings."""
    yield from (f"{name}={text(settings[key])}" for key, name in _FLAGS.items() if settings.get(key))
    for key, name in _SWITCHES.items():
        if settings.get(key):
            yield name
        elif key in settings and key in ("enableChunkedPrefill", "enablePrefixCaching"):
            yield name.replace("--", "--no-", 1)


def _lmcache_setup(config: Document, document: Document) -> tuple[list[str], dict[str, str]]:
    """Return the serve flags and the variables that the chart sets for an `lmcacheConfig`."""
    if not config.get("enabled"):
        return [], {}
    connector = {"kv_connector": "LMCacheConnectorV1", "kv_role": config.get("kvRole", "kv_both")}
    env: dict[str, str] = {}
    if (size := text(config.get("cpuOffloadingBufferSize"))) not in ("", "0"):
        env |= {"LMCACHE_LOCAL_CPU": "True", "LMCACHE_MAX_LOCAL_CPU_SIZE": size}
    elif config.get("enablePD"):  # The chart then turns the CPU tier off, and LMCache only transfers KV.
        return [], {}
    if size := text(config.get("diskOffloadingBufferSize")):
        env["LMCACHE_MAX_LOCAL_DISK_SIZE"] = size
    if (server := mapping_at(document, "cacheserverSpec")) and server.get("enabled", True):
        env["LMCACHE_REMOTE_URL"] = "the chart's cache server"
    return [f"--kv-transfer-config={compact_json(connector)}"], env
