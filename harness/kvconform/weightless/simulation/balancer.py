"""Runs vLLM's data-parallel load balancer, with its sockets and its coordinator replaced by kvconform."""

from contextlib import suppress
from types import SimpleNamespace
from typing import Any
from unittest import mock

from .. import releases
from .cores import SimulatedCore
from .routers import Router, RouterSite

_PUBLISH_EVERY_S = 0.1


class Balancer(Router):
    """A router that lets vLLM's load balancer choose the rank.

    Each API server has a separate load balancer, and each request goes to a random API server.
    """

    def __init__(self, site: RouterSite, api_servers: int) -> None:
        super().__init__(site)
        self._cores = cores = [core for (core,) in site.targets]
        self._clients = [make_client(len(cores), api_servers, number) for number in range(api_servers)]
        self._client_of: dict[int, Any] = {}
        self._reads_usage = releases.balancer_reads_usage(type(self._clients[0]))
        self._next_publish_s = 0.0

    def _publish_load(self, now: float) -> None:
        """Pass the ranks' load on to the balancers, but only as often as vLLM's coordinator does."""
        if now < self._next_publish_s:
            return
        self._next_publish_s = now + _PUBLISH_EVERY_S
        for client in self._clients:
            client.lb_engines = [_rank_load(core, self._reads_usage) for core in self._cores]

    def _choose(self, index: int, now: float) -> int:
        self._publish_load(now)
        client = self._clients[int(self._site.rng.random() * len(self._clients))]
        self._client_of[index] = client
        return choose_rank(client, str(index))

    def on_request_end(self, index: int, target: int) -> None:
        super().on_request_end(index, target)
        report_finished(self._client_of.pop(index), str(index))


def _rank_load(core: SimulatedCore | None, with_usage: bool) -> list[float]:
    """Return a rank's load as the balancer reads it: waiting and running requests, and perhaps KV usage."""
    counts: list[float] = [0, 0, 0]
    if core and core.stats:
        counts = [core.stats.num_waiting_reqs, core.stats.num_running_reqs, core.cache_usage]
    return counts if with_usage else counts[:2]


def make_client(ranks: int, api_servers: int, number: int) -> Any:
    """Create the load-balancing client of API server `number`, without any sockets."""
    from vllm.v1.engine.core_client import DPAsyncMPClient, DPLBAsyncMPClient

    def init_without_sockets(client: Any, *_: Any, **__: Any) -> None:
        client.core_engines = [bytes([rank]) for rank in range(ranks)]
        client.client_index = number
        with_usage = releases.balancer_reads_usage(DPLBAsyncMPClient)
        client.lb_engines = [_rank_load(None, with_usage) for _ in range(ranks)]

    with mock.patch.object(DPAsyncMPClient, "__init__", init_without_sockets):
        return DPLBAsyncMPClient(None, None, False, client_count=api_servers, client_index=number)


def choose_rank(client: Any, request_id: str) -> int:
    return int(client.get_core_engine_for_request(releases.make_core_request(request_id=request_id))[0])


def report_finished(client: Any, request_id: str) -> None:
    """Tell a load-balancing client that a request has finished."""
    with suppress(StopIteration):  # The coroutine awaits nothing, so one `send` completes it.
        client.process_engine_outputs(client, SimpleNamespace(finished_requests={request_id})).send(None)
