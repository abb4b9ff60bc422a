"""A trace of blocks as token paths, in which a session's next prompt can begin with the last reply."""

from dataclasses import replace

import numpy as np

from kvconform.traces.paths import TokenPath, TokenPaths
from kvconform.traces.trace import Ints, Trace


def with_token_paths(trace: Trace, reuses_replies: bool) -> Trace:
    """Each node is a run. A trace of text has its paths already, and tells of its own replies."""
    if trace.tokens:
        return trace
    size, lengths = trace.block_size, trace.input_lengths
    ends = np.minimum((trace.depths + 1) * size, lengths[trace.owners])
    starts, stops = np.zeros((2, trace.node_count), dtype=np.int64)
    starts[trace.nodes] = trace.depths * size
    np.maximum.at(stops, trace.nodes, ends)
    run_of, followers = _continuations(trace, stops) if reuses_replies else (np.arange(trace.node_count), {})
    paths, replies = [], np.zeros(len(trace), dtype=np.int64)
    for index, length in enumerate(lengths.tolist()):
        holder = followers.get(index, index)
        known = min(length + int(trace.output_lengths[index]), int(lengths[holder]))
        nodes = trace.path(holder)[: -(-known // size)]
        paths.append(TokenPath(run_of[nodes], np.minimum(starts[nodes] + size, known)))
        replies[index] = known - length
    return replace(trace, tokens=TokenPaths(paths, starts, stops, replies, np.arange(len(trace))))


def _continuations(trace: Trace, stops: Ints) -> tuple[Ints, dict[int, int]]:
    """Each node's run, and for each request the one that continues it.

    Many traces give a prompt's last, partial block another id than it has once the next prompt fills it.
    The two are then one run, unless some request goes on from that partial block in another way.
    """
    run_of, followers = np.arange(trace.node_count), {}
    lengths, sessions = trace.input_lengths.tolist(), trace.sessions.tolist()
    next_in_session: dict[int, int] = {}
    for index in reversed(range(len(trace))):
        follower, next_in_session[sessions[index]] = next_in_session.get(sessions[index]), index
        if follower is None or lengths[follower] <= lengths[index]:
            continue
        path = trace.path(index)
        tail, filled = path[-1], trace.path(follower)[len(path) - 1]
        is_loose = (
            lengths[index] % trace.block_size and stops[tail] == lengths[index] and run_of[tail] == tail
        )
        if is_loose and trace.parents[tail] == trace.parents[filled]:
            run_of[tail] = run_of[filled]
        if run_of[tail] == run_of[filled]:
            followers[index] = follower
    return run_of, followers
