"""What the engine made of its flags, written to a file for kvconform to read."""

import json
import os
from pathlib import Path
from typing import Any

_PARALLEL_SIZES = ("tensor_parallel_size", "decode_context_parallel_size", "prefill_context_parallel_size")


def _scalars(prefix: str, config: Any) -> dict[str, Any]:
    return {
        f"{prefix}.{name}": value
        for name, value in vars(config).items()
        if not name.startswith("_") and isinstance(value, str | int | float | None)
    }


def write_report(vllm_config: Any, kv_cache_config: Any) -> None:
    settings = _scalars("cache", vllm_config.cache_config) | _scalars(
        "scheduler", vllm_config.scheduler_config
    )
    settings |= {
        f"parallel.{name}": getattr(vllm_config.parallel_config, name, 1) for name in _PARALLEL_SIZES
    }
    groups = [
        {"kind": "full_attention", "block_size": getattr(group, "kv_cache_spec", group).block_size}
        for group in kv_cache_config.kv_cache_groups
    ]
    Path(os.environ["KVCONFORM_REPORT"]).write_text(json.dumps({"groups": groups, "settings": settings}))
