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
from ..bus import DISK, DISK_WRITE, FETCH, PEER, STORE
from ..config import worker_config
from ..hooks import hook
from ..protocol import PoolModel, RunRequest, RunResult, Simulate
from . import balancer, sidecar, startup, trial
from .cores import SimulatedCore, Stall
from .lookups import watch_lookups
from .loop import EventLoop
from .plan import PrefixesOverTime, TrafficPlan
from .pools import BALANCER_HOOK, ReplicaPool
from .skipping import DecodeSkipper

_POLL_S = 0.02
# A run makes little cyclic garbage, and each collection walks the token lists of all new requests.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000
_REPORT_EVERY_S = 0.5


def simulate(argv: list[str], task: Simulate) -> NoReturn:
    """Start the cores of the `vllm serve` command in `argv`, and answer each `RunRequest` that arrives."""
    import torch

    torch.set_num_threads(1)  # A fork would wait forever for its parent's threads.
    if (ranks := max(task.ranks, task.decode_pool.ranks if task.decode_pool else 1)) > 1:
        with hook(BALANCER_HOOK, changes_hits=True):
            client = balancer.make_client(ranks, 1, 0)
            balancer.choose_rank(client, "trial")
            balancer.report_finished(client, "trial")
    if task.lmcache_server:
        sidecar.preload_lmcache_server()
    shared_cores = None if task.has_threads else startup.start_cores(argv, task)
    for number in itertools.count():
        folder = protocol.run_folder(Path(), number)
        if number:
            _wait_for_request(folder)
        if (child := os.fork()) == 0:
            _run_in_fork(folder, task, lambda: shared_cores or startup.start_cores(argv, task))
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
            protocol.write(geometry, [startup.geometry(cores[end][0]) for end in (0, -1)])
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
    rng, chance = Random(request.seed), Random(request.seed)

    def begin_pool(replicas: list[list[SimulatedCore]], model: PoolModel) -> ReplicaPool:
        for core in itertools.chain(*replicas):
            _begin_run(core, model, request, plan)
        # With the same draws in both pools, a request's prefill replica would decide its decode replica.
        return ReplicaPool(replicas, model, request, plan, rng, [chance.random() for _ in plan.prompts])

    pool = begin_pool(cores_by_replica[: request.replicas], request.decode_pool or request.pool)
    prefill_replicas = cores_by_replica[request.replicas :]
    prefill_pool = begin_pool(prefill_replicas, request.pool) if prefill_replicas else None
    loop = EventLoop(plan, request, pool, prefill_pool)
    if request.watches_lookups:
        computed_by_all = PrefixesOverTime(plan)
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


def _begin_run(core: SimulatedCore, model: PoolModel, request: RunRequest, plan: TrafficPlan) -> None:
    speed = model.speed
    rates = {FETCH: speed.tier_gb_s, STORE: speed.tier_gb_s, PEER: speed.peer_gb_s}
    rates |= dict.fromkeys((DISK, DISK_WRITE), speed.disk_gb_s)
    core.ledger.begin_run(plan, request.follows_kv, model.capacity, request.block_size)
    core.ledger.draft_acceptance = request.draft_acceptance
    core.bus.bytes_per_s = {lane: rate * 1e9 for lane, rate in rates.items()}
    core.bus.delay_rng = _fault_rng("slow_copies", core, request)
    core.bus.failure_rng = _fault_rng("failed_loads", core, request)


def _fault_rng(kind: str, core: SimulatedCore, request: RunRequest) -> Random | None:
    """Return a core's random source for one kind of fault, or None if the run does not inject that fault."""
    return Random(f"{kind} {core.number} {request.seed}") if kind in request.faults else None


def _report_error(error: Exception) -> None:
    traceback.print_exception(error)
    failures.record_error("engine", error)
