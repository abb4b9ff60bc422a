"""The report of a weightless worker, as a layout."""

import math
import re
from pathlib import Path

import msgspec

from kvconform.layout import MAMBA, Layout
from kvconform.support.documents import Scalar
from kvconform.weightless.protocol import WorkerReport

_CAPACITY = re.compile(r"KV cache size: ([\d,]+) tokens")
# Settings that change the hits of windows, Mamba or speculation, with the values that the rules assume.
_ASSUMED: dict[str, tuple[Scalar, ...]] = {
    "cache.prefix_match_unit": (None,),
    "cache.enable_mamba_shared_prefix_checkpoint": (None, False),
    "cache.kv_sharing_fast_prefill": (None, False),
    "cache.use_replayssm": (None, False),
    "scheduler.long_prefill_token_threshold": (None, 0),
    "scheduler.async_scheduling_depth": (None, 2),
    "scheduler.disable_hybrid_kv_cache_manager": (None, False),
}


def _number(report: WorkerReport, name: str) -> int | None:
    value = report.settings.get(name)
    return value if isinstance(value, int) else None


def reported_layout(report: WorkerReport, stated: Layout, hardware: str, log: Path) -> Layout:
    ranks = math.prod(
        _number(report, f"parallel.{stage}_context_parallel_size") or 1 for stage in ("decode", "prefill")
    )
    budgets = (_number(report, f"scheduler.max_num_{which}_tokens") for which in ("scheduled", "batched"))
    capacity = _CAPACITY.search(log.read_text(errors="replace"))
    # Without caching, Mamba has one block for a whole request.
    sizes = [group.block_size for group in report.groups if stated.prefix_caching or group.kind != MAMBA]
    layout = msgspec.structs.replace(
        stated,
        groups=report.groups,
        block_size=math.lcm(*sizes) * ranks,
        prefill_chunk=next(filter(None, budgets), stated.prefill_chunk),
        async_scheduling=bool(report.settings.get("scheduler.async_scheduling")),
        retention_interval=_number(report, "cache.prefix_cache_retention_interval"),
        speculation=report.speculation,
        hardware=hardware,
        capacity_tokens=int(capacity[1].replace(",", "")) if capacity else None,
    )
    return layout if layout.is_plain else msgspec.structs.replace(layout, unknowns=_unknowns(report))


def _unknowns(report: WorkerReport) -> tuple[str, ...]:
    settings = report.settings | (
        {}
        if report.settings.get("scheduler.async_scheduling")
        else {"scheduler.async_scheduling_depth": None}
    )
    return tuple(
        f"kvconform has no rules for --{name.partition('.')[2].replace('_', '-')} on this layout"
        for name, assumed in _ASSUMED.items()
        if settings.get(name) not in assumed
    )
