"""Estimates the hits of vLLM's CPU offloading tier for sequential requests.

docs/concepts/cache-models.md states the rules.
"""

import itertools
from collections import OrderedDict
from collections.abc import Hashable

import numpy as np

from kvconform.errors import NoEstimate
from kvconform.estimates.lru import Chunks, count_leading_hits, output_keys, touch_tail_to_head
from kvconform.layout import Layout
from kvconform.releases import OFFLOAD_RULES, OffloadRules, offload_rules
from kvconform.support.progress import progress
from kvconform.traces.trace import Ints, Trace


def offload_hits(trace: Trace, layout: Layout, local: Ints) -> Ints:
    """Return each request's hit after the CPU tier has extended the GPU cache's hit `local`."""
    rules = _rules(layout)
    size, capacity = layout.tiers[0].chunk_size, layout.tiers[0].num_chunks
    assert capacity
    lengths = trace.input_lengths + trace.output_lengths
    if lengths.max() // size > capacity:
        raise NoEstimate(
            f"request {lengths.argmax()} has {lengths.max()} tokens, and the CPU tier holds only "
            f"{capacity * size}. Make the CPU tier large enough for the longest request"
        )
    held: Chunks = OrderedDict()
    hits = []
    for index in progress(range(len(trace)), "estimating"):
        keys = trace.block_keys(index, size).tolist()
        local_chunks = int(local[index]) // size
        hit = local_chunks + count_leading_hits(held, keys[local_chunks:])
        hits.append(hit)
        has_fetched = hit > local_chunks
        used = keys[local_chunks:] if has_fetched and not rules.refreshes_local_hit else keys
        touch_tail_to_head(held, used)
        _store(held, capacity, keys[hit:] if has_fetched else keys, used)
        if rules.stores_output:
            # The scheduler runs a step ahead, so it never sees the last token that is computed.
            for key in output_keys(trace, index, size, unseen=1):
                keys.append(key)
                _store(held, capacity, [key], keys)
    return np.array(hits, dtype=np.int64) * size


def _rules(layout: Layout) -> OffloadRules:
    """Return the release's offloading rules, or raise `NoEstimate` if none cover this layout."""
    vllm = layout.tiers[0].version
    if not layout.is_plain_attention or layout.tiers[0].mode:
        raise NoEstimate(
            "kvconform has rules for CPU offloading only with full attention, and its default options"
        )
    if not (rules := offload_rules(vllm)):
        known = ", ".join(release for rules in OFFLOAD_RULES for release in rules.releases)
        raise NoEstimate(f"kvconform has rules for CPU offloading on vLLM {known}, but not on {vllm}")
    if rules.stores_output and not layout.async_scheduling:
        raise NoEstimate("kvconform has no rules for CPU offloading without async scheduling on this release")
    return rules


def _store(held: Chunks, capacity: int, offered: list[Hashable], used: list[Hashable]) -> None:
    """Store the missing chunks of `offered`, evicting the oldest other chunks, and then touch `used`."""
    if new := [key for key in offered if key not in held]:
        protected = set(offered)
        excess = max(len(held) + len(new) - capacity, 0)
        for key in list(itertools.islice((key for key in held if key not in protected), excess)):
            del held[key]
        held.update(dict.fromkeys(new))
        touch_tail_to_head(held, used)
