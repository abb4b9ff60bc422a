"""Measures what a simulated load asked of its engines, and whether they kept up with it."""

import numpy as np

from kvconform.engines.simulator import SimulatedRun
from kvconform.traces.trace import Trace
from kvconform.weightless.protocol import RequestResult

_PARTS = 10
# At the end of a run with a growing queue, the queue and TTFT exceed their usual values by this factor, and
# by these amounts.
_GROWTH_FACTOR, _MIN_GROWTH_REQUESTS, _MIN_GROWTH_S = 1.5, 8, 0.5


def users_that_ran(run: SimulatedRun, trace: Trace) -> int | None:
    """Return how many of `load.users` had a session to send after the warm-up. None without `load.users`."""
    if not run.request.users:
        return None
    requests = run.result.requests
    start_s = requests[run.request.warmup].sent_s
    sessions = trace.sessions.tolist()
    last_turns = {session: index for index, session in enumerate(sessions)}
    started = {sessions[request.index] for request in requests}
    finished_early = {
        sessions[request.index]
        for request in requests[: run.request.warmup]
        if request.index == last_turns[sessions[request.index]] and (request.end_s or 0) <= start_s
    }
    return min(run.request.users, len(started - finished_early))


def offered_rate(run: SimulatedRun, trace: Trace) -> float | None:
    """Return the requests per second that were due after the warm-up.

    There is no such rate with `load.users`, who wait for their replies, or if all requests are due at once.
    """
    request = run.request
    if request.users:
        return None
    counted = run.result.requests[request.warmup :]
    if request.think_s is None:
        # A turn that waited for a slow reply was sent late, and still counts at the time that it was due.
        due_s = trace.arrivals[request.warmup : request.warmup + len(counted)] / request.speedup
    else:
        due_s = np.array([result.sent_s for result in counted])
    span_s = float(np.ptp(due_s))
    return len(counted) / span_s if span_s else None


def ends_with_a_growing_queue(requests: list[RequestResult]) -> bool:
    """Return whether the queue was at its longest as the last requests came, and no longer drained.

    The queue is the requests that have no first token yet. TTFT must have risen with it, because a higher
    arrival rate alone also puts more requests there.
    """
    if len(requests) < _PARTS:
        return False
    sent_s = np.array([request.sent_s for request in requests])
    served_s = np.array([request.first_token_s or request.end_s for request in requests])
    queue = np.arange(len(requests)) - np.sort(served_s).searchsorted(sent_s, "right")

    def has_grown(values: np.ndarray, min_growth: float) -> bool:
        *earlier, last = (float(np.median(part)) for part in np.array_split(values, _PARTS))
        usual = float(np.median(earlier))
        return last > max(*earlier, _GROWTH_FACTOR * usual, usual + min_growth)

    never_drained = bool(np.array_split(queue, _PARTS)[-1].min() > np.median(queue))
    return (
        never_drained
        and has_grown(queue, _MIN_GROWTH_REQUESTS)
        and has_grown(served_s - sent_s, _MIN_GROWTH_S)
    )
