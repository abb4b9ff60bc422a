"""Helpers for the models of cache tiers, which keep their chunks in least-recently-used order."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable

from kvconform.traces.trace import Trace

Chunks = OrderedDict[Hashable, None]
"""The keys of the chunks that a tier holds, with the next one to be evicted first."""


def count_leading_hits(held: Chunks, keys: list[Hashable]) -> int:
    """Return how many leading keys are held, since a lookup ends at the first missing key."""
    return sum(1 for _ in itertools.takewhile(held.__contains__, keys))


def touch_tail_to_head(held: Chunks, keys: list[Hashable]) -> None:
    """Mark a request's chunks as used from last to first, so that its first chunk is evicted last."""
    for key in reversed(keys):
        if key in held:
            held.move_to_end(key)


def output_keys(trace: Trace, index: int, chunk_size: int, unseen: int = 0) -> list[Hashable]:
    """Return keys for the chunks that end within a request's output, less its last `unseen` computed tokens.

    No lookup finds these chunks, but they use capacity. Equal prompts are assumed to have equal outputs.
    """
    length = int(trace.input_lengths[index])
    chunks = (length + int(trace.output_lengths[index]) - 1 - unseen) // chunk_size
    return [(int(trace.path(index)[-1]), length, chunk) for chunk in range(length // chunk_size, chunks)]
