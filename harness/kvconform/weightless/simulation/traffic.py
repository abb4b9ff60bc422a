"""Decides when each request of a simulated load is sent."""

from collections import deque
from random import Random

from ..protocol import RunRequest
from .plan import TrafficPlan

_MAX_DELAY_S = 0.05
DueRequest = tuple[float, int]
"""The time at which a request is to be sent, and the request's index."""


class Traffic:
    """The send times of a plan's requests, from a fixed number of users or from the trace's arrival times."""

    def __init__(self, plan: TrafficPlan, request: RunRequest, noise: Random | None) -> None:
        self._plan = plan
        self._users, self._think_s = request.users, request.think_s
        first = min(plan.arrivals)
        self._times = [(arrival - first) / request.speedup for arrival in plan.arrivals]
        self._delays = [noise.random() * _MAX_DELAY_S if noise else 0 for _ in plan.arrivals]
        self._next_turns: dict[int, int] = {}
        self._unstarted: deque[int] = deque()
        self.series = list(range(len(plan.sessions)))
        """For each request, the first of the series of requests in which each waits for the one before."""
        latest_by_session: dict[int, int] = {}
        for index, session in enumerate(plan.sessions):
            previous = latest_by_session.get(session)
            if previous is not None and self._must_wait_for(previous):
                self._next_turns[previous] = index
                self.series[index] = self.series[previous]
            else:
                self._unstarted.append(index)
            latest_by_session[session] = index

    def _must_wait_for(self, previous: int) -> bool:
        """Return whether a session's next request must wait until the request `previous` has ended.

        Even at the trace's arrival times, a prompt cannot contain a reply that has not ended yet.
        """
        return bool(self._users or self._think_s is not None or self._plan.replies[previous])

    def initial_requests(self) -> list[DueRequest]:
        """Return the requests that can be scheduled before any request has ended."""
        count = min(self._users or len(self._unstarted), len(self._unstarted))
        firsts = [self._unstarted.popleft() for _ in range(count)]
        return [self._with_delay(0 if self._users else self._times[index], index) for index in firsts]

    def next_after(self, index: int, ended_at: float) -> DueRequest | None:
        """Return the request that becomes due when the request `index` ends, if there is one."""
        if (next_turn := self._next_turns.get(index)) is None:
            return self._with_delay(ended_at, self._unstarted.popleft()) if self._unstarted else None
        if self._think_s is not None:
            return self._with_delay(ended_at + self._think_s, next_turn)
        if self._users:
            return self._with_delay(ended_at + max(self._times[next_turn] - self._times[index], 0), next_turn)
        return self._with_delay(max(ended_at, self._times[next_turn]), next_turn)

    def _with_delay(self, time: float, index: int) -> DueRequest:
        return time + self._delays[index], index
