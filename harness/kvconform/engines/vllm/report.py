"""Turns a weightless worker's report into a `Layout`."""

import math
import re
from pathlib import Path

import msgspec

from kvconform.layout import MAMBA, Layout
from kvconform.support.documents import Scalar
from kvconform.weightless.protocol import WorkerReport

_CAPACITY = re.compile(r"KV cache size: ([\d,]+) tokens")
# These settings change hits with sliding-window attention, Mamba or speculative decoding. The estimate
# holds only for the values listed here.
_ASSUMED: dict[str, tuple[Scalar, ...]] = {
    "cache.prefix_match_unit": (None,),
    "cache.enable_mamba_shared_prefix_checkpoint": (None, False),
    "cache.kv_sharing_fast_prefill": (None, False),
    "cache.use_replayssm": (None, False),
    "scheduler.long_prefill_token_threshold": (None, 0),
    "scheduler.async_scheduling_depth": (None, 2),
    "scheduler.disable_hybrid_kv_cache_manager": (None, False),
}


def _int_setting(report: WorkerReport, name: str) -> int | None:
    value = report.settings.get(name)
    return value if isinstance(value, int) else None


def reported_layout(report: WorkerReport, stated: Layout, hardware: str, log: Path) -> Layout:
    """Complete the layout that an engine states with its worker's report and the capacity in its log."""
    ranks = math.prod(
        _int_setting(report, f"parallel.{stage}_context_parallel_size") or 1
        for stage in ("decode", "prefill")
    )
    budgets = (
        _int_setting(report, f"scheduler.max_num_{which}_tokens") for which in ("scheduled", "batched")
    )
    # A decode pool has no log of its own. It starts first, so the last line is that of the prefill pool.
    *_, capacity = None, *_CAPACITY.finditer(log.read_text(errors="replace") if log.exists() else "")
    # Without prefix caching, one Mamba block covers a whole request, so its size is left out.
    sizes = [group.block_size for group in report.groups if stated.prefix_caching or group.kind != MAMBA]
    layout = msgspec.structs.replace(
        stated,
        groups=report.groups,
        block_size=math.lcm(*sizes) * ranks,
        match_unit=_int_setting(report, "cache.prefix_match_unit") or msgspec.UNSET,
        prefill_chunk=next(filter(None, budgets), stated.prefill_chunk),
        async_scheduling=bool(report.settings.get("scheduler.async_scheduling")),
        retention_interval=_int_setting(report, "cache.prefix_cache_retention_interval"),
        speculation=report.speculation,
        hardware=hardware,
        capacity_tokens=int(capacity[1].replace(",", "")) if capacity else None,
    )
    return (
        layout if layout.is_plain_attention else msgspec.structs.replace(layout, unknowns=_unknowns(report))
    )


def _unknowns(report: WorkerReport) -> tuple[str, ...]:
    """Return a reason for each setting whose value the estimate has no rules for."""
    settings = dict(report.settings)
    if not settings.get("scheduler.async_scheduling"):
        settings["scheduler.async_scheduling_depth"] = None
    return tuple(
        f"kvconform has no rules for --{name.partition('.')[2].replace('_', '-')} on this layout"
        for name, assumed in _ASSUMED.items()
        if settings.get(name) not in assumed
    )
