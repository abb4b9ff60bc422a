"""Reduces each request to what a cache sees: its prompt and output lengths, and a name for each block."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from kvconform.layout import Layout
from kvconform.traces.trace import Trace


@dataclass(frozen=True)
class CacheRequest:
    """One request's prompt and output lengths in tokens, and the names of its blocks."""

    prompt: int
    output: int
    names: Mapping[int, Sequence[Hashable]]
    """The names of the full blocks of prompt and output, by block size. Equal names mean equal prefixes."""


def requests_of(trace: Trace, layout: Layout) -> Iterator[CacheRequest]:
    ahead = layout.speculation.hashed_ahead if layout.speculation else 0
    sizes = {group.block_size for group in layout.groups}
    for index, (prompt, output) in enumerate(trace.token_counts):
        yield CacheRequest(prompt, output, {size: _names(trace, index, size, ahead) for size in sizes})


def _names(trace: Trace, index: int, block_size: int, ahead: int) -> list[Hashable]:
    """Return the names of a request's full blocks. Each also covers the `ahead` tokens after its block.

    Where the trace does not know the outputs, equal prompts are assumed to have equal outputs.
    """
    prompt, output = int(trace.input_lengths[index]), int(trace.output_lengths[index])
    known = prompt + (int(trace.tokens.replies[index]) if trace.tokens else 0)
    last_tokens = np.arange(block_size - 1 + ahead, prompt + output, block_size)
    *named, whole = trace.prefix_ids(index, np.append(last_tokens[last_tokens < known], known - 1)).tolist()
    return [*named, *((whole, place) for place in last_tokens[len(named) :].tolist())]
