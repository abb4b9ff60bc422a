"""Writes the worker's report: what the engine resolved its flags to, in the terms of kvconform's `Layout`."""

import dataclasses
from pathlib import Path
from typing import Any, get_args

from . import protocol, releases
from .config import worker_config
from .hooks import attempted_hooks
from .protocol import KvCacheGroup, Speculation, WorkerReport
from .sequences import accepted_speculative_tokens

_PARALLEL_SIZES = ("tensor_parallel_size", "decode_context_parallel_size", "prefill_context_parallel_size")
# The kind of a group, by the exact name of its class, because a subclass may follow different rules.
_KINDS = {
    "FullAttention": "full_attention",
    "MLAAttention": "full_attention",
    "SlidingWindow": "sliding_window",
    "ChunkedLocalAttention": "chunked_attention",
    "Mamba": "mamba",
}
_WINDOW_FIELDS = {
    "SlidingWindow": "sliding_window",
    "DFlashSlidingWindow": "sliding_window",
    "ChunkedLocalAttention": "attention_chunk_size",
}


def describe_group(group: Any) -> KvCacheGroup:
    """Convert one of vLLM's KV cache groups to the protocol's `KvCacheGroup`."""
    name, rules, block_size, block_bytes = releases.group_properties(group)
    name = name.removesuffix("Manager").removesuffix("Spec")
    return KvCacheGroup(
        kind=_KINDS.get(name, name),
        block_size=block_size,
        layers=len(group.layer_names),
        bytes_per_block=block_bytes,
        window=getattr(rules, _WINDOW_FIELDS[name]) if name in _WINDOW_FIELDS else None,
        spare_blocks=releases.optional(rules, "num_speculative_blocks"),
        saves_in_step=bool(releases.optional(rules, "num_prefill_checkpoint_blocks")),
        saves_every_state=releases.optional(rules, "mamba_cache_mode") == "all",
    )


def _speculation(vllm_config: Any) -> Speculation | None:
    if not (config := vllm_config.speculative_config):
        return None
    return Speculation(
        method=config.method,
        drafts=config.num_speculative_tokens,
        accepted=accepted_speculative_tokens(config.num_speculative_tokens),
        has_draft_layers=config.method in ("eagle", "eagle3", "mtp"),
        hashed_ahead=releases.optional(vllm_config, "num_hash_lookahead_tokens"),
    )


def _scalars(prefix: str, config: Any) -> dict[str, Any]:
    """Return the public settings of `config` that have a scalar value, each named `prefix.name`."""
    return {
        f"{prefix}.{name}": value
        for name, value in vars(config).items()
        if not name.startswith("_") and isinstance(value, str | int | float | None)
    }


def _choices(annotation: Any) -> set[str]:
    """Return the strings of every `Literal` in a type annotation, at any depth."""
    parts = get_args(annotation)
    return {part for part in parts if isinstance(part, str)}.union(*map(_choices, parts))


def write_report(
    vllm_config: Any,
    groups: list[KvCacheGroup],
    build_error: str | None,
    unsupported: str | None,
    connector_package: str | None,
    tier_capacity: tuple[int, int] | None,
) -> None:
    configs = {"cache": vllm_config.cache_config, "scheduler": vllm_config.scheduler_config}
    settings = {name: value for part in configs.items() for name, value in _scalars(*part).items()}
    fields = [field for config in configs.values() for field in dataclasses.fields(config)]
    settings |= {
        f"parallel.{name}": releases.optional(vllm_config.parallel_config, name) for name in _PARALLEL_SIZES
    }
    report = WorkerReport(
        groups=tuple(groups),
        speculation=_speculation(vllm_config),
        settings=settings,
        choices=frozenset(word for field in fields for word in _choices(field.type)),
        hooks=tuple(attempted_hooks()),
        build_error=build_error,
        unsupported_by_shadow_kv=unsupported,
        connector_package=connector_package,
        tier_capacity=tier_capacity,
    )
    protocol.write(Path(worker_config().folder, protocol.REPORT_FILE), report)
