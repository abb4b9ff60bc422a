"""Reads the scorers and weights of llm-d's router from an `EndpointPickerConfig`."""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath

from kvconform.deployments.files.processes import DeclaredRouter, mapping_at, mappings_at, text
from kvconform.errors import InputError
from kvconform.support.documents import Document, compact_json
from kvconform.support.yaml_files import yaml_document
from kvconform.weightless.protocol import RouterSettings

_KIND = "EndpointPickerConfig"
_PRECISE_SCORER = "precise-prefix-cache-scorer"
_WEIGHT_OF_SCORER = {
    "prefix-cache-scorer": "prefix_weight",
    _PRECISE_SCORER: "prefix_weight",
    "queue-scorer": "queue_weight",
    "kv-cache-utilization-scorer": "kv_cache_weight",
}
_AS_SIMULATED = ("max-score-picker", "prefill-filter", "decode-filter")
_INDEX_PLUGINS = ("prefix-cache-scorer", "approx-prefix-cache-producer")
_INDEX_SIZES = re.compile(r"maxPrefix|lruCapacity|[bB]lockSize")
_DEFAULT_ASSUMPTION = (
    f"llm-d's {_KIND} is not in the file, so its chart's default scorers and weights are assumed. "
    "Set yours with load.routing and load.router."
)


def picker_configs(objects: list[Document]) -> dict[str, str]:
    """Return the text of each `EndpointPickerConfig` among Kubernetes objects, by its file name."""
    found = {}
    for resource in objects:
        if resource.get("kind") == _KIND:
            found[_KIND] = compact_json(resource)
        elif resource.get("kind") == "ConfigMap":
            data = mapping_at(resource, "data")
            found |= {name: text(value) for name, value in data.items() if _KIND in text(value)}
    return found


def llm_d_router(configs: Mapping[str, str], options: Mapping[str, str]) -> DeclaredRouter:
    """Return the router that a file's configs and the options of its endpoint picker describe."""
    name = PurePosixPath(options.get("--config-file") or options.get("--configFile") or "").name
    inline = options.get("--config-text") or options.get("--configText")
    if not (name or inline) and len(configs) == 1:
        (name,) = configs
    if not (config_text := inline or configs.get(name)):
        return DeclaredRouter("llm_d", assumed=(_DEFAULT_ASSUMPTION,))
    config = yaml_document(config_text, f"its {_KIND}")
    if not isinstance(config, dict):
        raise InputError(f"its {_KIND} is not a mapping. Correct it, or remove it from the file.")
    return _configured_router(config)


def _configured_router(config: Document) -> DeclaredRouter:
    plugins = {
        text(plugin.get("name") or plugin.get("type")): plugin for plugin in mappings_at(config, "plugins")
    }
    weights = dict.fromkeys(_WEIGHT_OF_SCORER.values(), 0.0)
    uncovered, is_precise = [], False
    for reference, weight in _used_plugins(config, plugins).items():
        kind = text(plugins.get(reference, {}).get("type", reference))
        if kind in _WEIGHT_OF_SCORER:
            weights[_WEIGHT_OF_SCORER[kind]] += weight
            producer = text(
                mapping_at(plugins.get(reference, {}), "parameters").get("prefixMatchInfoProducerName")
            )
            is_precise |= kind == _PRECISE_SCORER or "precise" in text(plugins.get(producer, {}).get("type"))
        elif kind not in _AS_SIMULATED:
            uncovered.append(
                f"llm-d's plugin {kind if re.fullmatch(r'[a-z0-9-]{1,60}', kind) else 'of yours'}"
            )
    if not is_precise and any(
        plugin.get("type") in _INDEX_PLUGINS
        and any(map(_INDEX_SIZES.search, mapping_at(plugin, "parameters")))
        for plugin in plugins.values()
    ):
        uncovered.append("the sizes that the file gives llm-d's prefix index")
    settings = RouterSettings(
        prefix_weight=weights["prefix_weight"],
        queue_weight=weights["queue_weight"],
        kv_cache_weight=weights["kv_cache_weight"],
    )
    return DeclaredRouter(
        "llm_d_precise" if is_precise else "llm_d", settings=settings, uncovered=tuple(uncovered)
    )


def _used_plugins(config: Document, plugins: Mapping[str, Document]) -> dict[str, float]:
    """Return the weight of each plugin in the profile that routes prompts. Without profiles, all weigh 1."""
    if not (profiles := mappings_at(config, "schedulingProfiles")):
        scheduling = re.compile(r"-(scorer|filter|picker)$")
        return {name: 1 for name, plugin in plugins.items() if scheduling.search(text(plugin.get("type")))}
    profile = next((one for one in profiles if one.get("name") == "prefill"), profiles[0])
    return {
        text(entry.get("pluginRef")): parse_setting(text(entry.get("weight", 1)), f"a weight in its {_KIND}")
        for entry in mappings_at(profile, "plugins")
    }


def parse_setting(value: str, name: str) -> float:
    """Return the value of a router's weight or threshold."""
    if not re.fullmatch(r"\d{1,9}(\.\d*)?|\.\d+", value):
        raise InputError(f"{name} is not a number of 0 or more. Correct it.")
    return float(value)
