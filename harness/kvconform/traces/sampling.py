"""Whole sessions out of a trace. The start of a trace is no fair sample: its caches are still cold."""

import numpy as np

from kvconform.support.seeded import RandomStream
from kvconform.traces.trace import Ints


def session_places(sessions: Ints, seed: int) -> Ints:
    """For each request, its session's place in a seeded order. A sample of N is those under N."""
    names, inverse = np.unique(sessions, return_inverse=True)
    return np.argsort(np.argsort(RandomStream("sessions", seed).keys(len(names)), kind="stable"))[inverse]
