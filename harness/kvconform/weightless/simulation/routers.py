"""Routers that choose a replica or a rank (a "target") for each request.

A router knows only which requests it has sent, and which of them have ended.
"""

from .plan import SeenPrefixes, TrafficPlan

# The prefix router skips a target whose load is at least the mean load times the factor, plus the margin.
_OVERFULL_FACTOR, _OVERFULL_MARGIN = 1.25, 2


class Router:
    """A round-robin router, and the base class of the other routers."""

    def __init__(self, plan: TrafficPlan, target_count: int) -> None:
        self._plan, self._target_count = plan, target_count
        self._open_requests = [0] * target_count
        self._next = 0

    def route(self, index: int, now: float) -> int:
        """Return the target for the request `index`, and count the request as open there."""
        target = self._choose(index, now)
        self._open_requests[target] += 1
        self._next = (target + 1) % self._target_count
        return target

    def on_request_end(self, index: int, target: int) -> None:
        self._open_requests[target] -= 1

    def _choose(self, index: int, now: float) -> int:
        return self._next

    def _by_load(self) -> list[int]:
        """Return the targets from least to most loaded. Ties are in round-robin order."""
        rotation = [*range(self._next, self._target_count), *range(self._next)]
        return sorted(rotation, key=self._open_requests.__getitem__)


class LeastLoadedRouter(Router):
    """A router that picks the target with the fewest open requests."""

    def _choose(self, index: int, now: float) -> int:
        return self._by_load()[0]


class SessionRouter(Router):
    """A router that sends all requests of a session to the same target."""

    def _choose(self, index: int, now: float) -> int:
        return self._plan.sessions[index] % self._target_count


class PrefixRouter(Router):
    """A router that picks the target to which it has sent the longest prefix of the prompt."""

    def __init__(self, plan: TrafficPlan, target_count: int) -> None:
        super().__init__(plan, target_count)
        self._sent = [SeenPrefixes(plan) for _ in range(target_count)]

    def _choose(self, index: int, now: float) -> int:
        load_limit = _OVERFULL_FACTOR * sum(self._open_requests) / self._target_count + _OVERFULL_MARGIN
        matches = {
            target: self._sent[target].longest_match(index)
            for target in self._by_load()
            if self._open_requests[target] < load_limit
        }
        target = max(matches, key=matches.__getitem__)
        prompt_tokens = self._plan.prompts[index]
        # A match of less than half the prompt goes to the least loaded target instead. Otherwise a shared
        # system prompt would draw every session to the first target that had it.
        if 2 * matches[target] < prompt_tokens:
            target = next(iter(matches))
        self._sent[target].add(index, prompt_tokens)
        return target


ROUTERS = {
    "round_robin": Router,
    "least_loaded": LeastLoadedRouter,
    "session": SessionRouter,
    "prefix": PrefixRouter,
}
