"""Which of several places gets a request. A router knows only what it has sent, and what has ended."""

from .plan import SeenPrefixes, TrafficPlan

# The router by prefix passes over a place that has this many times the mean load, and this many more.
_OVERFULL_FACTOR, _OVERFULL_MARGIN = 1.25, 2


class Router:
    """Round robin."""

    def __init__(self, plan: TrafficPlan, places: int) -> None:
        self._plan, self._places = plan, places
        self._open = [0] * places
        self._next = 0

    def route(self, index: int, now: float) -> int:
        place = self._choose(index, now)
        self._open[place] += 1
        self._next = (place + 1) % self._places
        return place

    def ended(self, index: int, place: int) -> None:
        self._open[place] -= 1

    def _choose(self, index: int, now: float) -> int:
        return self._next

    def _by_load(self) -> list[int]:
        """Equal ones take turns."""
        in_turn = [*range(self._next, self._places), *range(self._next)]
        return sorted(in_turn, key=self._open.__getitem__)


class LeastLoadedRouter(Router):
    def _choose(self, index: int, now: float) -> int:
        return self._by_load()[0]


class SessionRouter(Router):
    def _choose(self, index: int, now: float) -> int:
        return self._plan.sessions[index] % self._places


class PrefixRouter(Router):
    def __init__(self, plan: TrafficPlan, places: int) -> None:
        super().__init__(plan, places)
        self._sent = [SeenPrefixes(plan) for _ in range(places)]

    def _choose(self, index: int, now: float) -> int:
        most = _OVERFULL_FACTOR * sum(self._open) / self._places + _OVERFULL_MARGIN
        matches = {
            place: self._sent[place].longest(index) for place in self._by_load() if self._open[place] < most
        }
        place, prompt = max(matches, key=matches.__getitem__), self._plan.prompts[index]
        # Else a system prompt would draw every session to the first place that had it.
        place = place if 2 * matches[place] >= prompt else next(iter(matches))
        self._sent[place].add(index, prompt)
        return place


ROUTERS = {
    "round_robin": Router,
    "least_loaded": LeastLoadedRouter,
    "session": SessionRouter,
    "prefix": PrefixRouter,
}
