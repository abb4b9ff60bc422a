"""The `Trace` type, which holds requests and each request's path through a prefix tree."""

import json
import re
import sys
from array import array
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from kvconform.errors import InputError
from kvconform.support import limits
from kvconform.traces.paths import Ints as Ints
from kvconform.traces.paths import TokenPath, TokenPaths, TokenTree

Floats = NDArray[np.float64]
ROOT = UNSTATED = -1
_NAMES_A_PEER = re.compile(r"remote|peer|disagg|bootstrap|host|port$|transfer_(id|mode)|^(tp|pp|dcp)_size|^_")


@dataclass(frozen=True, slots=True)
class Request:
    """One request as its source describes it. Blocks past the end of `block_ids` are never shared."""

    arrival: float
    input_length: int
    output_length: int
    block_ids: Sequence[Hashable] = ()
    session: Hashable | None = None
    logged_length: int | None = None
    logged_hit: int | None = None
    transfer_params: str = field(default="", repr=False)
    """The request's `kv_transfer_params`, from `encode_transfer_params`."""


@dataclass(frozen=True, eq=False)
class LoggedUsage:
    """The prompt length and cached tokens that production logged for each request.

    A value is UNSTATED where the log does not have it.
    """

    lengths: Ints
    hits: Ints


@dataclass(frozen=True, eq=False)
class Trace:
    """A workload's requests in arrival order, with their times in seconds, lengths and shared prefixes.

    A node is one block of `block_size` tokens together with everything before it. Nodes are numbered in order
    of first use, so nothing about a request depends on a later request. A request's path is the nodes that
    cover its whole prompt. It uses only the start of its last node, unless the prompt ends on a block
    boundary.
    """

    block_size: int
    arrivals: Floats
    input_lengths: Ints
    output_lengths: Ints
    sessions: Ints
    nodes: Ints
    """The paths of all requests, concatenated."""
    kv_bytes_per_token: int | None = None
    """The size of one token's KV, which is known only if the source is an LMCache log."""
    chunk_size: int | None = None
    """LMCache's chunk size, which is known only if the source is an LMCache log."""
    tokens: TokenPaths | None = None
    """Token-exact prefix sharing, if the source has text. `nodes` is exact only to the block."""
    logged: LoggedUsage | None = None
    apis: frozenset[str] = frozenset()
    """The APIs that the source's requests were sent to."""
    transfer_params: NDArray[np.object_] | None = field(default=None, repr=False)
    """Each request's `kv_transfer_params` as JSON, or an empty string. None if no request has any."""
    has_cache_scopes: bool = False
    """True if salts, models or adapters keep some of the requests from sharing KV."""

    def __len__(self) -> int:
        return len(self.arrivals)

    @property
    def token_counts(self) -> list[tuple[int, int]]:
        """Each request's input and output length."""
        return list(zip(self.input_lengths.tolist(), self.output_lengths.tolist(), strict=True))

    @cached_property
    def offsets(self) -> Ints:
        """The index in `nodes` at which each request's path begins, followed by the length of `nodes`."""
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
        """For each node, the node before it, or ROOT for a prompt's first block."""
        parents = np.empty(self.node_count, dtype=np.int64)
        parents[self.nodes] = np.where(self.depths == 0, ROOT, np.roll(self.nodes, 1))
        return parents

    def fits(self, longest: float) -> NDArray[np.bool_]:
        """Return whether each request's prompt and output together have at most `longest` tokens."""
        return self.input_lengths + self.output_lengths <= longest

    def path(self, index: int) -> Ints:
        """Return the nodes that cover a request's prompt."""
        return self.nodes[self.offsets[index] : self.offsets[index + 1]]

    @cached_property
    def known_lengths(self) -> Ints:
        """For each request, the number of its prompt and reply tokens whose KV a later prompt could reuse.

        The KV of a reply's last token is never computed, so that token does not count.
        """
        replies = np.maximum(self.tokens.replies - 1, 0) if self.tokens else 0
        return self.input_lengths + replies

    def _keys_per_node(self, block_size: int) -> int:
        return -(-self.block_size // block_size)

    def key_count(self, block_size: int) -> int:
        """Return an upper bound on the ids that `block_keys` gives for this block size."""
        return (
            self.tokens.key_count(block_size)
            if self.tokens
            else self.node_count * self._keys_per_node(block_size)
        )

    def block_keys(self, index: int, block_size: int, with_reply: bool = False) -> Ints:
        """Return an id for each complete block of a request, at any block size.

        Like vLLM's chained block hashes, two ids are equal exactly when the whole prefixes are equal.
        """
        length = (self.known_lengths if with_reply else self.input_lengths)[index]
        if not self.tokens and self.block_size % block_size == 0:  # The usual case needs no division.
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
        """Return an id for each prefix of a request that ends at one of the positions `last_tokens`."""
        if self.tokens:
            return self.tokens.keys(index, last_tokens, 1)
        nodes = self.path(index)[last_tokens // self.block_size]
        ids: Ints = nodes * self.block_size + last_tokens % self.block_size
        return ids

    def select(self, indices: Ints) -> "Trace":
        """Return a trace of only the given requests, in that order, with sessions and nodes renumbered."""
        return replace(
            self,
            arrivals=self.arrivals[indices],
            input_lengths=self.input_lengths[indices],
            output_lengths=self.output_lengths[indices],
            sessions=renumber_by_first_use(self.sessions[indices]),
            nodes=renumber_by_first_use(self.nodes[self.node_positions(indices)]),
            tokens=self.tokens.select(indices) if self.tokens else None,
            logged=LoggedUsage(self.logged.lengths[indices], self.logged.hits[indices])
            if self.logged
            else None,
            transfer_params=None if self.transfer_params is None else self.transfer_params[indices],
        )

    def node_positions(self, indices: Ints) -> Ints:
        """Return the positions in `nodes` that hold the paths of the given requests."""
        counts = np.diff(self.offsets)[indices]
        shifts = self.offsets[indices] - (np.cumsum(counts) - counts)
        entries: Ints = np.arange(counts.sum()) + np.repeat(shifts, counts)
        return entries

    def with_output_length(self, tokens: int) -> "Trace":
        return replace(self.without_replies(), output_lengths=np.full(len(self), tokens, dtype=np.int64))

    def without_replies(self) -> "Trace":
        """Return the trace without its logged replies, for a server that generates different replies."""
        return replace(self, tokens=self.tokens.without_replies()) if self.tokens else self

    def without_token_paths(self) -> "Trace":
        """Return the trace with prefixes shared only in whole blocks, as they are in generated prompts."""
        return replace(self, tokens=None) if self.tokens else self


def renumber_by_first_use(ids: Ints) -> Ints:
    """Return the ids renumbered as 0, 1, 2, ... in order of first appearance."""
    _, first, inverse = np.unique(ids, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[inverse]


def refuse_oversized(blocks: int, what: str = "the trace") -> None:
    """Raise InputError if `blocks` is over the limit for one trace. `what` is the message's subject."""
    if blocks > limits.TRACE_BLOCKS:
        raise InputError(
            f"{what} has {blocks:,} blocks, over the limit of {limits.TRACE_BLOCKS:,}. "
            "Use fewer or shorter requests."
        )


def build_trace(requests: Sequence[Request], block_size: int, infer_sessions: bool = True) -> Trace:
    """Build a trace by chaining block ids into a prefix tree. The requests must be in arrival order."""
    refuse_oversized(sum(-(-request.input_length // block_size) for request in requests))
    known: dict[tuple[int, Hashable], int] = {}
    nodes = array("q")
    node_count = 0
    for request in requests:
        node = ROOT
        for block_id in request.block_ids:
            node = known.setdefault((node, block_id), node_count)
            if node == node_count:
                node_count += 1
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
        logged=_logged_usage(requests),
        transfer_params=_transfer_params(requests),
    )
    return _with_sessions(trace, requests) if infer_sessions else trace


@dataclass(frozen=True, slots=True)
class RequestTokens:
    """The token data that accompanies a `Request` whose tokens are known."""

    path: TokenPath
    reply_length: int
    """The number of known reply tokens."""
    serial: int
    """The request's number in the order of the source."""


def build_token_trace(
    requests: Sequence[Request], tokenized: Sequence[RequestTokens], tree: TokenTree, block_size: int
) -> Trace:
    """Build a trace with token-exact sharing from requests in arrival order that have no block ids."""
    lengths = np.array([request.input_length for request in requests], dtype=np.int64)
    refuse_oversized(int((-(-lengths // block_size)).sum()))
    tokens = TokenPaths(
        paths=[item.path for item in tokenized],
        starts=np.array(tree.starts, dtype=np.int64),
        stops=np.array(tree.stops, dtype=np.int64),
        replies=np.array([item.reply_length for item in tokenized], dtype=np.int64),
        serials=np.array([item.serial for item in tokenized], dtype=np.int64),
    )
    node_of_key = np.full(tokens.key_count(block_size), ROOT)
    node_of_tail: dict[int, int] = {}
    nodes = array("q")
    node_count = 0
    for index, length in enumerate(lengths.tolist()):
        keys = tokens.keys(index, np.arange(block_size - 1, length, block_size), block_size)
        new = keys[node_of_key[keys] == ROOT]
        node_of_key[new] = np.arange(node_count, node_count + len(new))
        node_count += len(new)
        nodes.frombytes(node_of_key[keys].tobytes())
        if length % block_size:
            tail_key = int(tokens.keys(index, np.array([length - 1]), 1)[0])
            tail_node = node_of_tail.setdefault(tail_key, node_count)
            nodes.append(tail_node)
            if tail_node == node_count:
                node_count += 1
    trace = Trace(
        block_size=block_size,
        arrivals=np.array([request.arrival for request in requests], dtype=np.float64),
        input_lengths=lengths,
        output_lengths=np.array([request.output_length for request in requests], dtype=np.int64),
        sessions=_stated_sessions(request.session for request in requests),
        nodes=np.frombuffer(nodes, dtype=np.int64),
        tokens=tokens,
        logged=_logged_usage(requests),
        transfer_params=_transfer_params(requests),
    )
    return _with_sessions(trace, requests)


def encode_transfer_params(params: Mapping[str, object]) -> str:
    """Return a request's `kv_transfer_params` as JSON, or an empty string if none is left to send.

    Those by which a P/D proxy points to another server's KV are left out. That server is not there, and a
    simulation adds its own.
    """
    kept = {key: value for key, value in params.items() if not _NAMES_A_PEER.search(key)}
    return sys.intern(json.dumps(kept, sort_keys=True, default=str)) if kept else ""


def _transfer_params(requests: Sequence[Request]) -> NDArray[np.object_] | None:
    texts = [request.transfer_params for request in requests]
    return np.array(texts, dtype=object) if any(texts) else None


def _logged_usage(requests: Sequence[Request]) -> LoggedUsage | None:
    has_hits = any(request.logged_hit is not None for request in requests)
    if not (has_hits or any(request.logged_length for request in requests)):
        return None
    # Some releases leave a hit of 0 out of the usage.
    hits = [
        (request.logged_hit or 0)
        if has_hits and (request.logged_length or request.logged_hit is not None)
        else UNSTATED
        for request in requests
    ]
    return LoggedUsage(np.array([request.logged_length or UNSTATED for request in requests]), np.array(hits))


def _with_sessions(trace: Trace, requests: Sequence[Request]) -> Trace:
    """Return the trace with sessions inferred from shared prefixes, unless any request names a session."""
    is_stated = any(request.session is not None for request in requests)
    return trace if is_stated else replace(trace, sessions=_sessions_from_prefixes(trace))


def _stated_sessions(names: Iterable[Hashable | None]) -> Ints:
    """Number the sessions by first appearance. Each request that names no session gets a new number."""
    numbers: dict[Hashable, int] = {}
    return np.array(
        [numbers.setdefault(object() if name is None else name, len(numbers)) for name in names],
        dtype=np.int64,
    )


# A block that this many requests have branched from is a shared preamble, not one conversation.
_PREAMBLE_BRANCHES = 8


def _sessions_from_prefixes(trace: Trace) -> Ints:
    """Infer each request's session from the prefixes that it shares.

    A request joins the session of an earlier request if it repeats all of that request's complete blocks.
    """
    sessions: list[int] = []
    first_request_of_node = array("q")
    branches: dict[int, int] = {}
    complete_blocks = (trace.input_lengths // trace.block_size).tolist()
    for index in range(len(trace)):
        path = trace.path(index)
        repeated = int(path.searchsorted(len(first_request_of_node)))
        session = index
        if repeated:
            last = int(path[repeated - 1])
            if repeated < len(path):
                branches[last] = branches.get(last, 0) + 1
            earlier = first_request_of_node[last]
            if repeated >= complete_blocks[earlier] and branches.get(last, 0) <= _PREAMBLE_BRANCHES:
                session = sessions[earlier]
        sessions.append(session)
        first_request_of_node.extend([index] * (len(path) - repeated))
    return renumber_by_first_use(np.array(sessions, dtype=np.int64))
