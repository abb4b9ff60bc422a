"""Synthesis of a larger, smaller or reshaped trace that keeps the timing of its source's prefix reuse.

The source is replayed in rounds. Each round has every session once, with the session's original gaps and
fresh block ids. Only the common core, which is the blocks that many sessions use, keeps its ids across
rounds. A family is a group of sessions that share blocks outside the core, and so move in time together.
"""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from kvconform.errors import InputError
from kvconform.support import limits
from kvconform.support.seeded import RandomStream
from kvconform.traces.trace import Floats, Ints, Trace, refuse_oversized, renumber_by_first_use

_Mask = NDArray[np.bool_]
_CORE_SESSION_SHARE = 0.01
_SWAP_GROUP = 32


def synthesize(
    source: Trace,
    num_requests: int,
    *,
    seed: int = 0,
    speedup_ratio: float = 1,
    prefix_root_multiplier: int = 1,
    prefix_len_multiplier: float = 1,
    prompt_len_multiplier: float = 1,
    output_len_multiplier: float = 1,
    input_len_filter: int | None = None,
) -> Trace:
    """Return exactly `num_requests` requests modelled on `source`.

    docs/reference/traces.md describes each parameter.
    """
    _check_parameters(
        num_requests=num_requests,
        speedup_ratio=speedup_ratio,
        prefix_root_multiplier=prefix_root_multiplier,
        prefix_len_multiplier=prefix_len_multiplier,
        prompt_len_multiplier=prompt_len_multiplier,
        output_len_multiplier=output_len_multiplier,
        input_len_filter=1 if input_len_filter is None else input_len_filter,
    )
    source = source.without_token_paths()
    core = _common_core(source)
    families = session_families(source, core)
    shared, lengths = _scaled_lengths(source, prefix_len_multiplier, prompt_len_multiplier)
    kept = np.flatnonzero(lengths <= (input_len_filter or math.inf))
    if not len(kept):
        raise InputError(
            f"no prompt is within {input_len_filter} tokens: the shortest has {lengths.min():.0f}. "
            "Raise --input-len-filter (input_len_filter in a case)."
        )
    outputs = np.maximum(np.rint(source.output_lengths[kept] * float(output_len_multiplier)), 1)
    if max(lengths[kept].max(), outputs.max()) > limits.PROMPT_TOKENS:
        raise InputError(
            f"the length multipliers give a request over the limit of {limits.PROMPT_TOKENS:,} tokens. "
            "Use smaller multipliers."
        )
    one_round, is_core = _reshape(source, kept, shared[kept], lengths[kept], prefix_len_multiplier, core)
    one_round = replace(one_round, output_lengths=outputs.astype(np.int64))

    stream = RandomStream("synthesis", seed)
    families = renumber_by_first_use(families[kept])
    family_count = int(families.max()) + 1
    rounds = -(-num_requests // len(kept))
    arrivals = _shuffled_arrivals(one_round.arrivals, families, _round_duration(source), rounds, stream)
    # Each family has one copy per round. Ties in time are broken by whole copies, so turns keep their order.
    family_copies = (np.arange(rounds)[:, None] * family_count + families).reshape(-1)
    tie_breakers = stream.keys(rounds * family_count)[family_copies]
    order = np.lexsort((tie_breakers, family_copies // family_count, arrivals))[:num_requests]
    round_of, picked = np.divmod(order, len(kept))
    roots = stream.below(prefix_root_multiplier, rounds * family_count)[family_copies[order]]

    blocks = np.diff(one_round.offsets)[picked]
    refuse_oversized(int(blocks.sum()), "the synthesized trace")
    entries = one_round.node_positions(picked)
    id_space = np.where(
        is_core[entries], np.repeat(roots, blocks), np.repeat(prefix_root_multiplier + round_of, blocks)
    )
    return replace(
        one_round,
        arrivals=np.round((arrivals[order] - arrivals[order[0]]) / speedup_ratio, 6),
        input_lengths=one_round.input_lengths[picked],
        output_lengths=one_round.output_lengths[picked],
        sessions=renumber_by_first_use(round_of * len(source) + one_round.sessions[picked]),
        nodes=renumber_by_first_use(id_space * one_round.node_count + one_round.nodes[entries]),
        transfer_params=None if one_round.transfer_params is None else one_round.transfer_params[picked],
    )


def _check_parameters(**parameters: float) -> None:
    for name, value in parameters.items():
        if not 1 / limits.REQUESTS <= value <= limits.REQUESTS:
            raise InputError(
                f"{name} must be at least {1 / limits.REQUESTS:g} and within the limit of "
                f"{limits.REQUESTS:,}, not {value}"
            )


def _round_duration(trace: Trace) -> float:
    """Return the duration of one round: the trace's duration plus one mean gap between arrival times."""
    moments = np.unique(trace.arrivals)
    return float(moments[-1] - moments[0]) * len(moments) / max(len(moments) - 1, 1)


def _common_core(trace: Trace) -> _Mask:
    """Return a mask of the nodes that many sessions use, such as those of a system prompt."""
    session_count = int(trace.sessions.max()) + 1
    uses = np.unique(trace.nodes * session_count + trace.sessions[trace.owners])
    sessions_by_node = np.bincount(uses // session_count)
    return sessions_by_node >= max(2, _CORE_SESSION_SHARE * session_count)


def session_families(trace: Trace, core: _Mask) -> Ints:
    """Return each request's family, which is a group of sessions that share blocks outside the common core.

    A family must move in time as a whole, or the timing of its reuse would change.
    """
    leader = list(range(int(trace.sessions.max()) + 1))

    def find(session: int) -> int:
        while leader[session] != session:
            leader[session] = leader[leader[session]]
            session = leader[session]
        return session

    parents = trace.parents[trace.nodes]
    leaves_core = ~core[trace.nodes] & ((parents < 0) | core[parents])
    first_session: dict[int, int] = {}
    sessions = trace.sessions[trace.owners[leaves_core]]
    for node, session in zip(trace.nodes[leaves_core].tolist(), sessions.tolist(), strict=True):
        leader[find(session)] = find(first_session.setdefault(node, session))
    return np.array([find(session) for session in trace.sessions.tolist()])


def _shared_blocks(trace: Trace) -> Ints:
    """Return, for each request, the number of its blocks that another request also uses."""
    return np.bincount(trace.owners, np.bincount(trace.nodes)[trace.nodes] > 1).astype(np.int64)


def _scaled_lengths(
    trace: Trace, prefix_multiplier: float, prompt_multiplier: float
) -> tuple[Floats, Floats]:
    """Return the scaled length of each prompt's shared prefix, and the scaled length of the whole prompt."""
    shared = np.minimum(_shared_blocks(trace) * trace.block_size, trace.input_lengths)
    unshared = trace.input_lengths - shared
    scaled = np.rint(shared * prefix_multiplier)
    # A prompt that had unshared tokens keeps at least one.
    scaled_unshared = np.maximum(np.rint(unshared * prompt_multiplier), np.minimum(unshared, 1))
    return scaled, np.maximum(scaled + scaled_unshared, 1)


def _reshape(
    source: Trace, kept: Ints, shared: Floats, lengths: Floats, prefix_multiplier: float, core: _Mask
) -> tuple[Trace, _Mask]:
    """Return the kept requests at their new lengths, and a mask of the path entries in the common core."""
    size = source.block_size
    reshaped = replace(source.select(kept), input_lengths=lengths.astype(np.int64))
    refuse_oversized(int(reshaped.offsets[-1]), "the reshaped source")
    reshaped = replace(reshaped, nodes=np.arange(reshaped.offsets[-1]))
    owners, depths = reshaped.owners, reshaped.depths
    ends = np.minimum((depths + 1) * size, reshaped.input_lengths[owners])
    is_shared = ends <= shared[owners]
    # Each new block corresponds to the source node that held its last token before scaling.
    source_depths = np.ceil(ends / prefix_multiplier / size).astype(np.int64) - 1
    source_depths = np.clip(source_depths, 0, np.maximum(_shared_blocks(source)[kept][owners] - 1, 0))
    source_nodes = source.nodes[source.offsets[kept][owners] + source_depths]
    ids = np.where(is_shared, source_nodes * (depths.max() + 1) + depths, -1 - reshaped.nodes)
    return replace(reshaped, nodes=renumber_by_first_use(ids)), is_shared & core[source_nodes]


def _shuffled_arrivals(
    arrivals: Floats, families: Ints, span: float, rounds: int, stream: RandomStream
) -> Floats:
    """Return the arrivals of all rounds, in each of which families of similar duration swap start times.

    This preserves the gaps within a family and the source's bursts, and keeps every family inside its round.
    """
    times = arrivals - arrivals[0]
    count = int(families.max()) + 1
    starts, ends = np.full(count, np.inf), np.zeros(count)
    np.minimum.at(starts, families, times)
    np.maximum.at(ends, families, times)
    durations = ends - starts
    by_duration = np.argsort(durations, kind="stable")
    groups = np.where(durations[by_duration] == 0, -1, np.arange(count) // _SWAP_GROUP)
    draws = stream.keys(rounds * count).reshape(rounds, count)
    partners = by_duration[np.lexsort((draws, np.broadcast_to(groups, draws.shape)))]
    new_starts = np.empty(draws.shape)
    new_starts[:, by_duration] = np.minimum(starts[partners], times[-1] - durations[by_duration])
    shuffled: Floats = (
        np.arange(rounds)[:, None] * span + new_starts[:, families] + (times - starts[families])
    )
    return np.round(shuffled.reshape(-1), 6)
