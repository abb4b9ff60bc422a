"""Estimates the hits of vLLM's prefix cache with full attention, for sequential requests.

docs/concepts/cache-models.md states the rules.
"""

from collections import deque

import numpy as np

from kvconform.errors import InputError
from kvconform.estimates.ideal import shared_tokens
from kvconform.releases import VllmRules
from kvconform.support.progress import progress
from kvconform.traces.trace import Ints, Trace


def blocks_held(trace: Trace, block_size: int) -> Ints:
    """Return how many blocks each request holds. Its last output token is never fed back, so it has no KV."""
    return -(-(trace.input_lengths + trace.output_lengths - 1) // block_size)


def vllm_hits(trace: Trace, block_size: int, num_blocks: int | None, rules: VllmRules) -> Ints:
    """Return each request's `cached_tokens`. `num_blocks` is as vLLM counts it, or None if unbounded."""
    # The last prompt token is always computed, since its logits are needed.
    reusable = (trace.input_lengths - 1) // block_size
    held = blocks_held(trace, block_size)
    if num_blocks is None or held.sum() < num_blocks:
        without_eviction: Ints = np.minimum(shared_tokens(trace, with_replies=True) // block_size, reusable)
        return without_eviction * block_size
    if held.max() >= num_blocks:
        index = int(np.argmax(held >= num_blocks))
        raise InputError(
            f"request {index} needs {held[index]} blocks of {block_size}, but {num_blocks} blocks leave only "
            f"{num_blocks - 1} usable. This trace needs at least {held.max() + 1}."
        )
    has_unhashed = (trace.input_lengths + trace.output_lengths - 1) % block_size != 0
    to_front = has_unhashed & rules.frees_unhashed_to_front
    queue = _FreeQueue(num_blocks - 1, trace.key_count(block_size), int(held.sum()))
    hits = [
        queue.serve(
            trace.block_keys(index, block_size, with_reply=True),
            int(reusable[index]),
            int(held[index]),
            int(to_front[index]),
        )
        for index in progress(range(len(trace)), "estimating")
    ]
    return np.array(hits, dtype=np.int64) * block_size


class _FreeQueue:
    """The free queue as a tape, so that a request costs a few array operations and none for each block.

    Freed blocks are written at `back` and taken at `front`, and a hit leaves a hole. A key is cached
    while its position is not behind `front`. Blocks at the very front that hold nothing are just a count.
    """

    def __init__(self, usable: int, key_count: int, tape_length: int) -> None:
        self.empty = usable
        self.front = self.back = 1
        self.holes = np.zeros(tape_length + 1, dtype=np.bool_)
        self.position = np.zeros(key_count, dtype=np.min_scalar_type(tape_length + 1))
        # One key can be in several blocks. `position` has the oldest, which is the one a lookup takes.
        self.copies: dict[int, deque[int]] = {}
        self.has_copies = np.zeros(key_count, dtype=np.bool_)

    def serve(self, keys: Ints, reusable: int, held: int, to_front: int) -> int:
        """Run one request that holds `held` blocks, and return its hit in blocks.

        At most `reusable` blocks can hit. `to_front` blocks are freed to the front of the queue.
        """
        positions = self._positions(keys[:reusable])
        missing = positions < self.front
        hit = int(missing.argmax()) if missing.any() else reusable
        self.holes[positions[:hit]] = True
        self._take(held - hit)

        self.empty += to_front
        self.back += held - to_front
        freed_at = self.back - 1 - np.arange(len(keys))  # The tail is freed first, so it is evicted first.
        duplicate = np.zeros(len(keys), dtype=np.bool_)
        duplicate[hit:] = self._positions(keys[hit:]) >= self.front
        if duplicate.any():
            for key, position in zip(keys[duplicate].tolist(), freed_at[duplicate].tolist(), strict=True):
                self.copies.setdefault(key, deque()).append(position)
            self.has_copies[keys[duplicate]] = True
            keys, freed_at = keys[~duplicate], freed_at[~duplicate]
        self.position[keys] = freed_at
        return hit

    def _positions(self, keys: Ints) -> Ints:
        """Return each key's position on the tape, moving on to a newer copy where the oldest was evicted."""
        for key in keys[self.has_copies[keys]].tolist():
            copies = self.copies[key]
            while copies and self.position[key] < self.front:
                self.position[key] = copies.popleft()
            if not copies:
                del self.copies[key]
                self.has_copies[key] = False
        return self.position[keys].astype(np.int64)

    def _take(self, count: int) -> None:
        """Take `count` blocks from the front of the queue, skipping holes."""
        from_empty = min(count, self.empty)
        self.empty -= from_empty
        count -= from_empty
        window = 2 * count
        while count:
            blocks = np.flatnonzero(~self.holes[self.front : self.front + window])[:count]
            count -= len(blocks)
            self.front += window if count else int(blocks[-1]) + 1
            window *= 2
