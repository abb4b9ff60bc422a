"""A placeholder model of two small full-attention layers, for a plain model that cannot be built."""

from typing import Any

import torch
from vllm.v1 import kv_cache_interface

from . import releases
from .config import worker_config
from .hooks import hook

_LAYERS = ("model.layers.0.self_attn.attn", "model.layers.1.self_attn.attn")
_ONE_HEAD = {"num_kv_heads": 1, "head_size": 8, "dtype": torch.float16}


def pick_block_size(cache_config: Any) -> None:
    """Set the block size that the attention backend prefers, as vLLM does for real layers."""
    if not releases.has("block size by backend"):
        return
    with hook("the backend picks the block size", changes_hits=True):
        from vllm.v1.attention.backends.registry import AttentionBackendEnum

        if not cache_config.user_specified_block_size:
            backend = AttentionBackendEnum[worker_config().attention_backend].get_class()
            cache_config.block_size = backend.get_preferred_block_size(cache_config.block_size)


def scale_cpu_tier(vllm_config: Any, block_bytes: int) -> None:
    """Scale the CPU tier so that it holds as many placeholder blocks as it would hold real ones."""
    extra = vllm_config.kv_transfer_config.kv_connector_extra_config
    if "cpu_bytes_to_use" in extra:
        share = block_bytes / (worker_config().token_bytes * vllm_config.cache_config.block_size)
        extra["cpu_bytes_to_use"] = int(extra["cpu_bytes_to_use"] * share)


def _specs(kind: Any, block_size: int) -> dict[str, Any]:
    return dict.fromkeys(_LAYERS, kind(block_size=block_size, **_ONE_HEAD))


def kv_cache_spec(block_size: int) -> dict[str, Any]:
    return _specs(kv_cache_interface.FullAttentionSpec, block_size)


def kv_cache_layer_configs(block_size: int) -> dict[str, Any]:
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

    specs = _specs(kv_cache_interface.AttentionSpec, block_size)
    return {layer: FullAttentionManager.layer_config(spec) for layer, spec in specs.items()}
