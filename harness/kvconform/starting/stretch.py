"""As much of a log as a CI job has time for: all of it, or else its busiest unbroken stretch."""

import bisect
from dataclasses import dataclass

import numpy as np

from kvconform.estimates.estimate import IDEAL_BLOCK_SIZE
from kvconform.estimates.ideal import ideal_hits
from kvconform.traces.trace import Ints, Trace

# What a run takes of one CPU core, fitted to the loads of docs/benchmarks.md.
_OUTPUT_TOKEN_S, _PROMPT_TOKEN_S, _STEP_S = 45e-6, 0.6e-6, 200e-6
_STARTS_TRIED = 200


@dataclass(frozen=True)
class Serving:
    engines: int
    step_s: float
    """The shortest that a step takes."""
    users: int | None
    longest: int
    cache_tokens: int
    """Of all engines and their tiers."""


@dataclass(frozen=True)
class Stretch:
    skip: int
    requests: int
    warmup: int = 0
    fills_the_caches: bool = True
    """Whether the warm-up does."""


def stretch_of(trace: Trace, serving: Serving, budget_s: float) -> Stretch:
    """`budget_s` is for one run. The busiest, since a loss may show only where the cache is pressed."""
    fits = trace.fits(serving.longest)
    prompts, outputs = (
        np.cumsum([0, *(lengths * fits)]) for lengths in (trace.input_lengths, trace.output_lengths)
    )

    def span_s(start: int, stop: int) -> float:
        return float(trace.arrivals[stop - 1] - trace.arrivals[start])

    def cost_s(start: int, stop: int) -> float:
        output = int(outputs[stop] - outputs[start])
        steps = serving.engines * (
            output / serving.users if serving.users else span_s(start, stop) / serving.step_s
        )
        prompt = int(prompts[stop] - prompts[start])
        return _OUTPUT_TOKEN_S * output + _PROMPT_TOKEN_S * prompt + _STEP_S * min(steps, output)

    def stop_for(start: int) -> int:
        stops = range(start + 1, len(trace) + 1)
        return start + max(bisect.bisect_right(stops, budget_s, key=lambda stop: cost_s(start, stop)), 2)

    if stop_for(0) >= len(trace):
        return Stretch(0, len(trace))
    starts = np.unique(np.linspace(0, len(trace) - 2, _STARTS_TRIED, dtype=int)).tolist()
    # One that runs into the log's end is shorter than it could be.
    spans = [(start, stop) for start in starts if (stop := stop_for(start)) < len(trace)]
    start, stop = max(
        spans, key=lambda span: (prompts[span[1]] - prompts[span[0]]) / span_s(*span) if span_s(*span) else 0
    )
    return _with_warmup(trace, start, stop, start + np.flatnonzero(fits[start:stop]), serving.cache_tokens)


def _with_warmup(trace: Trace, start: int, stop: int, kept: Ints, cache_tokens: int) -> Stretch:
    """Until the caches are full, and at most half of the stretch."""
    if len(kept) < 2:
        return Stretch(start, stop - start)
    part = trace.select(kept)
    written = np.cumsum(part.input_lengths - ideal_hits(part, IDEAL_BLOCK_SIZE) + part.output_lengths)
    needed = int(written.searchsorted(cache_tokens)) + 1
    return Stretch(start, stop - start, min(needed, len(kept) // 2), needed <= len(kept) // 2)
