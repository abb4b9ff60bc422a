"""vLLM's own CPU tier, for requests sent one at a time. docs/cache-models.md states the rules."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable

import numpy as np

from kvconform.errors import InputError
from kvconform.estimates.lru import Chunks, held_in_a_row, output_keys, touch_tail_to_head
from kvconform.estimates.releases import offload_rules
from kvconform.support.documents import Count, Stored
from kvconform.support.progress import progress
from kvconform.traces.trace import Ints, Trace


class OffloadLayout(Stored, frozen=True, tag="offload", tag_field="kind"):
    version: str
    """Of vLLM."""
    chunk_size: Count
    """One of vLLM's blocks."""
    num_chunks: Count

    def hits(self, trace: Trace, local: Ints) -> Ints:
        """Where each hit ends, once this tier has extended that of vLLM's own cache."""
        rules, size = offload_rules(self.version), self.chunk_size
        assert rules
        self._refuse_oversized(trace)
        held: Chunks = OrderedDict()
        hits = []
        for index in progress(range(len(trace)), "estimating"):
            keys, own = trace.block_keys(index, size).tolist(), int(local[index]) // size
            hit = own + held_in_a_row(held, keys[own:])
            hits.append(hit)
            has_loaded = hit > own
            used = keys[own:] if has_loaded and not rules.refreshes_the_head else keys
            touch_tail_to_head(held, used)
            self._store(held, keys[hit:] if has_loaded else keys, used)
            if rules.stores_output:
                # The scheduler runs a step ahead, so it never sees the last token that is computed.
                for key in output_keys(trace, index, size, unseen=1):
                    keys.append(key)
                    self._store(held, [key], keys)
        return np.array(hits, dtype=np.int64) * size

    def _store(self, held: Chunks, offered: list[Hashable], used: list[Hashable]) -> None:
        if new := [key for key in offered if key not in held]:
            protected, excess = set(offered), max(len(held) + len(new) - self.num_chunks, 0)
            for key in list(itertools.islice((key for key in held if key not in protected), excess)):
                del held[key]
            held.update(dict.fromkeys(new))
            touch_tail_to_head(held, used)

    def _refuse_oversized(self, trace: Trace) -> None:
        lengths = trace.input_lengths + trace.output_lengths
        if lengths.max() // self.chunk_size > self.num_chunks:
            raise InputError(
                f"request {lengths.argmax()} has {lengths.max()} tokens, and the CPU tier holds only "
                f"{self.num_chunks * self.chunk_size}. Give the tier room for its longest request."
            )
