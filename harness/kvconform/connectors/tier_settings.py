"""Finds the settings of a KV connector under which its tier may rightly miss a recent prompt."""

import json
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from kvconform.connectors.base import ConnectorConfig
from kvconform.flags.variables import Variables
from kvconform.layout import TierLayout

_OFF = ("false", "0", "none", "")
# Each setting, with the values at which the tier stores and fetches every whole chunk.
_SELECTIVE = {
    "lazy_offload": _OFF,
    "store_threshold": (*_OFF, "1"),
    "kv_role": ("kv_both",),
    "min_retrieve_tokens": _OFF,
    "skip_last_n_tokens": _OFF,
    "force_skip_save": _OFF,
    "hit_miss_ratio": _OFF,
    "enable_blending": _OFF,
    "local_cpu": ("true", "1"),
}
_EVICTION = {
    "eviction_policy": ("lru",),
    "cache_policy": ("lru",),
    "eviction_trigger_watermark": ("0.8",),
    "eviction_ratio": ("0.2",),
}


def with_tier_settings(tier: TierLayout, config: ConnectorConfig | None, env: Variables) -> TierLayout:
    """Return a tier's layout with what its connector's config, arguments and variables say about it."""
    if not config:
        return tier
    pairs = [
        *_config_pairs(json.loads(config.transfer_config or "{}")),
        *(argument.partition("=")[::2] for argument in config.args),
        *((name.removeprefix("LMCACHE_"), value) for name, value in env if config.package),
    ]
    settings = [
        (name.rpartition(".")[2].lstrip("-").replace("-", "_").lower(), str(value).lower())
        for name, value in pairs
    ]

    def first_unusual(usual: Mapping[str, tuple[str, ...]]) -> str | None:
        return next((name for name, value in settings if name in usual and value not in usual[name]), None)

    return replace(
        tier,
        selective_setting=first_unusual(_SELECTIVE),
        evicts_by_other_rule=first_unusual(_EVICTION) is not None,
    )


def _config_pairs(value: object) -> Iterator[tuple[str, object]]:
    """Yield every key of a --kv-transfer-config with its value, apart from those of a NixlConnector."""
    if isinstance(value, list):
        for item in value:
            yield from _config_pairs(item)
    elif isinstance(value, dict) and not str(value.get("kv_connector")).startswith("Nixl"):
        for key, item in value.items():
            # A MultiConnector's role has no effect. Those of the connectors within it do.
            if (key, value.get("kv_connector")) != ("kv_role", "MultiConnector"):
                yield key, item
            yield from _config_pairs(item)
