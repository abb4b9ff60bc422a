"""When each request is sent."""

from collections import deque
from random import Random

from ..protocol import RunRequest
from .plan import TrafficPlan

_MOST_DELAY_S = 0.05
Due = tuple[float, int]


class Traffic:
    def __init__(self, plan: TrafficPlan, request: RunRequest, noise: Random | None) -> None:
        self._plan, self._users, self._think_s = plan, request.users, request.think_s
        first = min(plan.arrivals)
        self._times = [(arrival - first) / request.speedup for arrival in plan.arrivals]
        self._delays = [noise.random() * _MOST_DELAY_S if noise else 0 for _ in plan.arrivals]
        self._followers: dict[int, int] = {}
        self._unstarted: deque[int] = deque()
        latest: dict[int, int] = {}
        for index, session in enumerate(plan.sessions):
            before = latest.get(session)
            if before is not None and self._must_wait_for(before):
                self._followers[before] = index
            else:
                self._unstarted.append(index)
            latest[session] = index

    def _must_wait_for(self, before: int) -> bool:
        """Even at a trace's own times, no prompt can hold a reply that has yet to end."""
        return bool(self._users or self._think_s is not None or self._plan.replies[before])

    def at_first(self) -> list[Due]:
        count = min(self._users or len(self._unstarted), len(self._unstarted))
        firsts = [self._unstarted.popleft() for _ in range(count)]
        return [self._due(0 if self._users else self._times[index], index) for index in firsts]

    def after(self, index: int, ended_at: float) -> Due | None:
        if (follower := self._followers.get(index)) is None:
            return self._due(ended_at, self._unstarted.popleft()) if self._unstarted else None
        if self._think_s is not None:
            return self._due(ended_at + self._think_s, follower)
        if self._users:
            return self._due(ended_at + max(self._times[follower] - self._times[index], 0), follower)
        return self._due(max(ended_at, self._times[follower]), follower)

    def _due(self, time: float, index: int) -> Due:
        return time + self._delays[index], index
