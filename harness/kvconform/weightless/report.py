"""What the engine made of its flags, in the terms of kvconform's `Layout`."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any, get_args

from . import releases
from .hooks import tried
from .orders import orders
from .sequences import accepted_drafts

_PARALLEL_SIZES = ("tensor_parallel_size", "decode_context_parallel_size", "prefill_context_parallel_size")
# By the name of a group's class. A subclass has rules of its own.
_KINDS = {
    "FullAttention": "full_attention",
    "MLAAttention": "full_attention",
    "SlidingWindow": "sliding_window",
    "ChunkedLocalAttention": "chunked_attention",
    "Mamba": "mamba",
}


def describe_group(group: Any) -> dict[str, Any]:
    name, rules, block_size, size = releases.group_facts(group)
    name = name.removesuffix("Manager").removesuffix("Spec")
    windows = {"SlidingWindow": "sliding_window", "ChunkedLocalAttention": "attention_chunk_size"}
    return {
        "kind": _KINDS.get(name, name),
        "block_size": block_size,
        "layers": len(group.layer_names),
        "bytes_per_block": size,
        "window": getattr(rules, windows[name]) if name in windows else None,
        "spare_blocks": releases.optional(rules, "num_speculative_blocks"),
        "saves_in_step": bool(releases.optional(rules, "num_prefill_checkpoint_blocks")),
        "saves_every_state": releases.optional(rules, "mamba_cache_mode") == "all",
    }


def _speculation(vllm_config: Any) -> dict[str, Any] | None:
    if not (config := vllm_config.speculative_config):
        return None
    return {
        "method": config.method,
        "drafts": config.num_speculative_tokens,
        "accepted": accepted_drafts(config.num_speculative_tokens),
        "has_draft_layers": config.method in ("eagle", "eagle3", "mtp"),
        "hashed_ahead": releases.optional(vllm_config, "num_hash_lookahead_tokens"),
    }


def _scalars(prefix: str, config: Any) -> dict[str, Any]:
    return {
        f"{prefix}.{name}": value
        for name, value in vars(config).items()
        if not name.startswith("_") and isinstance(value, str | int | float | None)
    }


def _choices(annotation: Any) -> set[str]:
    """The words of a Literal, at any depth."""
    parts = get_args(annotation)
    return {part for part in parts if isinstance(part, str)}.union(*map(_choices, parts))


def write_report(vllm_config: Any, groups: list[dict[str, Any]], findings: dict[str, Any]) -> None:
    """`findings` has the report's other fields."""
    configs = {"cache": vllm_config.cache_config, "scheduler": vllm_config.scheduler_config}
    settings = {name: value for part in configs.items() for name, value in _scalars(*part).items()}
    fields = [field for config in configs.values() for field in dataclasses.fields(config)]
    settings |= {
        f"parallel.{name}": releases.optional(vllm_config.parallel_config, name) for name in _PARALLEL_SIZES
    }
    report = {
        "groups": groups,
        "speculation": _speculation(vllm_config),
        "settings": settings,
        "choices": sorted(word for field in fields for word in _choices(field.type)),
        "hooks": [dataclasses.asdict(one) for one in tried()],
        **findings,
    }
    # Every data-parallel rank writes the same, perhaps at once.
    (own := Path(f"report-{os.getpid()}.json")).write_text(json.dumps(report))
    own.replace(orders().report)
