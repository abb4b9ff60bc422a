"""Chooses how much of a log a CI job has time for: all of it, or a time window with a similar hit rate."""

import bisect
from dataclasses import dataclass

import numpy as np

from kvconform.estimates.estimate import IDEAL_BLOCK_SIZE
from kvconform.estimates.ideal import ideal_hits
from kvconform.onboarding.gate_time import ServingModel, run_seconds
from kvconform.onboarding.sample import ideal_hit_rate
from kvconform.traces.trace import Trace

_STARTS_TRIED = 100
# Time windows whose ideal hit rates are this close count as equally similar to the log.
_EQUAL_REUSE = 0.02


@dataclass(frozen=True)
class TimeWindow:
    """A consecutive range of a log's requests, of which the first `warmup` only warm the caches."""

    skip: int
    requests: int
    run_s: float = 0
    """The estimated time of one simulated run."""
    warmup: int = 0
    warmup_fills_caches: bool = True
    """Whether the caches are full by the end of the warm-up."""
    ideal_rates: tuple[float, float] = (0, 0)
    """The ideal hit rate of the whole time window, and of its requests after the warm-up."""


def choose_time_window(trace: Trace, serving: ServingModel, budget_s: float) -> TimeWindow:
    """Choose the requests that one simulated run can send within `budget_s`.

    Among the time windows whose ideal hit rate is nearest to the whole log's, this takes the busiest, because
    a loss may show only when the cache is under pressure.
    """
    fits = trace.fits(serving.max_model_len)
    prompts, outputs = (
        np.cumsum([0, *(lengths * fits)]) for lengths in (trace.input_lengths, trace.output_lengths)
    )

    def span_s(start: int, stop: int) -> float:
        return float(trace.arrivals[stop - 1] - trace.arrivals[start])

    def cost_s(start: int, stop: int) -> float:
        prompt, output = (int(tokens[stop] - tokens[start]) for tokens in (prompts, outputs))
        return run_seconds(serving, stop - start, prompt, output, span_s(start, stop))

    def stop_for(start: int) -> int:
        stops = range(start + 1, len(trace) + 1)
        return start + max(bisect.bisect_right(stops, budget_s, key=lambda stop: cost_s(start, stop)), 2)

    if stop_for(0) >= len(trace):
        return TimeWindow(0, len(trace), cost_s(0, len(trace)))
    starts = np.unique(np.linspace(0, len(trace) - 2, _STARTS_TRIED, dtype=int)).tolist()
    # A time window that reaches the end of the log is left out, because it is shorter than it could be.
    spans = [(start, stop) for start in starts if (stop := stop_for(start)) < len(trace)]
    windows = [_with_warmup(trace, start, stop, serving, cost_s(start, stop)) for start, stop in spans]
    target_rate = ideal_hit_rate(trace.select(np.flatnonzero(fits))) if fits.any() else 0

    def rate_error(window: TimeWindow) -> float:
        return max(abs(rate - target_rate) for rate in window.ideal_rates)

    def prompt_tokens_per_s(window: TimeWindow) -> float:
        start = window.skip
        stop = start + window.requests
        return float(prompts[stop] - prompts[start]) / span_s(start, stop) if span_s(start, stop) else 0

    smallest_error = min(map(rate_error, windows))
    return max(
        (window for window in windows if rate_error(window) <= smallest_error + _EQUAL_REUSE),
        key=prompt_tokens_per_s,
    )


def _with_warmup(trace: Trace, start: int, stop: int, serving: ServingModel, run_s: float) -> TimeWindow:
    """Return the time window from request `start` to request `stop`, with its warm-up.

    The warm-up lasts until the caches are full, and for at most half of the requests.
    """
    kept = start + np.flatnonzero(trace.fits(serving.max_model_len)[start:stop])
    if len(kept) < 2:
        return TimeWindow(start, stop - start, run_s)
    window_trace = trace.select(kept)
    hits = ideal_hits(window_trace, IDEAL_BLOCK_SIZE)
    cached_tokens = np.cumsum(window_trace.input_lengths - hits + window_trace.output_lengths)
    needed = int(cached_tokens.searchsorted(serving.cache_tokens)) + 1
    warmup = min(needed, len(kept) // 2)
    overall_rate, rate_after_warmup = (
        float(hits[first:].sum() / window_trace.input_lengths[first:].sum()) for first in (0, warmup)
    )
    return TimeWindow(start, stop - start, run_s, warmup, needed == warmup, (overall_rate, rate_after_warmup))
