"""Scaling a trace to more or fewer users, who have their own conversations and the same system prompts.

The scaled trace is the source, which is copy 0, and further copies of its sessions. A prefix that many
sessions use counts as a system prompt, and is the same in every copy. All other tokens are new in each copy.
docs/concepts/load.md describes the method.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from kvconform.errors import InputError
from kvconform.support import limits
from kvconform.support.seeded import RandomStream
from kvconform.support.wording import count_text
from kvconform.traces.paths import TokenPath, TokenPaths
from kvconform.traces.synthesis import session_families
from kvconform.traces.trace import (
    UNSTATED,
    Floats,
    Ints,
    LoggedUsage,
    Trace,
    refuse_oversized,
    renumber_by_first_use,
)

# A system prompt is a prefix of this share of the sessions, within these bounds. Retries and edits make one
# conversation look like several sessions: in the Mooncake trace, like up to 15.
_SYSTEM_PROMPT_SHARE, _FEWEST_SESSIONS, _ENOUGH_SESSIONS = 0.05, 3, 16
# A copy moves in time past at most this many requests, and past at most this share of all requests.
_MAX_MOVE, _MAX_MOVE_SHARE = 32, 0.1
# A copy ends at most this share of the source's duration after the source.
_MAX_OVERRUN_SHARE = 0.01
# A fractional scale takes whole sessions, and may miss the wanted number of requests by this share.
_TOLERANCE = 0.05
_RESOLUTION = 2**20


@dataclass(frozen=True)
class ScaledTrace:
    """A scaled trace, with the origin of each of its requests."""

    trace: Trace
    originals: Ints
    """Each request's index in the source."""
    copies: Ints
    """The copy that each request belongs to."""
    shared_share: float
    """The share of the source's prompt tokens that are in system prompts."""


def scale_users(source: Trace, scale: float) -> ScaledTrace:
    """Return the traffic of `scale` times the source's users, over the same time."""
    _refuse_too_large(source, scale)
    shared_until = _system_prompt_ends(source)
    shared_tokens = _shared_tokens(source, shared_until)
    block_ends = np.minimum((source.depths + 1) * source.block_size, source.input_lengths[source.owners])
    is_shared = np.zeros(source.node_count, dtype=bool)
    is_shared[source.nodes] = block_ends <= shared_tokens[source.owners]
    families = renumber_by_first_use(session_families(source, is_shared))
    originals, copies, arrivals = _copied_requests(source, families, scale)

    copy_of_entry = np.repeat(copies, np.diff(source.offsets)[originals])
    nodes = source.nodes[source.node_positions(originals)]
    trace = replace(
        source,
        arrivals=arrivals,
        input_lengths=source.input_lengths[originals],
        output_lengths=source.output_lengths[originals],
        sessions=renumber_by_first_use(copies * len(source) + source.sessions[originals]),
        nodes=renumber_by_first_use(np.where(is_shared[nodes], 0, copy_of_entry) * source.node_count + nodes),
        tokens=_copied_tokens(source.tokens, shared_until, originals, copies) if source.tokens else None,
        logged=_copied_usage(source.logged, originals, copies) if source.logged else None,
        transfer_params=None if source.transfer_params is None else source.transfer_params[originals],
    )
    return ScaledTrace(trace, originals, copies, float(shared_tokens.sum() / source.input_lengths.sum()))


def _refuse_too_large(source: Trace, scale: float) -> None:
    if (requests := round(scale * len(source))) > limits.REQUESTS:
        raise InputError(
            f"load.scale: {scale:g} gives {requests:,} requests, over the limit of {limits.REQUESTS:,}. "
            "Lower it, or give the case a `window`."
        )
    refuse_oversized(round(scale * len(source.nodes)), f"load.scale: at {scale:g}, the trace")


def _system_prompt_ends(trace: Trace) -> Ints:
    """Return, for each run of tokens, the position up to which it is part of a system prompt, or else 0.

    In a trace without token paths, each block is a run.
    """
    if trace.tokens:
        paths = trace.tokens.paths
        runs = np.concatenate([path.runs for path in paths])
        ends = np.concatenate([path.ends for path in paths])
        sessions = np.repeat(trace.sessions, [len(path.runs) for path in paths])
        run_count = len(trace.tokens.starts)
    else:
        runs, ends, run_count = trace.nodes, (trace.depths + 1) * trace.block_size, trace.node_count
        sessions = trace.sessions[trace.owners]
    session_count = int(trace.sessions.max()) + 1
    uses, use_of_entry = np.unique(runs * session_count + sessions, return_inverse=True)
    reached = np.zeros(len(uses), dtype=np.int64)
    np.maximum.at(reached, use_of_entry, ends)
    run_of_use = uses // session_count
    farthest_first = reached[np.lexsort((-reached, run_of_use))]
    needed = _sessions_needed(session_count)
    common = np.flatnonzero(np.bincount(run_of_use) >= needed)
    shared_until = np.zeros(run_count, dtype=np.int64)
    shared_until[common] = farthest_first[run_of_use.searchsorted(common) + needed - 1]
    return shared_until


def _sessions_needed(session_count: int) -> int:
    """Return how many of a trace's sessions must use a prefix for it to count as a system prompt."""
    if session_count < _FEWEST_SESSIONS:
        return 2
    return min(max(math.ceil(_SYSTEM_PROMPT_SHARE * session_count), _FEWEST_SESSIONS), _ENOUGH_SESSIONS)


