"""vLLM's own choice of a data-parallel rank. We stand in for the sockets and the coordinator around it."""

from contextlib import suppress
from random import Random
from types import SimpleNamespace
from typing import Any
from unittest import mock

from .. import releases
from .cores import SimulatedCore
from .plan import TrafficPlan
from .routers import Router

_PUBLISH_EVERY_S = 0.1


class Balancer(Router):
    """Each API server has a balancer of its own, and a connection falls to one of them by chance."""

    def __init__(
        self, plan: TrafficPlan, cores: list[SimulatedCore], api_servers: int, chance: Random
    ) -> None:
        super().__init__(plan, len(cores))
        self._cores, self._chance = cores, chance
        self._clients = [new_client(len(cores), api_servers, number) for number in range(api_servers)]
        self._client_of: dict[int, Any] = {}
        self._reads_usage = releases.balancer_reads_usage(type(self._clients[0]))
        self._due = 0.0

    def hear(self, now: float) -> None:
        """The coordinator passes the ranks' counts on only so often."""
        if now < self._due:
            return
        self._due = now + _PUBLISH_EVERY_S
        for client in self._clients:
            client.lb_engines = [_counts(core.stats, self._reads_usage) for core in self._cores]

    def _choose(self, index: int, now: float) -> int:
        self.hear(now)
        client = self._client_of[index] = self._clients[int(self._chance.random() * len(self._clients))]
        return rank_for(client, str(index))

    def ended(self, index: int, place: int) -> None:
        super().ended(index, place)
        tell_of_the_end(self._client_of.pop(index), str(index))


def _counts(stats: Any, with_usage: bool) -> list[float]:
    counts = [stats.num_waiting_reqs, stats.num_running_reqs, stats.kv_cache_usage] if stats else [0, 0, 0]
    return counts if with_usage else counts[:2]


def new_client(ranks: int, api_servers: int, number: int) -> Any:
    from vllm.v1.engine.core_client import DPAsyncMPClient, DPLBAsyncMPClient

    def without_sockets(client: Any, *_: Any, **__: Any) -> None:
        client.core_engines, client.client_index = [bytes([rank]) for rank in range(ranks)], number
        with_usage = releases.balancer_reads_usage(DPLBAsyncMPClient)
        client.lb_engines = [_counts(None, with_usage) for _ in range(ranks)]

    with mock.patch.object(DPAsyncMPClient, "__init__", without_sockets):
        return DPLBAsyncMPClient(None, None, False, client_count=api_servers, client_index=number)


def rank_for(client: Any, name: str) -> int:
    return int(client.get_core_engine_for_request(releases.core_request(request_id=name))[0])


def tell_of_the_end(client: Any, name: str) -> None:
    with suppress(StopIteration):  # it is a coroutine that waits for nothing
        client.process_engine_outputs(client, SimpleNamespace(finished_requests={name})).send(None)
