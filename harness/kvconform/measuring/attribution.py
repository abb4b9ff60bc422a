"""Attributes each missed token of an observation to its cause."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvconform.estimates.ideal import shared_tokens, shared_tokens_by_engine
from kvconform.estimates.lower_bounds import blocks_at_most
from kvconform.estimates.miss_causes import PrefixLengths, in_whole_blocks, missed_by_cause
from kvconform.measuring.observation import Observation, local_hit
from kvconform.records.misses import Misses, stored_misses
from kvconform.traces.trace import Ints
from kvconform.weightless.protocol import RequestResult


def attribute_misses(observed: Observation) -> Misses | None:
    """Return why the requests after the warm-up missed, in the order of the traffic.

    Return None for a server whose layout, whose choice of ranks or whose other traffic is unknown.
    """
    requests, layout = observed.prefilled_requests, observed.layout
    engines = [request.engine for request in requests]
    if observed.is_layout_assumed or observed.had_other_traffic or None in engines:
        return None
    indices = np.array([request.index for request in requests])
    trace = observed.trace.select(indices)
    sent = shared_tokens(trace, with_replies=True)
    if all(request.computed_here is not None for request in requests):
        anywhere = np.array([request.computed_anywhere for request in requests])
        here = np.array([request.computed_here for request in requests])
    elif observed.is_sequential:
        anywhere, here = sent, shared_tokens_by_engine(trace, np.array(engines))
    else:
        return None
    hits = np.array(observed.per_request)
    whole = in_whole_blocks(here, trace.input_lengths, layout)
    kept, is_unsure = _kept_lengths(observed, requests, whole, hits)
    missed = missed_by_cause(PrefixLengths(trace.input_lengths, sent, anywhere, here, whole, kept, hits))
    counted = observed.warmup + np.argsort(indices[observed.warmup :])
    unsure_tokens = int((missed["evicted"] * is_unsure)[counted].sum())
    return stored_misses({cause: tokens[counted] for cause, tokens in missed.items()}, unsure_tokens)


def _kept_lengths(
    observed: Observation, requests: Sequence[RequestResult], whole: Ints, hits: Ints
) -> tuple[Ints, NDArray[np.bool_]]:
    """Return the hit that each request would have had without evictions, and where that is only a bound."""
    layout = observed.layout
    is_unsure = np.zeros(len(requests), dtype=bool)
    if not (layout.prefix_caching or layout.cache_tier):
        return hits, is_unsure
    if not layout.prefix_caching:  # The tier alone caches, and it keeps only whole chunks.
        return whole // layout.tier_unit * layout.tier_unit, is_unsure
    kept = np.where(_may_follow_an_eviction(observed, requests), whole, hits)
    if all(group.kind == "full_attention" for group in layout.groups):
        return kept, is_unsure
    looked_up = [request.hit_without_evictions for request in requests]
    is_unsure = np.array([length is None for length in looked_up])
    return np.where(is_unsure, kept, [length or 0 for length in looked_up]), is_unsure


def _may_follow_an_eviction(observed: Observation, requests: Sequence[RequestResult]) -> NDArray[np.bool_]:
    """Return whether each request's engine may have been full by the time that the request started."""
    layout = observed.layout
    may_follow = np.zeros(len(requests), dtype=bool)
    engines = np.array([request.engine for request in requests])
    lengths = observed.trace.input_lengths[[request.index for request in requests]]
    # A hit in the GPU's cache takes no further block. A request may take all its blocks again at a restart.
    reused = [0 if one.external_hit is None or one.starts > 1 else local_hit(one) for one in requests]
    outputs, starts = np.array([(one.output_tokens, max(one.starts, 1)) for one in requests]).T
    blocks = blocks_at_most(lengths - np.maximum(reused, 0) + outputs, layout) * starts
    sent_s = np.array([request.sent_s for request in requests])
    started_s = np.array([one.sent_s if one.start_s is None else one.start_s for one in requests])
    for engine in np.unique(engines):
        own = engines == engine
        taken = np.cumsum(blocks[own])[sent_s[own].searchsorted(started_s[own], "right") - 1]
        # A request takes its own blocks only after its lookup.
        may_follow[own] = taken - blocks[own] >= (layout.num_blocks or np.inf)
    return may_follow
