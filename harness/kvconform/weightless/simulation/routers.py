"""Routers that choose a replica or a rank (a "target") from the requests that they have sent and seen end.

docs/concepts/routers.md gives each rule and its source.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import ClassVar

from ..protocol import RouterSettings
from .cores import SimulatedCore
from .plan import SeenPrefixes, TrafficPlan

# The prefix router skips a target whose load is at least the mean load times the factor, plus the margin.
_OVERFULL_FACTOR, _OVERFULL_MARGIN = 1.25, 2
_PREFIXAWARE_CHUNK_TOKENS = 32  # production-stack matches chunks of 128 characters.


@dataclass(frozen=True)
class RouterSite:
    """What a router is given: the traffic, its settings, and the cores of each of its targets."""

    plan: TrafficPlan
    targets: Sequence[Sequence[SimulatedCore]]
    settings: RouterSettings
    block_size: int
    cache_blocks: int
    rng: Random
    draws: Sequence[float]
    """A random number for each request. Its choice is then the same whenever it is sent."""


class Router:
    """A round-robin router, and the base class of the other routers."""

    picks_ranks: ClassVar[bool] = False
    """Whether the router's targets are the data-parallel ranks of all replicas."""

    def __init__(self, site: RouterSite) -> None:
        self._site, self._plan, self._target_count = site, site.plan, len(site.targets)
        self._open_requests = [0] * self._target_count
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

    def _any_best(self, index: int, scores: Sequence[float]) -> int:
        """Return the target with the highest score. Ties are broken at random."""
        best = max(scores)
        tied = [target for target, score in enumerate(scores) if score == best]
        return tied[int(self._site.draws[index] * len(tied))]


class RandomRouter(Router):
    """A Kubernetes Service, for clients that open a connection for each request."""

    def _choose(self, index: int, now: float) -> int:
        return self._any_best(index, [0] * self._target_count)


class LeastLoadedRouter(Router):
    """A router that picks the target with the fewest open requests."""

    def _choose(self, index: int, now: float) -> int:
        return self._by_load()[0]


class SessionRouter(Router):
    """A router that sends all requests of a session to the same target."""

    def _choose(self, index: int, now: float) -> int:
        return self._plan.sessions[index] % self._target_count


class _RememberingRouter(Router):
    """The base of the routers that remember every prompt that they have sent, and hear of no eviction."""

    def __init__(self, site: RouterSite) -> None:
        super().__init__(site)
        self._sent = [SeenPrefixes(site.plan) for _ in site.targets]

    def route(self, index: int, now: float) -> int:
        target = super().route(index, now)
        self._sent[target].add(index, self._plan.prompts[index])
        return target

    def _matches(self, index: int) -> list[int]:
        return [min(sent.longest_match(index), self._plan.prompts[index]) for sent in self._sent]


class PrefixRouter(_RememberingRouter):
    """A router that picks the target to which it has sent the longest prefix of the prompt."""

    def _choose(self, index: int, now: float) -> int:
        load_limit = _OVERFULL_FACTOR * sum(self._open_requests) / self._target_count + _OVERFULL_MARGIN
        matches = {
            target: self._sent[target].longest_match(index)
            for target in self._by_load()
            if self._open_requests[target] < load_limit
        }
        target = max(matches, key=matches.__getitem__)
        # A match of less than half the prompt goes to the least loaded target instead. Otherwise a shared
        # system prompt would draw every session to the first target that had it.
        return next(iter(matches)) if 2 * matches[target] < self._plan.prompts[index] else target


class CacheAwareRouter(_RememberingRouter):
    """vllm-router's `cache_aware`: the least loaded of the best matches, if those are long enough."""

    def _choose(self, index: int, now: float) -> int:
        settings, loads = self._site.settings, self._open_requests
        fewest, most = min(loads), max(loads)
        is_imbalanced = (
            most - fewest > settings.balance_abs_threshold and most > settings.balance_rel_threshold * fewest
        )
        matches = self._matches(index)
        best = max(matches)
        follows_prefix = not is_imbalanced and best > settings.cache_threshold * self._plan.prompts[index]
        eligible = (target for target, match in enumerate(matches) if match == best or not follows_prefix)
        return min(eligible, key=loads.__getitem__)


class PrefixAwareRouter(_RememberingRouter):
    """production-stack's `prefixaware`: the longest match, however short it is and whatever the load."""

    def _choose(self, index: int, now: float) -> int:
        return self._any_best(index, [match // _PREFIXAWARE_CHUNK_TOKENS for match in self._matches(index)])
