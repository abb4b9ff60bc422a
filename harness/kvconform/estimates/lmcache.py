"""LMCache's two modes, for requests sent one at a time. docs/concepts/cache-models.md states the rules."""

from collections import OrderedDict
from collections.abc import Callable, Hashable

import numpy as np

from kvconform.errors import NoEstimate
from kvconform.estimates.ideal import ideal_hits
from kvconform.estimates.lru import Chunks, held_in_a_row, output_keys, touch_tail_to_head
from kvconform.layout import Layout, TierLayout
from kvconform.releases import EVICTION_SHARE, EVICTION_WATERMARK, lmcache_rules
from kvconform.support.progress import progress
from kvconform.traces.trace import Ints, Trace


def _server(held: Chunks, keys: list[Hashable], hit: int, capacity: int) -> None:
    missing = [key for key in keys[hit:] if key not in held]
    if len(held) + len(missing) <= capacity:
        held.update(dict.fromkeys(missing))
    touch_tail_to_head(held, keys)
    while len(held) / capacity >= EVICTION_WATERMARK:
        for _ in range(max(1, int(EVICTION_SHARE * len(held)))):
            held.popitem(last=False)


def _in_process(held: Chunks, keys: list[Hashable], hit: int, capacity: int) -> None:
    touch_tail_to_head(held, keys[:hit])
    # A request cannot evict its own chunks, so one that is larger than the cache stores only its head.
    new = [key for key in keys[hit:] if key not in held][: capacity - hit]
    while len(held) + len(new) > capacity:
        held.popitem(last=False)
    held.update(dict.fromkeys(new))


MODES: dict[str, Callable[[Chunks, list[Hashable], int, int], None]] = {
    "server": _server,
    "in-process": _in_process,
}


def lmcache_layout(version: str, chunk_size: int, num_chunks: int | None, mode: str = "server") -> TierLayout:
    return TierLayout("lmcache", version, chunk_size, num_chunks, mode)


def lmcache_hits(trace: Trace, layout: Layout, local: Ints) -> Ints:
    """What each lookup reports, behind a vLLM whose own cache finds `local`."""
    unmodelled = {
        "with options of its own": (layout.tiers[0].mode or "server") not in MODES,
        "that several ranks share": layout.ranks > 1,
        "with Mamba or speculation": layout.speculation or layout.has_states,
        # What it loads changes which points of a prefix vLLM's own cache keeps for its windows.
        "behind a cache with windows": layout.prefix_caching and not layout.is_plain,
    }
    if what := next((what for what, holds in unmodelled.items() if holds), None):
        raise NoEstimate(f"kvconform has no rules for LMCache {what}")
    return lookups(trace, layout.tiers[0], local)


def lookups(trace: Trace, tier: TierLayout, local: Ints | None = None) -> Ints:
    """The tokens that each request's lookup reports. Without `local`, no vLLM is in front."""
    size, rules = tier.chunk_size, lmcache_rules(tier.version)
    if tier.num_chunks is None:
        return ideal_hits(trace, size)
    mode = tier.mode or "server"
    has_connector = local is not None and mode == "server"
    held: Chunks = OrderedDict()
    hits = []
    for index in progress(range(len(trace)), "estimating"):
        keys, hit = trace.block_keys(index, size).tolist(), 0
        if local is not None and has_connector and rules.lookup_skips_local:
            hit = int(local[index]) // size
        hit += held_in_a_row(held, keys[hit:])
        if has_connector and rules.stores_output:
            keys += output_keys(trace, index, size)
        MODES[mode](held, keys, hit, tier.num_chunks)
        hits.append(hit)
    return np.array(hits, dtype=np.int64) * size
