"""Starts the engine cores once, and runs each simulation in a fork of them, so that every run starts cold."""

import faulthandler
import gc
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

from .. import failures, protocol, releases
from ..bus import DISK, FETCH, PEER, STORE
from ..config import worker_config
from ..hooks import has_applied, hook
from ..protocol import RunRequest, RunResult, Simulate
from . import balancer, sidecar, startup, trial
from .cores import SimulatedCore, Stall
from .lookups import watch_lookups
from .loop import EventLoop, Replica, ReplicaPool
from .plan import SeenPrefixes, TrafficPlan
from .routers import ROUTERS, LeastLoadedRouter, Router
from .skipping import DecodeSkipper

_BALANCER_HOOK = "vLLM's balancer is driven"
_POLL_S = 0.02
# A run makes little cyclic garbage, and each collection walks the token lists of all new requests.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000
_REPORT_EVERY_S = 0.5


def simulate(argv: list[str], task: Simulate) -> NoReturn:
    """Start the cores of the `vllm serve` command in `argv`, and answer each `RunRequest` that arrives."""
    import torch

    torch.set_num_threads(1)  # A fork would wait forever for its parent's threads.
    if task.ranks > 1:
        with hook(_BALANCER_HOOK, changes_hits=True):
            client = balancer.make_client(task.ranks, 1, 0)
            balancer.choose_rank(client, "trial")
            balancer.report_finished(client, "trial")

    def start_cores(replicas: int, ranks: int) -> list[list[SimulatedCore]]:
        servers = [
            sidecar.LmcacheSidecar(task.lmcache_server) if task.lmcache_server else None
            for _ in range(replicas)
        ]
        return [
            [startup.start_core(argv, number * ranks + rank, server) for rank in range(ranks)]
            for number, server in enumerate(servers)
        ]

    if task.lmcache_server:
        sidecar.preload_lmcache_server()
    shared_cores = None if task.has_threads else start_cores(task.replicas, task.ranks)
    for number in itertools.count():
        folder = protocol.run_folder(Path(), number)
        if number:
            _wait_for_request(folder)
        if (child := os.fork()) == 0:
            _run_in_fork(folder, task, lambda: shared_cores or start_cores(task.replicas, task.ranks))
        status = _wait_for(child, folder)
        if not folder.exists():  # The cores did not start.
            break
        protocol.write(folder / protocol.STATUS_FILE, status)
    sys.exit(1)


def _run_in_fork(
    folder: Path, task: Simulate, get_cores: Callable[[], list[list[SimulatedCore]]]
) -> NoReturn:
    """Answer the request in `folder`, and exit. The first run starts early, to report the cache's geometry.

    This uses `os._exit`, because a normal exit would wait for the threads of a KV connector.
    """
    try:
        cores = None
        if not (geometry := Path(protocol.GEOMETRY_FILE)).exists():
            cores = get_cores()
            protocol.write(geometry, startup.geometry(cores[0][0]))
            _wait_for_request(folder)
        os.chdir(folder)
        request = protocol.read(Path(protocol.RUN_REQUEST_FILE), RunRequest)
        cores = cores or get_cores()
        gc.freeze()
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        protocol.write(Path(protocol.RUN_RESULT_FILE), run(request, cores, _Heartbeat(task.timeout_s)))
    except Exception as error:
        _report_error(error)
    finally:
        os._exit(0)


def _wait_for_request(folder: Path) -> None:
    while not (folder / protocol.RUN_REQUEST_FILE).exists():
        time.sleep(_POLL_S)


def _wait_for(child: int, folder: Path) -> int:
    """Return a run's exit status once it ends, and kill the run if kvconform withdraws it."""
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if (folder / protocol.WITHDRAWN_FILE).exists():
            os.kill(child, signal.SIGKILL)
        time.sleep(_POLL_S)
    return os.waitstatus_to_exitcode(ended[1])


