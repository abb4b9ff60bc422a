"""Picks a small sample of a trace that has about the same hit rate as the whole trace."""

from dataclasses import dataclass

import numpy as np

from kvconform.estimates.estimate import IDEAL_BLOCK_SIZE
from kvconform.estimates.ideal import ideal_hits
from kvconform.support.documents import Document
from kvconform.traces.sampling import shuffled_session_positions
from kvconform.traces.trace import Trace

MAX_SAMPLE_REQUESTS = 400
_SEEDS = 40


@dataclass(frozen=True)
class TraceSample:
    """A sample of a trace, with the `window` key that selects it in a case file."""

    window: Document
    trace: Trace


def ideal_hit_rate(trace: Trace) -> float:
    """Return the share of a trace's prompt tokens that hit in a cache which never evicts."""
    return float(ideal_hits(trace, IDEAL_BLOCK_SIZE).sum() / trace.input_lengths.sum())


def fair_sample(trace: Trace, max_requests: int, max_model_len: int) -> TraceSample:
    """Return a sample of whole sessions, with at most `max_requests` that fit in `max_model_len`.

    It tries several seeds, and takes the sample whose ideal hit rate is nearest to the whole trace's.
    """
    fits = trace.fits(max_model_len)
    if len(trace) <= max_requests or not fits.any():
        return TraceSample({}, trace.select(np.flatnonzero(fits)) if fits.any() else trace)
    samples = []
    for seed in range(_SEEDS):
        session_ranks = shuffled_session_positions(trace.sessions, seed)
        sessions = int(np.bincount(session_ranks, fits).cumsum().searchsorted(max_requests, "right"))
        kept = np.flatnonzero((session_ranks < sessions) & fits)
        if len(kept):
            samples.append(TraceSample({"sessions": sessions, "seed": seed}, trace.select(kept)))
    if not samples:  # Every session has more requests than a sample may have.
        return TraceSample({"requests": max_requests}, trace.select(np.flatnonzero(fits)[:max_requests]))
    target_rate = ideal_hit_rate(trace)
    return min(samples, key=lambda sample: abs(ideal_hit_rate(sample.trace) - target_rate))


def scaled_cache_tokens(cache_tokens: int, trace: Trace, sample: Trace) -> int:
    """Scale a cache size by the sample's share of the trace's distinct blocks.

    A block of the sample is then evicted about as soon as it is in the whole trace.
    """
    return cache_tokens * sample.node_count // trace.node_count
