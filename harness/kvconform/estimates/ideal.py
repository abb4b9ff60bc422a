"""The hits of the ideal cache, which never evicts anything."""

import numpy as np

from kvconform.traces.trace import Ints, Trace


def shared_tokens(trace: Trace, with_replies: bool = False) -> Ints:
    """Return, for each request, the length of the longest prefix that it shares with an earlier request."""
    if trace.tokens:
        reusable_lengths = trace.known_lengths if with_replies else trace.input_lengths
        return trace.tokens.longest_matches(trace.input_lengths, reusable_lengths)[0]
    shared = np.zeros(len(trace), dtype=np.int64)
    # For each node of the prefix tree, this holds the longest prefix length reached within it so far.
    seen = np.zeros(trace.node_count, dtype=np.int64)
    nodes_so_far = 0
    for index, length in enumerate(trace.input_lengths.tolist()):
        path = trace.path(index)
        # Node ids grow along a path and in order of first use, so the nodes seen before come first.
        known = int(path.searchsorted(nodes_so_far))
        if known:
            shared[index] = min(seen[path[known - 1]], length)
        reached = np.minimum(np.arange(1, len(path) + 1) * trace.block_size, length)
        seen[path] = np.maximum(seen[path], reached)
        nodes_so_far += len(path) - known
    return shared


def shared_tokens_by_engine(trace: Trace, engines: Ints) -> Ints:
    """Return the longest prefix that each request shares with an earlier prompt or reply on its engine."""
    shared = np.zeros(len(trace), dtype=np.int64)
    for engine in np.unique(engines):
        own = np.flatnonzero(engines == engine)
        shared[own] = shared_tokens(trace.select(own), with_replies=True)
    return shared


def ideal_hits(trace: Trace, block_size: int, with_replies: bool = False) -> Ints:
    """Return each request's hit in a cache that never evicts, rounded down to whole blocks."""
    return shared_tokens(trace, with_replies) // block_size * block_size
