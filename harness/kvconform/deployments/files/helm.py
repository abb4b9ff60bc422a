"""The Helm values of vLLM's production-stack, as that chart's templates turn them into servers."""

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
_SPLIT = "LMCache's split of prefill and decode"
_RAY = "with raySpec, the chart starts vLLM from another template, which kvconform does not read."
_CACHING_OFF = (
    "Prefix caching is off, as the chart has it for a vllmConfig without enablePrefixCaching. "
    "If yours is on, add that key."
)


def is_helm_values(document: Document) -> bool:
    return "servingEngineSpec" in document


def helm_processes(
    document: Document, disk: VisibleFiles, outside: ExternalVariables
) -> Iterator[DeclaredProcess]:
    engines = mapping_at(document, "servingEngineSpec")
    shared = {name: text(value) for name, value in mapping_at(engines, "configs").items()}
    for number, model in enumerate(mappings_at(engines, "modelSpec")):
        config, template = mapping_at(model, "vllmConfig"), text(model.get("chatTemplate"))
        settings = model | ({"enablePrefixCaching": False} if config else {}) | config
        is_off_unasked = config and "enablePrefixCaching" not in config
        words = [*SERVE, *filter(None, [text(model.get("modelURL"))]), *_flags(settings)]
        words += [f"--chat-template={template}"] if template else []
        words += map(text, list_at(config, "extraArgs"))
        connector, lmcache = _lmcache(mapping_at(model, "lmcacheConfig"), document)
        own = model.get("chatTemplateConfigMap")
        environments = [environment_of(one, {}, outside) for one in (engines, model)]
        placement = _placement(model)
        ray, role = mapping_at(model, "raySpec"), _role(mapping_at(model, "lmcacheConfig"))
        if model.get("enabled", True):
            yield DeclaredProcess(
                name=text(model.get("name")),
                words=(*words, *connector),
                env=shared | environments[0].variables | environments[1].variables | lmcache,
                disk=replace(disk, texts={template: text(own)} if own else {}),
                image=f"{text(model.get('repository'))}:{text(model.get('tag'))}",
                replicas=text(model.get("replicaCount", 1)),
                gpus=placement.gpus,
                hints=placement.hints,
                uncovered=(*(part for one in environments for part in one.uncovered), *[_SPLIT] * bool(role)),
                doubt=_RAY if ray and ray.get("enabled", True) else None,
                origin=str(number),
                role=role,
                routing=text(mapping_at(document, "routerSpec").get("routingLogic", "roundrobin")),
                assumed=(_CACHING_OFF,) if is_off_unasked and "--enable-prefix-caching" not in words else (),
            )


def _role(lmcache: Document) -> str | None:
    if not (lmcache.get("enabled") and lmcache.get("enablePD")):
        return None
    return "prefill" if lmcache.get("kvRole") == "kv_producer" else "decode"


def _placement(model: Document) -> GpuPlacement:
    required = {"nodeSelectorTerms": model.get("nodeSelectorTerms")}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}
    pod = {"affinity": model.get("affinity") or affinity, "nodeSelector": model.get("nodeSelector")}
    return placement_of_pod(pod, [text(model.get("requestGPUType"))])


def _flags(settings: Document) -> Iterator[str]:
    yield from (f"{name}={text(settings[key])}" for key, name in _FLAGS.items() if settings.get(key))
    for key, name in _SWITCHES.items():
        if settings.get(key):
            yield name
        elif key in settings and key in ("enableChunkedPrefill", "enablePrefixCaching"):
            yield name.replace("--", "--no-", 1)


def _lmcache(config: Document, document: Document) -> tuple[list[str], dict[str, str]]:
    if not config.get("enabled"):
        return [], {}
    connector = {"kv_connector": "LMCacheConnectorV1", "kv_role": config.get("kvRole", "kv_both")}
    env: dict[str, str] = {}
    if (size := text(config.get("cpuOffloadingBufferSize"))) not in ("", "0"):
        env |= {"LMCACHE_LOCAL_CPU": "True", "LMCACHE_MAX_LOCAL_CPU_SIZE": size}
    elif config.get("enablePD"):  # the chart then turns the CPU tier off, and LMCache only moves KV
        return [], {}
    if size := text(config.get("diskOffloadingBufferSize")):
        env["LMCACHE_MAX_LOCAL_DISK_SIZE"] = size
    if (server := mapping_at(document, "cacheserverSpec")) and server.get("enabled", True):
        env["LMCACHE_REMOTE_URL"] = "the chart's cache server"
    return [f"--kv-transfer-config={compact_json(connector)}"], env
