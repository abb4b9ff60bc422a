"""As much of a log as a CI job has time for: all of it, or else a time window that reuses as much."""

import bisect
from dataclasses import dataclass

import numpy as np

from kvconform.estimates.estimate import IDEAL_BLOCK_SIZE
from kvconform.estimates.ideal import ideal_hits
from kvconform.onboarding.sample import ideal_rate
from kvconform.traces.trace import Trace

# What a run takes of one CPU core, fitted to the loads of docs/reference/benchmarks.md.
_OUTPUT_TOKEN_S, _PROMPT_TOKEN_S, _STEP_S = 45e-6, 0.6e-6, 200e-6
_STARTS_TRIED = 100
_EQUAL_REUSE = 0.02  # windows whose ideal hit rates are this close count as equally like the log


@dataclass(frozen=True)
class ServingModel:
    engines: int
    step_s: float
    """The shortest that a step takes."""
    users: int | None
    longest: int
    cache_tokens: int
    """Of all engines and their tiers."""


@dataclass(frozen=True)
class TimeWindow:
    skip: int
    requests: int
    warmup: int = 0
    fills_the_caches: bool = True
    """Whether the warm-up does."""
    ideal_rates: tuple[float, float] = (0, 0)
    """The ideal hit rate of the window, and that of its requests after the warm-up."""


def stretch_of(trace: Trace, serving: ServingModel, budget_s: float) -> TimeWindow:
    """Choose the requests that one run can send within `budget_s`.

    Of the windows whose reuse is most like the whole log's, it takes the busiest, since a loss may show only
    where the cache is under pressure.
    """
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
        return TimeWindow(0, len(trace))
    starts = np.unique(np.linspace(0, len(trace) - 2, _STARTS_TRIED, dtype=int)).tolist()
    # One that runs into the log's end is shorter than it could be.
    spans = [(start, stop) for start in starts if (stop := stop_for(start)) < len(trace)]
    windows = [_with_warmup(trace, start, stop, serving) for start, stop in spans]
    wanted = ideal_rate(trace.select(np.flatnonzero(fits))) if fits.any() else 0

    def unlikeness(window: TimeWindow) -> float:
        return max(abs(rate - wanted) for rate in window.ideal_rates)

    def prompt_tokens_per_s(window: TimeWindow) -> float:
        start, stop = window.skip, window.skip + window.requests
        return float(prompts[stop] - prompts[start]) / span_s(start, stop) if span_s(start, stop) else 0

    least = min(map(unlikeness, windows))
    return max((one for one in windows if unlikeness(one) <= least + _EQUAL_REUSE), key=prompt_tokens_per_s)


def _with_warmup(trace: Trace, start: int, stop: int, serving: ServingModel) -> TimeWindow:
    """The warm-up lasts until the caches are full, and for at most half of the window."""
    kept = start + np.flatnonzero(trace.fits(serving.longest)[start:stop])
    if len(kept) < 2:
        return TimeWindow(start, stop - start)
    part = trace.select(kept)
    hits = ideal_hits(part, IDEAL_BLOCK_SIZE)
    written = np.cumsum(part.input_lengths - hits + part.output_lengths)
    needed = int(written.searchsorted(serving.cache_tokens)) + 1
    warmup = min(needed, len(kept) // 2)
    whole, counted = (float(hits[first:].sum() / part.input_lengths[first:].sum()) for first in (0, warmup))
    return TimeWindow(start, stop - start, warmup, needed == warmup, (whole, counted))
