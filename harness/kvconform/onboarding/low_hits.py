"""Estimates, with no engine, whether a deployment's hits on a log are far below the ideal, and why."""

from collections.abc import Iterator

import numpy as np

from kvconform.estimates.miss_causes import MissCause
from kvconform.onboarding.user_cases import UserLog, cache_capacity_tokens, deployments_per_cache_size
from kvconform.onboarding.user_deployment import UserDeployment
from kvconform.reports.misses import far_below_text, is_far_below, meaning_of
from kvconform.support.documents import Document
from kvconform.tokenization.volatile.search import find_client_causes
from kvconform.traces.analysis import measure_reuse

_REQUESTS_SEARCHED_FOR_VOLATILE_PARTS = 300


def low_hits_line(user_deployment: UserDeployment, cache: Document, log: UserLog) -> Iterator[str]:
    """Yield a line that names the main cause, if LRU caches behind the router hit far too little.

    A guessed cache is taken at its high end, and a CPU tier counts as a GPU cache of the same size.
    """
    served = deployments_per_cache_size(user_deployment, cache)[-1]
    if not len(indices := np.flatnonzero(log.trace.fits(served.longest_request))):
        return
    trace = log.trace.select(indices)
    share_of_a_block = trace.block_size / trace.input_lengths.sum()
    capacity = max(cache_capacity_tokens(served), served.tier_tokens or 0) / trace.block_size
    if served.connector and served.connector.is_unbounded:
        capacity = np.inf
    engines = user_deployment.engine_of_each_request(trace)
    distances = [
        measure_reuse(trace.select(np.flatnonzero(engines == one))).distances for one in np.unique(engines)
    ]
    on_their_engine = sum(map(len, distances)) * share_of_a_block
    ideal = len(measure_reuse(trace).distances) * share_of_a_block if distances[1:] else on_their_engine
    hit_rate = sum(int((one <= capacity).sum()) for one in distances) * share_of_a_block
    lost: dict[MissCause, float] = {"routing": ideal - on_their_engine, "evicted": on_their_engine - hit_rate}
    meanings = {cause: meaning_of(cause, None) for cause in lost}
    if not (served.prefix_caching or served.connector):
        lost, meanings, hit_rate = {"state_not_kept": ideal}, {"state_not_kept": "prefix caching is off"}, 0
    if trace.tokens:
        first = trace.select(np.arange(min(len(trace), _REQUESTS_SEARCHED_FOR_VOLATILE_PARTS)))
        client = find_client_causes(log.source, first, indices[: len(first)].tolist())
        if client.parts:
            lost["prompt_change"] = min(client.changed.sum() / first.input_lengths.sum(), 1 - ideal)
            meanings["prompt_change"] = client.parts[0].place
    if is_far_below(hit_rate, possible := hit_rate + sum(lost.values())):
        cause = max(lost, key=lost.__getitem__)
        opening = "By a rough estimate with no engine, the hit rate is"
        yield far_below_text(opening, hit_rate, possible, cause, meanings[cause])