class _Heartbeat:
    """A callback that reports how many requests have ended, and serves as a watchdog.

    If it is not called again within `timeout_s`, the run writes its stack to a file and exits.
    """

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._next_report_s = 0.0
        self._stack = os.open(protocol.STACK_FILE, os.O_WRONLY | os.O_CREAT)

    def __call__(self, ended: int) -> None:
        if (now := time.monotonic()) >= self._next_report_s:
            self._next_report_s = now + _REPORT_EVERY_S
            faulthandler.dump_traceback_later(self._timeout_s, file=self._stack, exit=True)
            protocol.write(Path(protocol.PROGRESS_FILE), ended)


def run(
    request: RunRequest, cores_by_replica: list[list[SimulatedCore]], heartbeat: Callable[[int], None]
) -> RunResult:
    """Send the plan's traffic to the cores once, and return the result, even after a crash or a stall."""
    plan = TrafficPlan(Path(protocol.PLAN_FILE), worker_config().output_token, releases.takes_token_arrays())
    cores = list(itertools.chain(*cores_by_replica))
    speed = request.speed
    rng = Random(request.seed)
    rates = {FETCH: speed.tier_gb_s, STORE: speed.tier_gb_s, DISK: speed.disk_gb_s, PEER: speed.peer_gb_s}
    for core in cores:
        core.ledger.begin_run(plan, request.follows_kv, request.capacity, request.block_size)
        core.bus.bytes_per_s = {lane: rate * 1e9 for lane, rate in rates.items()}
        core.bus.delay_rng = _fault_rng("slow_copies", core, request)
        core.bus.failure_rng = _fault_rng("failed_loads", core, request)
    replicas = [Replica(ranks, _rank_router(request, plan, ranks, rng)) for ranks in cores_by_replica]
    pool, prefill_pool = (
        ReplicaPool(members, ROUTERS[request.routing](plan, len(members))) if members else None
        for members in (replicas[: request.replicas], replicas[request.replicas :])
    )
    assert pool
    loop = EventLoop(plan, request, pool, prefill_pool)
    if request.watches_lookups:
        computed_by_all = SeenPrefixes(plan)
        for core in cores:
            core.ledger.watch_lookups(computed_by_all)
            watch_lookups(core.engine.scheduler, core.ledger)
    if request.skips_steps:
        shared_replies = plan.shared_replies(loop.traffic.series)
        for core in cores:
            core.ledger.skips_steps = True
            core.skipper = DecodeSkipper(core.engine.scheduler, core.ledger, plan, shared_replies)
    if request.shrinks_cache:
        trial.shrink_cache(cores[0], plan)
    stall, has_crashed = None, False
    try:
        loop.run(heartbeat)
    except Stall as error:
        stall = str(error)
    except Exception as error:
        _report_error(error)
        has_crashed = True
    return RunResult(
        requests=loop.results,
        prefill_requests=loop.prefill_results,
        engines=[core.totals() for core in cores],
        busy_s=loop.busy_s,
        work_s=loop.work_s,
        samples=loop.timeline.samples,
        skipped_steps=sum(core.skipper.skipped_steps for core in cores if core.skipper),
        cache_digests=list(map(trial.cache_digest, cores)) if request.reports_cache else [],
        stall=stall,
        has_crashed=has_crashed,
    )


def _fault_rng(kind: str, core: SimulatedCore, request: RunRequest) -> Random | None:
    """Return a core's random source for one kind of fault, or None if the run does not inject that fault."""
    return Random(f"{kind} {core.number} {request.seed}") if kind in request.faults else None


def _rank_router(request: RunRequest, plan: TrafficPlan, ranks: list[SimulatedCore], rng: Random) -> Router:
    """Return the router among one replica's data-parallel ranks, which by default is vLLM's load balancer."""
    if len(ranks) == 1 or request.rank_routing:
        return ROUTERS[request.rank_routing or "round_robin"](plan, len(ranks))
    if has_applied(_BALANCER_HOOK):
        return balancer.Balancer(plan, ranks, request.api_servers, rng)
    return LeastLoadedRouter(plan, len(ranks))


def _report_error(error: Exception) -> None:
    traceback.print_exception(error)
    failures.record_error("engine", error)
