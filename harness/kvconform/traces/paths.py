"""Token-exact prefix sharing between requests, without storing an id for each token.

A run is the part of a token sequence that no earlier sequence had when it was added. Each sequence is then a
concatenation of the beginnings of a few runs.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Symbols = NDArray[np.integer]


@dataclass(frozen=True, slots=True)
class TokenPath:
    """One token sequence, stored as the runs of a `TokenTree` that it passes through."""

    runs: Ints
    ends: Ints
    """The position at which the sequence leaves each run."""


class TokenTree:
    """A radix tree of token sequences that stores each shared prefix only once."""

    def __init__(self) -> None:
        self._forks: dict[tuple[int, int, int], int] = {}
        self._roots: dict[Hashable, int] = {}
        self._contents: list[Symbols] = []
        self.starts: list[int] = []

    @property
    def stops(self) -> list[int]:
        """The position at which each run ends, counted from the start of its sequence."""
        return [start + len(content) for start, content in zip(self.starts, self._contents, strict=True)]

    def add(self, sequence: Symbols, root: Hashable = None) -> TokenPath:
        """Insert a sequence and return its path. Sequences under different roots share nothing."""
        runs, ends = [], []
        # Roots get negative numbers, so that they never collide with a run.
        run = -1 - self._roots.setdefault(root, len(self._roots))
        length = 0
        while length < len(sequence):
            run = self._forks.setdefault((run, length, int(sequence[length])), len(self.starts))
            if run == len(self.starts):
                self._contents.append(sequence[length:].copy())
                self.starts.append(length)
            span = min(len(self._contents[run]), len(sequence) - length)
            differs = self._contents[run][:span] != sequence[length : length + span]
            length += int(differs.argmax()) if differs.any() else span
            runs.append(run)
            ends.append(length)
        return TokenPath(np.array(runs, dtype=np.int64), np.array(ends, dtype=np.int64))


@dataclass(frozen=True, eq=False)
class TokenPaths:
    """The token paths of a trace: each request's prompt, followed by its reply if the source has it."""

    paths: list[TokenPath]
    starts: Ints
    """The token position at which each run begins."""
    stops: Ints
    """The token position at which each run ends."""
    replies: Ints
    """The number of known reply tokens of each request."""
    serials: Ints
    """Each request's number in the order of the source."""
    _first_keys: dict[int, Ints] = field(default_factory=dict)

    def select(self, indices: Ints) -> "TokenPaths":
        paths = [self.paths[index] for index in indices.tolist()]
        return replace(self, paths=paths, replies=self.replies[indices], serials=self.serials[indices])

    def without_replies(self) -> "TokenPaths":
        return replace(self, replies=np.zeros_like(self.replies))

    def _first_key_of_runs(self, block_size: int) -> Ints:
        if block_size not in self._first_keys:
            blocks = self.stops // block_size - self.starts // block_size
            self._first_keys[block_size] = np.concatenate([[0], np.cumsum(blocks)])
        return self._first_keys[block_size]

    def key_count(self, block_size: int) -> int:
        """Return the number of distinct ids that `keys` can give for this block size."""
        return int(self._first_key_of_runs(block_size)[-1])

    def keys(self, index: int, last_tokens: Ints, block_size: int) -> Ints:
        """Return an id for each block of a request that ends at one of the positions `last_tokens`.

        Two ids are equal exactly when the prefixes up to those positions are equal.
        """
        path = self.paths[index]
        runs = path.runs[path.ends.searchsorted(last_tokens, "right")]
        within = last_tokens // block_size - self.starts[runs] // block_size
        keys: Ints = self._first_key_of_runs(block_size)[runs] + within
        return keys

    def longest_matches(self, prompt_lengths: Ints, reusable_lengths: Ints) -> tuple[Ints, Ints]:
        """Return the longest prefix that each prompt shares with an earlier request, and that request or -1.

        Only the first `reusable_lengths` tokens of each earlier request count.
        """
        shared = np.zeros(len(prompt_lengths), dtype=np.int64)
        sources = np.full(len(prompt_lengths), -1)
        reached, reached_by = self.starts.copy(), np.zeros_like(self.starts)
        for index, path in enumerate(self.paths):
            before = reached[path.runs]
            if len(matched := np.flatnonzero(before > self.starts[path.runs])):
                last = matched[-1]
                shared[index] = min(before[last], path.ends[last], prompt_lengths[index])
                sources[index] = reached_by[path.runs[last]]
            now = np.minimum(path.ends, reusable_lengths[index])
            reached[path.runs] = np.maximum(before, now)
            reached_by[path.runs[now >= before]] = index
        return shared, sources
