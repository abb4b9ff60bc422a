"""LMCache's two modes, for requests sent one at a time. docs/cache-models.md states the rules."""

from collections import OrderedDict
from collections.abc import Callable, Hashable

import numpy as np

from kvconform.estimates.ideal import ideal_hits
from kvconform.estimates.lru import Chunks, held_in_a_row, output_keys, touch_tail_to_head
from kvconform.estimates.releases import EVICTION_SHARE, EVICTION_WATERMARK, lmcache_rules
from kvconform.support.documents import Count, Stored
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


class LmcacheLayout(Stored, frozen=True, tag="lmcache", tag_field="kind"):
    version: str
    chunk_size: Count
    num_chunks: Count | None
    """None for ample room, which a running server is taken to have."""
    mode: str = "server"

    def hits(self, trace: Trace, local: Ints | None) -> Ints:
        """What each lookup reports. `local` holds the hits of the vLLM in front, if there is one."""
        rules, skipped = lmcache_rules(self.version), np.zeros(len(trace), dtype=np.int64)
        has_connector = local is not None and self.mode == "server"
        if local is not None and has_connector and rules.lookup_skips_local:
            skipped = local // self.chunk_size
        stores_output = has_connector and rules.stores_output
        return lmcache_hits(trace, self.chunk_size, self.num_chunks, self.mode, skipped, stores_output)


def lmcache_hits(
    trace: Trace, chunk_size: int, num_chunks: int | None, mode: str, skipped: Ints, stores_output: bool
) -> Ints:
    """The tokens that each request's lookup reports, with ample room for None.

    `skipped` is the number of leading chunks that each lookup takes for granted.
    """
    if num_chunks is None:
        return ideal_hits(trace, chunk_size)
    held: Chunks = OrderedDict()
    hits = []
    for index in progress(range(len(trace)), "estimating"):
        keys = trace.block_keys(index, chunk_size).tolist()
        hit = int(skipped[index])
        hit += held_in_a_row(held, keys[hit:])
        if stores_output:
            keys += output_keys(trace, index, chunk_size)
        MODES[mode](held, keys, hit, num_chunks)
        hits.append(hit)
    return np.array(hits, dtype=np.int64) * chunk_size
