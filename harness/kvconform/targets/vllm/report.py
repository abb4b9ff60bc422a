"""The report of a weightless worker, as a layout."""

import math
import re
from pathlib import Path

import msgspec

from kvconform.layout import MAMBA, Group, Layout, Speculation
from kvconform.records.record import Hook
from kvconform.support.documents import Scalar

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


class Report(msgspec.Struct, frozen=True):
    """As weightless/report.py writes it."""

    groups: tuple[Group, ...]
    speculation: Speculation | None
    settings: dict[str, Scalar]
    choices: frozenset[str]
    """The words that vLLM's settings can take."""
    hooks: tuple[Hook, ...]
    build_error: str | None
    """Why two small layers stand in for the model."""
    unfollowed: str | None
    connector_package: str | None
    tier_capacity: tuple[int, int] | None
    """The tokens of a chunk, and the chunks, of the largest tier in the engine."""

    def _number(self, name: str) -> int | None:
        value = self.settings.get(name)
        return value if isinstance(value, int) else None

    def layout(self, stated: Layout, hardware: str, log: Path) -> Layout:
        ranks = math.prod(
            self._number(f"parallel.{stage}_context_parallel_size") or 1 for stage in ("decode", "prefill")
        )
        budgets = (self._number(f"scheduler.max_num_{which}_tokens") for which in ("scheduled", "batched"))
        capacity = _CAPACITY.search(log.read_text(errors="replace"))
        # Without caching, Mamba has one block for a whole request.
        sizes = [group.block_size for group in self.groups if stated.prefix_caching or group.kind != MAMBA]
        layout = msgspec.structs.replace(
            stated,
            groups=self.groups,
            block_size=math.lcm(*sizes) * ranks,
            prefill_chunk=next(filter(None, budgets), stated.prefill_chunk),
            async_scheduling=bool(self.settings.get("scheduler.async_scheduling")),
            retention_interval=self._number("cache.prefix_cache_retention_interval"),
            speculation=self.speculation,
            hardware=hardware,
            capacity_tokens=int(capacity[1].replace(",", "")) if capacity else None,
        )
        return layout if layout.is_plain else msgspec.structs.replace(layout, unknowns=self._unknowns())

    def _unknowns(self) -> tuple[str, ...]:
        settings = self.settings | (
            {}
            if self.settings.get("scheduler.async_scheduling")
            else {"scheduler.async_scheduling_depth": None}
        )
        return tuple(
            f"kvconform has no rules for --{name.partition('.')[2].replace('_', '-')} on this layout"
            for name, assumed in _ASSUMED.items()
            if settings.get(name) not in assumed
        )


def read_report(path: Path) -> Report | None:
    """A worker that is named in --vllm-arg may write none."""
    return msgspec.json.decode(path.read_bytes(), type=Report) if path.exists() else None
