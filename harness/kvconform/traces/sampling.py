"""Sampling of whole sessions from a trace.

The start of a trace is not a fair sample, because the caches are still cold there.
"""

import numpy as np

from kvconform.support.seeded import RandomStream
from kvconform.traces.trace import Ints


def shuffled_session_positions(sessions: Ints, seed: int) -> Ints:
    """Return, for each request, the position of its session in a seeded shuffle of all sessions.

    A sample of N sessions is the requests whose position is below N.
    """
    names, inverse = np.unique(sessions, return_inverse=True)
    return np.argsort(np.argsort(RandomStream("sessions", seed).keys(len(names)), kind="stable"))[inverse]
