"""Arranges a run's engine cores as pools of replicas, each behind its router."""

from dataclasses import dataclass
from random import Random

from ..hooks import has_applied
from ..protocol import PoolModel, Routing, RunRequest
from . import balancer, routers, scoring_routers
from .cores import SimulatedCore
from .plan import TrafficPlan
from .routers import Router, RouterSite

BALANCER_HOOK = "vLLM's balancer is driven"
ROUTERS: dict[Routing, type[Router]] = {
    "round_robin": Router,
    "least_loaded": routers.LeastLoadedRouter,
    "session": routers.SessionRouter,
    "prefix": routers.PrefixRouter,
    "random": routers.RandomRouter,
    "cache_aware": routers.CacheAwareRouter,
    "prefixaware": routers.PrefixAwareRouter,
    "llm_d": scoring_routers.ApproximateLlmDRouter,
    "llm_d_precise": scoring_routers.PreciseLlmDRouter,
    "dynamo": scoring_routers.DynamoRouter,
}


@dataclass(frozen=True)
class _Choice:
    """A router among cores, or among further choices such as the ranks of each replica."""

    router: Router
    targets: "list[SimulatedCore] | list[_Choice]"


class ReplicaPool:
    """Replicas with the same flags behind one router. A replica has a core for each data-parallel rank."""

    def __init__(
        self,
        replicas: list[list[SimulatedCore]],
        model: PoolModel,
        request: RunRequest,
        plan: TrafficPlan,
        rng: Random,
        draws: list[float],
    ) -> None:
        self.model = model
        self.cores = [core for ranks in replicas for core in ranks]

        def site(targets: list[list[SimulatedCore]]) -> RouterSite:
            blocks = model.capacity // request.block_size
            return RouterSite(plan, targets, request.router, request.block_size, blocks, rng, draws)

        def among_ranks(ranks: list[SimulatedCore]) -> _Choice:
            ranks_site = site([[core] for core in ranks])
            if len(ranks) == 1:
                return _Choice(Router(ranks_site), ranks)
            if request.rank_routing:
                return _Choice(ROUTERS[request.rank_routing](ranks_site), ranks)
            if has_applied(BALANCER_HOOK):
                return _Choice(balancer.Balancer(ranks_site, request.api_servers), ranks)
            return _Choice(routers.LeastLoadedRouter(ranks_site), ranks)

        kind = ROUTERS[request.routing]
        if len(replicas) == 1:
            self._first_choice = among_ranks(self.cores)
        elif kind.picks_ranks:
            self._first_choice = _Choice(kind(site([[core] for core in self.cores])), self.cores)
        else:
            self._first_choice = _Choice(kind(site(replicas)), list(map(among_ranks, replicas)))
        self._routes: dict[int, list[tuple[Router, int]]] = {}

    def lockstep_groups(self) -> list[list[SimulatedCore]]:
        """Return the cores in the groups that step together, as ranks do that share their experts."""
        size = self.model.lockstep_cores if self.model.speed.experts else 1
        return [self.cores[first : first + size] for first in range(0, len(self.cores), size)]

    def route(self, index: int, now: float) -> SimulatedCore:
        route = self._routes[index] = []
        chosen: _Choice | SimulatedCore = self._first_choice
        while isinstance(chosen, _Choice):
            route.append((chosen.router, chosen.router.route(index, now)))
            chosen = chosen.targets[route[-1][1]]
        return chosen

    def on_request_end(self, index: int) -> None:
        for router, target in self._routes.pop(index):
            router.on_request_end(index, target)
