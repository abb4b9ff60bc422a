"""Starts the cores once, and runs each request on a fork of them, so that every run begins cold."""

import faulthandler
import itertools
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import NoReturn

from .. import failures, protocol
from ..bus import DISK, LOAD, PEER, STORE
from ..config import worker_config
from ..hooks import has_applied, hook
from ..protocol import RunRequest, RunResult, Simulate
from . import balancer, sidecar, startup
from .cores import SimulatedCore, Stall
from .loop import EventLoop, Replica, ReplicaPool
from .plan import TrafficPlan
from .routers import ROUTERS, LeastLoadedRouter, Router

_BALANCER_HOOK = "vLLM's balancer is driven"
_POLL_S, _TELL_EVERY_S = 0.02, 0.5


def simulate(words: list[str], task: Simulate) -> NoReturn:
    """Start the cores of the `vllm serve` command in `words`, and answer each RunRequest that comes."""
    import torch

    torch.set_num_threads(1)  # a fork would wait without end for its parent's threads
    if task.ranks > 1:
        with hook(_BALANCER_HOOK, changes_hits=True):
            client = balancer.new_client(task.ranks, 1, 0)
            balancer.rank_for(client, "trial")
            balancer.tell_of_the_end(client, "trial")

    def started(replicas: int, ranks: int) -> list[list[SimulatedCore]]:
        servers = [
            sidecar.LmcacheSidecar(task.lmcache_server) if task.lmcache_server else None
            for _ in range(replicas)
        ]
        return [
            [startup.start_core(words, number * ranks + rank, server) for rank in range(ranks)]
            for number, server in enumerate(servers)
        ]

    if task.lmcache_server:
        sidecar.import_ahead()
    ready = None if task.has_threads else started(task.replicas, task.ranks)
    if ready:
        protocol.write(Path(protocol.GEOMETRY_FILE), startup.geometry(ready[0][0]))
    elif (child := os.fork()) == 0:
        _try_one_core(lambda: started(1, 1)[0][0])
    elif os.waitpid(child, 0)[1]:
        sys.exit(1)
    numbers = itertools.count()
    while True:
        folder = protocol.run_folder(Path(), next(numbers))
        while not (folder / protocol.RUN_REQUEST_FILE).exists():
            time.sleep(_POLL_S)
        if (child := os.fork()) == 0:
            try:
                os.chdir(folder)
                request = protocol.read(Path(protocol.RUN_REQUEST_FILE), RunRequest)
                result = run(request, ready or started(task.replicas, task.ranks), _Pulse(task.timeout_s))
                protocol.write(Path(protocol.RUN_RESULT_FILE), result)
            except Exception as error:
                _tell_of(error)
            finally:
                os._exit(0)
        protocol.write(folder / protocol.STATUS_FILE, _wait_for(child, folder))


def _try_one_core(start: Callable[[], SimulatedCore]) -> NoReturn:
    """An ordinary exit would wait for the threads of a tier that failed to start."""
    try:
        protocol.write(Path(protocol.GEOMETRY_FILE), startup.geometry(start()))
        os._exit(0)
    except Exception as error:
        _tell_of(error)
    finally:
        os._exit(1)


def _wait_for(child: int, folder: Path) -> int:
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if (folder / protocol.WITHDRAWN_FILE).exists():
            os.kill(child, signal.SIGKILL)
        time.sleep(_POLL_S)
    return os.waitstatus_to_exitcode(ended[1])


class _Pulse:
    """Tells how many requests have ended. If it is not called in time, the run ends and leaves its stack."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s, self._due = timeout_s, 0.0
        self._stack = os.open(protocol.STACK_FILE, os.O_WRONLY | os.O_CREAT)

    def __call__(self, ended: int) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + _TELL_EVERY_S
            faulthandler.dump_traceback_later(self._timeout_s, file=self._stack, exit=True)
            protocol.write(Path(protocol.PROGRESS_FILE), ended)


def run(
    request: RunRequest, by_replica: list[list[SimulatedCore]], pulse: Callable[[int], None]
) -> RunResult:
    plan = TrafficPlan(Path(protocol.PLAN_FILE), worker_config().output_token)
    cores, speed, chance = list(itertools.chain(*by_replica)), request.speed, Random(request.seed)
    rates = {LOAD: speed.tier_gb_s, STORE: speed.tier_gb_s, DISK: speed.disk_gb_s, PEER: speed.peer_gb_s}
    for core in cores:
        core.ledger.open(plan, request.follows_kv, request.capacity, request.block_size)
        core.bus.bytes_per_s = {lane: rate * 1e9 for lane, rate in rates.items()}
        core.bus.delays, core.bus.failing = (
            Random(f"{kind} {core.number} {request.seed}") if kind in request.faults else None
            for kind in ("slow_copies", "failed_loads")
        )
    replicas = [Replica(ranks, _rank_router(request, plan, ranks, chance)) for ranks in by_replica]
    pool, prefill_pool = (
        ReplicaPool(members, ROUTERS[request.routing](plan, len(members))) if members else None
        for members in (replicas[: request.replicas], replicas[request.replicas :])
    )
    assert pool
    loop = EventLoop(plan, request, pool, prefill_pool)
    stall, has_crashed = None, False
    try:
        loop.run(pulse)
    except Stall as error:
        stall = str(error)
    except Exception as error:
        _tell_of(error)
        has_crashed = True
    return RunResult(
        requests=loop.rows,
        prefill_requests=loop.prefill_rows,
        engines=[core.totals() for core in cores],
        busy_s=loop.busy_s,
        work_s=loop.work_s,
        samples=loop.timeline.samples,
        stall=stall,
        has_crashed=has_crashed,
    )


def _rank_router(
    request: RunRequest, plan: TrafficPlan, ranks: list[SimulatedCore], chance: Random
) -> Router:
    if len(ranks) == 1 or request.rank_routing:
        return ROUTERS[request.rank_routing or "round_robin"](plan, len(ranks))
    if has_applied(_BALANCER_HOOK):
        return balancer.Balancer(plan, ranks, request.api_servers, chance)
    return LeastLoadedRouter(plan, len(ranks))


def _tell_of(error: Exception) -> None:
    traceback.print_exception(error)
    failures.note_error("engine", error)
