"""What the tiers' models share: chunks in the order of their last use."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable

from kvconform.traces.trace import Trace

Chunks = OrderedDict[Hashable, None]
"""What is held, next to be evicted first."""


def held_in_a_row(held: Chunks, keys: list[Hashable]) -> int:
    """A lookup ends at the first key that is missing."""
    return sum(1 for _ in itertools.takewhile(held.__contains__, keys))


def touch_tail_to_head(held: Chunks, keys: list[Hashable]) -> None:
    for key in reversed(keys):
        if key in held:
            held.move_to_end(key)


def output_keys(trace: Trace, index: int, chunk_size: int, unseen: int = 0) -> list[Hashable]:
    """The chunks that end within a request's output, but for its last `unseen` computed tokens.

    No lookup finds them, but they take room. Equal prompts are taken to have equal outputs.
    """
    length = int(trace.input_lengths[index])
    chunks = (length + int(trace.output_lengths[index]) - 1 - unseen) // chunk_size
    return [(int(trace.path(index)[-1]), length, chunk) for chunk in range(length // chunk_size, chunks)]
