"""Trace: requests, and each one's path through a prefix tree."""

from array import array
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from kvconform.errors import InputError
from kvconform.support import limits
from kvconform.traces.paths import Ints as Ints
from kvconform.traces.paths import TokenPath, TokenPaths, TokenTree

Floats = NDArray[np.float64]
ROOT = UNSTATED = -1


@dataclass(frozen=True, slots=True)
class Request:
    """One request as a source states it. Blocks past the end of `block_ids` are its own."""

    arrival: float
    input_length: int
    output_length: int
    block_ids: Sequence[Hashable] = ()
    session: Hashable | None = None
    logged_length: int | None = None
    logged_hit: int | None = None


@dataclass(frozen=True, eq=False)
class LoggedUsage:
    """What production said of each request in its usage. UNSTATED where the log has none."""

    lengths: Ints
    hits: Ints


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
    tokens: TokenPaths | None = None
    """Where the source has text, the sharing to the token. The nodes have it only to the block."""
    logged: LoggedUsage | None = None
    apis: frozenset[str] = frozenset()
    """Those that its source's requests were sent to."""

    def __len__(self) -> int:
        return len(self.arrivals)

    @property
    def token_counts(self) -> list[tuple[int, int]]:
        """Each request's input and output length."""
        return list(zip(self.input_lengths.tolist(), self.output_lengths.tolist(), strict=True))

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

    def fits(self, longest: float) -> NDArray[np.bool_]:
        """Whether a server of this length takes each request."""
        return self.input_lengths + self.output_lengths <= longest

    def path(self, index: int) -> Ints:
        return self.nodes[self.offsets[index] : self.offsets[index + 1]]

    @cached_property
    def known_lengths(self) -> Ints:
        """The tokens whose KV a later prompt could reuse. A reply's last token is never computed."""
        replies = np.maximum(self.tokens.replies - 1, 0) if self.tokens else 0
        return self.input_lengths + replies

    def _keys_per_node(self, block_size: int) -> int:
        return -(-self.block_size // block_size)

    def key_count(self, block_size: int) -> int:
        return (
            self.tokens.key_count(block_size)
            if self.tokens
            else self.node_count * self._keys_per_node(block_size)
        )

    def block_keys(self, index: int, block_size: int, with_reply: bool = False) -> Ints:
        """Chained ids for a request's complete blocks of any size: equal exactly when the prefixes are."""
        length = (self.known_lengths if with_reply else self.input_lengths)[index]
        if not self.tokens and self.block_size % block_size == 0:  # the usual case, without a division
            per_node = self._keys_per_node(block_size)
            in_nodes: Ints = np.add.outer(self.path(index) * per_node, np.arange(per_node))
            return in_nodes.ravel()[: length // block_size]
        last_tokens = np.arange(block_size - 1, length, block_size)
        if self.tokens:
            return self.tokens.keys(index, last_tokens, block_size)
        depth = last_tokens // self.block_size
        within = (last_tokens - depth * self.block_size) // block_size
        keys: Ints = self.path(index)[depth] * self._keys_per_node(block_size) + within
        return keys

    def prefix_ids(self, index: int, last_tokens: Ints) -> Ints:
        """An id for the prefix that ends with each of these tokens."""
        if self.tokens:
            return self.tokens.keys(index, last_tokens, 1)
        nodes = self.path(index)[last_tokens // self.block_size]
        ids: Ints = nodes * self.block_size + last_tokens % self.block_size
        return ids

    def select(self, indices: Ints) -> "Trace":
        """These requests, in this order, renumbered as if they were all there is."""
        return replace(
            self,
            arrivals=self.arrivals[indices],
            input_lengths=self.input_lengths[indices],
            output_lengths=self.output_lengths[indices],
            sessions=by_first_use(self.sessions[indices]),
            nodes=by_first_use(self.nodes[self.entries(indices)]),
            tokens=self.tokens and self.tokens.select(indices),
            logged=self.logged and LoggedUsage(self.logged.lengths[indices], self.logged.hits[indices]),
        )

    def entries(self, indices: Ints) -> Ints:
        """The positions in `nodes` of these requests' paths."""
        counts = np.diff(self.offsets)[indices]
        shifts = self.offsets[indices] - (np.cumsum(counts) - counts)
        entries: Ints = np.arange(counts.sum()) + np.repeat(shifts, counts)
        return entries

    def with_output_length(self, tokens: int) -> "Trace":
        return replace(self.without_replies(), output_lengths=np.full(len(self), tokens, dtype=np.int64))

    def without_replies(self) -> "Trace":
        """As a server sees it that writes replies of its own."""
        return replace(self, tokens=self.tokens.without_replies()) if self.tokens else self

    def in_blocks(self) -> "Trace":
        """With only the sharing that generated prompts have."""
        return replace(self, tokens=None) if self.tokens else self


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
        logged=_logged(requests),
    )
    return _with_sessions(trace, requests) if infer_sessions else trace


@dataclass(frozen=True, slots=True)
class RequestTokens:
    """What a request has beside its `Request`, where its tokens are known."""

    path: TokenPath
    reply: int
    serial: int


def build_token_trace(
    requests: Sequence[Request], tokenized: Sequence[RequestTokens], tree: TokenTree, block_size: int
) -> Trace:
    """The requests are already in arrival order, and have no block ids."""
    lengths = np.array([request.input_length for request in requests], dtype=np.int64)
    refuse_oversized(int((-(-lengths // block_size)).sum()))
    tokens = TokenPaths(
        paths=[one.path for one in tokenized],
        starts=np.array(tree.starts, dtype=np.int64),
        stops=np.array(tree.stops, dtype=np.int64),
        replies=np.array([one.reply for one in tokenized], dtype=np.int64),
        serials=np.array([one.serial for one in tokenized], dtype=np.int64),
    )
    node_of_key = np.full(tokens.key_count(block_size), ROOT)
    node_of_tail: dict[int, int] = {}
    nodes, node_count = array("q"), 0
    for index, length in enumerate(lengths.tolist()):
        keys = tokens.keys(index, np.arange(block_size - 1, length, block_size), block_size)
        new = keys[node_of_key[keys] == ROOT]
        node_of_key[new] = np.arange(node_count, node_count + len(new))
        node_count += len(new)
        nodes.frombytes(node_of_key[keys].tobytes())
        if length % block_size:
            nodes.append(
                node_of_tail.setdefault(int(tokens.keys(index, np.array([length - 1]), 1)[0]), node_count)
            )
            node_count += nodes[-1] == node_count
    trace = Trace(
        block_size=block_size,
        arrivals=np.array([request.arrival for request in requests], dtype=np.float64),
        input_lengths=lengths,
        output_lengths=np.array([request.output_length for request in requests], dtype=np.int64),
        sessions=_stated_sessions(request.session for request in requests),
        nodes=np.frombuffer(nodes, dtype=np.int64),
        tokens=tokens,
        logged=_logged(requests),
    )
    return _with_sessions(trace, requests)


def _logged(requests: Sequence[Request]) -> LoggedUsage | None:
    has_hits = any(request.logged_hit is not None for request in requests)
    if not (has_hits or any(request.logged_length for request in requests)):
        return None
    # Some releases leave a hit of 0 out of the usage.
    hits = [
        (one.logged_hit or 0) if has_hits and (one.logged_length or one.logged_hit is not None) else UNSTATED
        for one in requests
    ]
    return LoggedUsage(np.array([one.logged_length or UNSTATED for one in requests]), np.array(hits))


def _with_sessions(trace: Trace, requests: Sequence[Request]) -> Trace:
    is_stated = any(request.session is not None for request in requests)
    return trace if is_stated else replace(trace, sessions=_sessions_from_prefixes(trace))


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
