"""A case that is small, and still hits as its whole trace does."""

from dataclasses import dataclass

import numpy as np

from kvconform.estimates.estimate import IDEAL_BLOCK_SIZE
from kvconform.estimates.ideal import ideal_hits
from kvconform.support.documents import Document
from kvconform.traces.sampling import session_places
from kvconform.traces.trace import Trace

MOST_REQUESTS = 400
_SEEDS = 40


@dataclass(frozen=True)
class TraceSample:
    window: Document
    trace: Trace


def ideal_rate(trace: Trace) -> float:
    return float(ideal_hits(trace, IDEAL_BLOCK_SIZE).sum() / trace.input_lengths.sum())


def fair_sample(trace: Trace, most_requests: int, longest: int) -> TraceSample:
    """Of several seeded samples of whole sessions, that whose ideal hit rate is nearest the trace's."""
    fits = trace.fits(longest)
    if len(trace) <= most_requests or not fits.any():
        return TraceSample({}, trace.select(np.flatnonzero(fits)) if fits.any() else trace)
    samples = []
    for seed in range(_SEEDS):
        places = session_places(trace.sessions, seed)
        sessions = int(np.bincount(places, fits).cumsum().searchsorted(most_requests, "right"))
        if len(kept := np.flatnonzero((places < sessions) & fits)):
            samples.append(TraceSample({"sessions": sessions, "seed": seed}, trace.select(kept)))
    if not samples:  # every session is longer than a sample may be
        return TraceSample({"requests": most_requests}, trace.select(np.flatnonzero(fits)[:most_requests]))
    wanted = ideal_rate(trace)
    return min(samples, key=lambda sample: abs(ideal_rate(sample.trace) - wanted))


def scaled_cache_tokens(cache_tokens: int, trace: Trace, sample: Trace) -> int:
    """By the sample's share of the distinct blocks, so that each is evicted about as soon."""
    return cache_tokens * sample.node_count // trace.node_count
