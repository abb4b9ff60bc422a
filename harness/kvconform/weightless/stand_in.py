"""Two small layers of full attention: where KV must really be held, or a simple model cannot be built."""

import dataclasses
from typing import Any

import torch
from vllm.v1 import kv_cache_interface

from .hooks import hook, is_from
from .orders import orders

_LAYERS = ("model.layers.0.self_attn.attn", "model.layers.1.self_attn.attn")


def pick_block_size(cache_config: Any) -> None:
    """As vLLM does for real layers, by asking their backend."""
    if not is_from("0.19"):  # older releases have one default for all backends
        return
    with hook("the backend picks the block size", changes_hits=True):
        from vllm.v1.attention.backends.registry import AttentionBackendEnum

        if not cache_config.user_specified_block_size:
            backend = AttentionBackendEnum[orders().attention_backend].get_class()
            cache_config.block_size = backend.get_preferred_block_size(cache_config.block_size)


def _one_small_head() -> dict[str, Any]:
    return {"num_kv_heads": 1, "head_size": orders().head_size, "dtype": torch.float16}


def shrunk(spec: Any) -> Any:
    """A real layer's rules, with KV that is small enough to hold."""
    values = {"head_size_v": orders().head_size} if hasattr(spec, "head_size_v") else {}
    return dataclasses.replace(spec, **_one_small_head(), **values)


def _specs(kind: Any, block_size: int) -> dict[str, Any]:
    return dict.fromkeys(_LAYERS, kind(block_size=block_size, **_one_small_head()))


def kv_cache_spec(block_size: int) -> dict[str, Any]:
    return _specs(kv_cache_interface.FullAttentionSpec, block_size)


def kv_cache_layer_configs(block_size: int) -> dict[str, Any]:
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

    specs = _specs(kv_cache_interface.AttentionSpec, block_size)
    return {layer: FullAttentionManager.layer_config(spec) for layer, spec in specs.items()}
