"""Token paths for a trace of block ids, so that a session's next prompt can reuse the previous reply."""

from dataclasses import replace

import numpy as np

from kvconform.traces.paths import TokenPath, TokenPaths
from kvconform.traces.trace import Ints, Trace


def with_token_paths(trace: Trace, reuses_replies: bool) -> Trace:
    """Return the trace with token paths in which each node is one run.

    With `reuses_replies`, a request's reply is the tokens that follow its prompt in the session's next
    prompt. A trace of text already has token paths and replies, and is returned unchanged.
    """
    if trace.tokens:
        return trace
    size, lengths = trace.block_size, trace.input_lengths
    ends = np.minimum((trace.depths + 1) * size, lengths[trace.owners])
    starts, stops = np.zeros((2, trace.node_count), dtype=np.int64)
    starts[trace.nodes] = trace.depths * size
    np.maximum.at(stops, trace.nodes, ends)
    if reuses_replies:
        run_of, followers = _continuations(trace, stops)
    else:
        run_of = np.arange(trace.node_count)
        followers = {}
    paths = []
    replies = np.zeros(len(trace), dtype=np.int64)
    for index, length in enumerate(lengths.tolist()):
        continuation = followers.get(index, index)
        known_length = min(length + int(trace.output_lengths[index]), int(lengths[continuation]))
        nodes = trace.path(continuation)[: -(-known_length // size)]
        paths.append(TokenPath(run_of[nodes], np.minimum(starts[nodes] + size, known_length)))
        replies[index] = known_length - length
    return replace(trace, tokens=TokenPaths(paths, starts, stops, replies, np.arange(len(trace))))


def _continuations(trace: Trace, stops: Ints) -> tuple[Ints, dict[int, int]]:
    """Return the run of each node, and a map from each continued request to the request that continues it.

    Many traces give a prompt's last, partial block a different id once the next prompt fills it. The two ids
    then become one run, unless some request continues that partial block in another way.
    """
    run_of = np.arange(trace.node_count)
    followers = {}
    lengths, sessions = trace.input_lengths.tolist(), trace.sessions.tolist()
    next_in_session: dict[int, int] = {}
    for index in reversed(range(len(trace))):
        follower = next_in_session.get(sessions[index])
        next_in_session[sessions[index]] = index
        if follower is None or lengths[follower] <= lengths[index]:
            continue
        path = trace.path(index)
        tail, filled = path[-1], trace.path(follower)[len(path) - 1]
        can_merge_tail = (
            lengths[index] % trace.block_size and stops[tail] == lengths[index] and run_of[tail] == tail
        )
        if can_merge_tail and trace.parents[tail] == trace.parents[filled]:
            run_of[tail] = run_of[filled]
        if run_of[tail] == run_of[filled]:
            followers[index] = follower
    return run_of, followers
