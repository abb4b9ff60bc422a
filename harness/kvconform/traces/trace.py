"""Trace: requests, and each one's path through a prefix tree."""

from array import array
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from kvconform.errors import InputError
from kvconform.support import limits

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
ROOT = -1


@dataclass(frozen=True, slots=True)
class Request:
    """One request as a source states it. Blocks past the end of `block_ids` are its own."""

    arrival: float
    input_length: int
    output_length: int
    block_ids: Sequence[Hashable] = ()
    session: Hashable | None = None


@dataclass(frozen=True, eq=False)
class Trace:
    """Requests in arrival order, with times in seconds.

    A node is one block of `block_size` tokens together with everything before it. Nodes are numbered in
    order of first use, so nothing about a request depends on a later one. A path covers its whole prompt,
    and uses only the start of its last node unless the prompt ends on a block boundary.
    """

    block_size: int
    arrivals: Floats
    input_lengths: Ints
    output_lengths: Ints
    sessions: Ints
    nodes: Ints
    """Every request's path, end to end."""
    kv_bytes_per_token: int | None = None
    chunk_size: int | None = None
    """These two are known where the source is an LMCache log."""

    def __len__(self) -> int:
        return len(self.arrivals)

    @cached_property
    def offsets(self) -> Ints:
        return np.concatenate([[0], np.cumsum(-(-self.input_lengths // self.block_size))])

    @cached_property
    def node_count(self) -> int:
        return int(self.nodes.max(initial=-1)) + 1

    @cached_property
    def depths(self) -> Ints:
        """For each entry of `nodes`, its position in its path."""
        depths: Ints = np.arange(len(self.nodes)) - np.repeat(self.offsets[:-1], np.diff(self.offsets))
        return depths

    @cached_property
    def owners(self) -> Ints:
        """For each entry of `nodes`, the request that it belongs to."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    @cached_property
    def parents(self) -> Ints:
        parents = np.empty(self.node_count, dtype=np.int64)
        parents[self.nodes] = np.where(self.depths == 0, ROOT, np.roll(self.nodes, 1))
        return parents

    def path(self, index: int) -> Ints:
        return self.nodes[self.offsets[index] : self.offsets[index + 1]]

    def keys_per_node(self, block_size: int) -> int:
        return -(-self.block_size // block_size)

    def block_keys(self, index: int, block_size: int) -> Ints:
        """Chained ids for a request's complete blocks of any size: equal exactly when the prefixes are."""
        last_tokens = np.arange(block_size - 1, self.input_lengths[index], block_size)
        depth = last_tokens // self.block_size
        within = (last_tokens - depth * self.block_size) // block_size
        keys: Ints = self.path(index)[depth] * self.keys_per_node(block_size) + within
        return keys

    def select(self, indices: Ints) -> "Trace":
        """These requests, in this order, renumbered as if they were all there is."""
        return replace(
            self,
            arrivals=self.arrivals[indices],
            input_lengths=self.input_lengths[indices],
            output_lengths=self.output_lengths[indices],
            sessions=by_first_use(self.sessions[indices]),
            nodes=by_first_use(self.nodes[self.entries(indices)]),
        )

    def entries(self, indices: Ints) -> Ints:
        """The positions in `nodes` of these requests' paths."""
        counts = np.diff(self.offsets)[indices]
        shifts = self.offsets[indices] - (np.cumsum(counts) - counts)
        entries: Ints = np.arange(counts.sum()) + np.repeat(shifts, counts)
        return entries

    def with_output_length(self, tokens: int) -> "Trace":
        return replace(self, output_lengths=np.full(len(self), tokens, dtype=np.int64))


def by_first_use(ids: Ints) -> Ints:
    """The same ids renamed 0, 1, 2, ... in order of first appearance."""
    _, first, inverse = np.unique(ids, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[inverse]


def refuse_oversized(blocks: int, what: str = "the trace") -> None:
    if blocks > limits.TRACE_BLOCKS:
        raise InputError(f"{what} has {blocks:,} blocks, over the limit of {limits.TRACE_BLOCKS:,}")


def build_trace(requests: Sequence[Request], block_size: int, infer_sessions: bool = True) -> Trace:
    """Chain the requests' block ids into a prefix tree. The requests are already in arrival order."""
    refuse_oversized(sum(-(-request.input_length // block_size) for request in requests))
    known: dict[tuple[int, Hashable], int] = {}
    nodes = array("q")
    node_count = 0
    for request in requests:
        node = ROOT
        for block_id in request.block_ids:
            node = known.setdefault((node, block_id), node_count)
            node_count += node == node_count
            nodes.append(node)
        unnamed = -(-request.input_length // block_size) - len(request.block_ids)
        nodes.extend(range(node_count, node_count + unnamed))
        node_count += unnamed
    trace = Trace(
        block_size=block_size,
        arrivals=np.array([request.arrival for request in requests], dtype=np.float64),
        input_lengths=np.array([request.input_length for request in requests], dtype=np.int64),
        output_lengths=np.array([request.output_length for request in requests], dtype=np.int64),
        sessions=_stated_sessions(request.session for request in requests),
        nodes=np.array(nodes, dtype=np.int64),
    )
    if infer_sessions and all(request.session is None for request in requests):
        return replace(trace, sessions=_sessions_from_prefixes(trace))
    return trace


def _stated_sessions(names: Iterable[Hashable | None]) -> Ints:
    numbers: dict[Hashable, int] = {}
    return np.array(
        [numbers.setdefault(object() if name is None else name, len(numbers)) for name in names],
        dtype=np.int64,
    )


# A block that this many requests have branched from is a shared preamble, not one conversation.
_PREAMBLE_BRANCHES = 8


def _sessions_from_prefixes(trace: Trace) -> Ints:
    """A request joins the session of the one that it extends, by repeating all its complete blocks."""
    sessions: list[int] = []
    first_user = array("q")
    branches: dict[int, int] = {}
    complete = (trace.input_lengths // trace.block_size).tolist()
    for index in range(len(trace)):
        path = trace.path(index)
        repeated = int(path.searchsorted(len(first_user)))
        session = index
        if repeated:
            last = int(path[repeated - 1])
            branches[last] = branches.get(last, 0) + (repeated < len(path))
            earlier = first_user[last]
            if repeated >= complete[earlier] and branches[last] <= _PREAMBLE_BRANCHES:
                session = sessions[earlier]
        sessions.append(session)
        first_user.extend([index] * (len(path) - repeated))
    return by_first_use(np.array(sessions, dtype=np.int64))
