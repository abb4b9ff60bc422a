"""Keeps the runs in which no cache filled up, since a larger cache would give the same results."""

import hashlib
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from kvconform.engines.plan import plan_arrays
from kvconform.layout import Layout
from kvconform.traces.trace import Trace
from kvconform.weightless import protocol
from kvconform.weightless.protocol import EngineTotals, RunRequest, RunResult


@dataclass(frozen=True)
class UnfilledRuns:
    """The unfilled runs of deployments that differ only in the size of their KV cache."""

    _runs: dict[bytes, tuple[int, RunResult]] = field(default_factory=dict)

    def keep(self, trace: Trace, layout: Layout, request: RunRequest, result: RunResult) -> None:
        """Keep a finished run, if none of its engines can have evicted."""
        # A KV connector, llm-d, and vLLM's load balancer for ranks may act on how full the cache is.
        if (
            layout.tiers
            or layout.ranks > 1
            or request.routing.startswith("llm_d")
            or result.prefill_requests
            or request.faults
        ):
            return
        if layout.num_blocks and all(_had_blocks_to_spare(engine, layout) for engine in result.engines):
            self._runs[_key(trace, layout, request)] = layout.num_blocks, result

    def find(self, trace: Trace, layout: Layout, request: RunRequest) -> RunResult | None:
        """Return the result that this run would have, if it is known from a smaller cache."""
        blocks, result = self._runs.get(_key(trace, layout, request), (0, None))
        if not (result and layout.num_blocks and layout.num_blocks > blocks):
            return None
        share = (blocks - 1) / (layout.num_blocks - 1)  # Block 0 is vLLM's null block.
        samples = [
            (time, usage * share, running, waiting) for time, usage, running, waiting in result.samples
        ]
        engines = [
            replace(engine, idle_cache_usage=(engine.idle_cache_usage or 0) * share)
            for engine in result.engines
        ]
        return replace(result, samples=samples, engines=engines)


def _had_blocks_to_spare(engine: EngineTotals, layout: Layout) -> bool:
    """Return whether an engine has neither evicted a block nor made a request wait for one."""
    if layout.is_plain_attention:
        return engine.may_evict_from_s is None
    # Other layouts reuse freed blocks at once. No request needs more blocks than the whole run has used.
    return 2 * engine.blocks_used < (layout.num_blocks or 0)


def _key(trace: Trace, layout: Layout, request: RunRequest) -> bytes:
    any_request = replace(request, pool=replace(request.pool, capacity=0))
    any_size = replace(layout, num_blocks=None, capacity_tokens=None), any_request
    digest = hashlib.sha256(protocol.encode(any_size))
    for array in plan_arrays(trace).values():
        digest.update(np.ascontiguousarray(array).data)
    return digest.digest()