def _shared_tokens(trace: Trace, shared_until: Ints) -> Ints:
    """Return the length of each request's system prompt."""
    if trace.tokens:
        ends = np.array([np.minimum(shared_until[path.runs], path.ends).max() for path in trace.tokens.paths])
    else:
        ends = np.maximum.reduceat(shared_until[trace.nodes], trace.offsets[:-1])
    lengths: Ints = np.minimum(ends, trace.input_lengths)
    return lengths


def _copied_requests(source: Trace, families: Ints, scale: float) -> tuple[Ints, Ints, Floats]:
    """Return the index in the source, the copy and the arrival time of each request, in arrival order."""
    sizes = np.bincount(families)
    parts = []
    for copy in range(math.ceil(scale)):
        moves, shifts = _moves(source, families, copy) if copy else np.zeros((2, len(sizes)))
        kept = np.flatnonzero(_chosen_families(sizes, scale - copy, copy)[families])
        own = families[kept]
        parts.append((kept, np.full(len(kept), copy), source.arrivals[kept] + shifts[own], kept + moves[own]))
    originals, copies, arrivals, places = map(np.concatenate, zip(*parts, strict=True))
    wanted = scale * len(source)
    if abs(len(originals) - wanted) > _TOLERANCE * wanted:
        raise InputError(
            f"load.scale: {scale:g} asks for {wanted:,.4g} requests, but whole conversations give "
            f"{len(originals):,}, because the source has only "
            f"{count_text(len(sizes), 'separate conversation')}. Use a whole number, or a larger source."
        )
    # The places also spread the copies of a source that has no times.
    order = np.lexsort((places, arrivals))
    return originals[order], copies[order], arrivals[order]


def _chosen_families(sizes: Ints, share: float, copy: int) -> np.ndarray:
    """Return a mask of random families that together have about `share` of the requests."""
    if share >= 1:
        return np.ones(len(sizes), dtype=bool)
    chosen = np.zeros(len(sizes), dtype=bool)
    missing = share * sizes.sum()
    for family in np.argsort(RandomStream("scaled sessions", copy).keys(len(sizes))).tolist():
        # A family is taken if that brings the total nearer, and does not overshoot by much.
        if sizes[family] - missing < min(missing, _TOLERANCE * (copy + share) * sizes.sum()):
            chosen[family] = True
            missing -= sizes[family]
    return chosen


def _moves(source: Trace, families: Ints, copy: int) -> tuple[Floats, Floats]:
    """Return how far each family moves in one copy: past how many requests, and by how many seconds.

    A family moves as a whole, so its pauses are kept. The distance is drawn in requests, so a peak of the
    source stays a peak, while requests that came together by chance are not multiplied.
    """
    times, indices = source.arrivals, np.arange(len(source))
    _, firsts = np.unique(families, return_index=True)
    lasts = np.zeros_like(firsts)
    np.maximum.at(lasts, families, indices)
    draws = (RandomStream("scaled arrivals", copy).below(_RESOLUTION, len(firsts)) + 0.5) / _RESOLUTION
    reach = min(_MAX_MOVE, math.ceil(_MAX_MOVE_SHARE * len(source)))
    moves = (2 * draws - 1) * reach

    def shifts_at(anchors: Ints) -> Floats:
        reflected = indices[-1] - np.abs(indices[-1] - np.abs(anchors + moves))
        farthest = np.clip(anchors + np.where(reflected < anchors, -reach, reach), 0, indices[-1])
        # Times are spread evenly up to the farthest request, or a short gap would draw as many as a long one.
        share = np.abs(reflected - anchors) / np.maximum(np.abs(farthest - anchors), 1)
        shifts: Floats = np.round(share * (times[farthest] - times[anchors]), 6)
        return shifts

    shifts = shifts_at(firsts)
    # Sessions that all start at once would otherwise send every later turn together with their copies.
    shifts = np.where(shifts == 0, np.abs(shifts_at(lasts)), shifts)
    room = times[-1] + _MAX_OVERRUN_SHARE * (times[-1] - times[0]) - times[lasts]
    return moves, np.where(shifts > room, np.round(room * draws, 6), shifts)


def _copied_tokens(tokens: TokenPaths, shared_until: Ints, originals: Ints, copies: Ints) -> TokenPaths:
    """Return the copies' token paths. Each copy has a run of its own for the private part of every run."""
    private_from = np.maximum(tokens.starts, shared_until)
    paths = []
    for original, copy in zip(originals.tolist(), copies.tolist(), strict=True):
        path = tokens.paths[original]
        if copy:
            shared_ends = np.minimum(shared_until[path.runs], path.ends)
            is_shared, is_private = shared_ends > 0, path.ends > shared_ends
            path = TokenPath(
                np.concatenate([path.runs[is_shared], path.runs[is_private] + copy * len(shared_until)]),
                np.concatenate([shared_ends[is_shared], path.ends[is_private]]),
            )
        paths.append(path)
    further_copies = int(copies.max())
    return TokenPaths(
        paths,
        starts=np.concatenate([tokens.starts, np.tile(private_from, further_copies)]),
        stops=np.tile(tokens.stops, further_copies + 1),
        replies=tokens.replies[originals],
        serials=tokens.serials[originals],
    )


def _copied_usage(logged: LoggedUsage, originals: Ints, copies: Ints) -> LoggedUsage:
    """Return the logged prompt lengths of copy 0. Logged hits belong to other traffic, so none is kept."""
    lengths = np.where(copies == 0, logged.lengths[originals], UNSTATED)
    return LoggedUsage(lengths, np.full(len(originals), UNSTATED))
