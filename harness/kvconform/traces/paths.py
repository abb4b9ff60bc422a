"""Sharing to the token, without a number for each token.

A run is the part of a sequence that was new when it came. Each sequence is a few starts of runs, end to end.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Symbols = NDArray[np.integer]


@dataclass(frozen=True, slots=True)
class TokenPath:
    runs: Ints
    ends: Ints
    """The position at which the sequence leaves each run."""


class TokenTree:
    """A radix tree that stores only the runs."""

    def __init__(self) -> None:
        self._forks: dict[tuple[int, int, int], int] = {}
        self._roots: dict[Hashable, int] = {}
        self._contents: list[Symbols] = []
        self.starts: list[int] = []

    @property
    def stops(self) -> list[int]:
        return [start + len(content) for start, content in zip(self.starts, self._contents, strict=True)]

    def add(self, sequence: Symbols, root: Hashable = None) -> TokenPath:
        """Sequences under different roots share nothing."""
        runs, ends = [], []
        run, length = -1 - self._roots.setdefault(root, len(self._roots)), 0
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
    """Each request's prompt and, where the source has it, its reply."""

    paths: list[TokenPath]
    starts: Ints
    stops: Ints
    """Of each run."""
    replies: Ints
    """Each request's tokens of known reply."""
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
        return int(self._first_key_of_runs(block_size)[-1])

    def keys(self, index: int, last_tokens: Ints, block_size: int) -> Ints:
        """An id for each block that ends with one of these tokens: equal exactly when the prefixes are."""
        path = self.paths[index]
        runs = path.runs[path.ends.searchsorted(last_tokens, "right")]
        within = last_tokens // block_size - self.starts[runs] // block_size
        keys: Ints = self._first_key_of_runs(block_size)[runs] + within
        return keys

    def shared(self, prompts: Ints, leaves: Ints) -> Ints:
        """Each prompt's longest prefix within the first `leaves` tokens of an earlier request."""
        shared, reached = np.zeros(len(prompts), dtype=np.int64), np.zeros_like(self.starts)
        for index, path in enumerate(self.paths):
            found = np.minimum(reached[path.runs], path.ends)
            shared[index] = min(found[found > self.starts[path.runs]].max(initial=0), prompts[index])
            reached[path.runs] = np.maximum(reached[path.runs], np.minimum(path.ends, leaves[index]))
        return shared
