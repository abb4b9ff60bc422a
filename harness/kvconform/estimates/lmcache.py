"""Estimates LMCache's hits for sequential requests, in its server mode and its in-process mode.

docs/concepts/cache-models.md states the rules.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable

import numpy as np

from kvconform.errors import NoEstimate
from kvconform.estimates.ideal import ideal_hits
from kvconform.estimates.lru import Chunks, count_leading_hits, output_keys, touch_tail_to_head
from kvconform.layout import Layout, TierLayout
from kvconform.releases import EVICTION_SHARE, EVICTION_WATERMARK, lmcache_rules
from kvconform.support.progress import progress
from kvconform.traces.trace import Ints, Trace


def _store_as_server(held: Chunks, keys: list[Hashable], hit: int, capacity: int) -> None:
    """Store a request's chunks and evict as LMCache's server does. The first `hit` keys were found."""
    missing = [key for key in keys[hit:] if key not in held]
    if len(held) + len(missing) <= capacity:
        held.update(dict.fromkeys(missing))
    touch_tail_to_head(held, keys)
    while len(held) / capacity >= EVICTION_WATERMARK:
        for _ in range(max(1, int(EVICTION_SHARE * len(held)))):
            held.popitem(last=False)


def _store_in_process(held: Chunks, keys: list[Hashable], hit: int, capacity: int) -> None:
    """Store a request's chunks and evict as in-process LMCache does. The first `hit` keys were found."""
    touch_tail_to_head(held, keys[:hit])
    # A request cannot evict its own chunks, so one that is larger than the cache stores only its head.
    new = [key for key in keys[hit:] if key not in held][: capacity - hit]
    while len(held) + len(new) > capacity:
        held.popitem(last=False)
    held.update(dict.fromkeys(new))


MODES: dict[str, Callable[[Chunks, list[Hashable], int, int], None]] = {
    "server": _store_as_server,
    "in-process": _store_in_process,
}


def lmcache_layout(version: str, chunk_size: int, num_chunks: int | None, mode: str = "server") -> TierLayout:
    return TierLayout("lmcache", version, chunk_size, num_chunks, mode)


def lmcache_hits(trace: Trace, layout: Layout, local: Ints) -> Ints:
    """Return each request's hit in LMCache, behind a vLLM whose GPU cache has the hits `local`."""
    unmodelled = {
        "with non-default options": (layout.tiers[0].mode or "server") not in MODES,
        "that several ranks share": layout.ranks > 1,
        "with Mamba or speculative decoding": layout.speculation or layout.has_mamba_state,
        # A fetch from LMCache changes which blocks of a prefix vLLM keeps for sliding-window attention.
        "behind a prefix cache with sliding-window attention": layout.prefix_caching
        and not layout.is_plain_attention,
    }
    if feature := next((feature for feature, applies in unmodelled.items() if applies), None):
        raise NoEstimate(f"kvconform has no rules for LMCache {feature}")
    return lookups(trace, layout.tiers[0], local)


def lookups(trace: Trace, tier: TierLayout, local: Ints | None = None) -> Ints:
    """Return the tokens that each request's LMCache lookup reports. Without `local`, no vLLM is in front."""
    size = tier.chunk_size
    rules = lmcache_rules(tier.version)
    if tier.num_chunks is None:
        return ideal_hits(trace, size)
    mode = tier.mode or "server"
    has_connector = local is not None and mode == "server"
    held: Chunks = OrderedDict()
    hits = []
    for index in progress(range(len(trace)), "estimating"):
        keys = trace.block_keys(index, size).tolist()
        hit = 0
        if local is not None and has_connector and rules.lookup_skips_local:
            hit = int(local[index]) // size
        hit += count_leading_hits(held, keys[hit:])
        if has_connector and rules.stores_output:
            keys += output_keys(trace, index, size)
        MODES[mode](held, keys, hit, tier.num_chunks)
        hits.append(hit)
    return np.array(hits, dtype=np.int64) * size
