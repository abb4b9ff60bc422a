"""Starts the cores once, and runs each order on a fork of them, so that every run begins cold."""

import dataclasses
import itertools
import json
import os
import signal
import time
import traceback
from pathlib import Path
from random import Random
from typing import Any, NoReturn

from .. import failures
from ..hooks import has_applied, hook
from ..orders import orders
from . import balancer, starting
from .cores import Core, Stall
from .loop import Loop, Replica
from .plan import Plan
from .routers import ROUTERS, LeastLoaded, Router

_BALANCER_HOOK = "vLLM's balancer is driven"
_POLL_S, _TELL_EVERY_S = 0.02, 0.5


def take_orders(words: list[str], replicas: int, ranks: int) -> NoReturn:
    if ranks > 1:
        with hook(_BALANCER_HOOK, changes_hits=True):
            client = balancer.new_client(ranks, 1, 0)
            balancer.rank_for(client, "trial")
            balancer.tell_of_the_end(client, "trial")
    cores = [starting.start_core(words, number) for number in range(replicas * ranks)]
    _write(Path("geometry.json"), starting.geometry(cores[0]))
    numbers = itertools.count()
    while True:
        folder = Path(f"run-{next(numbers)}")
        while not (folder / "order.json").exists():
            time.sleep(_POLL_S)
        if (child := os.fork()) == 0:
            try:
                os.chdir(folder)
                by_replica = [cores[first : first + ranks] for first in range(0, len(cores), ranks)]
                _write(Path("result.json"), run(json.loads(Path("order.json").read_text()), by_replica))
            except Exception as error:
                _tell_of(error)
            finally:
                os._exit(0)
        _write(folder / "status.json", _wait_for(child, folder))


def _wait_for(child: int, folder: Path) -> int:
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if (folder / "withdrawn").exists():
            os.kill(child, signal.SIGKILL)
        time.sleep(_POLL_S)
    return os.waitstatus_to_exitcode(ended[1])


def run(order: dict[str, Any], by_replica: list[list[Core]]) -> dict[str, Any]:
    plan, cores = Plan(Path("plan.npz"), orders().output_token), list(itertools.chain(*by_replica))
    for core in cores:
        core.ledger.open(plan, order["follows_kv"], order["capacity"], order["block_size"])
    chance = Random(order["seed"])
    replicas = [Replica(ranks, _rank_router(order, plan, ranks, chance)) for ranks in by_replica]
    router = ROUTERS[order["routing"]](plan, len(replicas))
    loop = Loop(plan, order, replicas, router, Random(order["seed"]) if order["seed"] else None)
    told_at, stall, has_crashed = 0.0, None, False

    def tell_progress() -> None:
        nonlocal told_at
        if time.monotonic() > told_at + _TELL_EVERY_S:
            told_at = time.monotonic()
            _write(Path("progress.json"), [loop.ended, told_at])

    try:
        loop.run(tell_progress)
    except Stall as error:
        stall = str(error)
    except Exception as error:
        _tell_of(error)
        has_crashed = True
    return {
        "rows": [dataclasses.asdict(row) for row in loop.rows],
        "cores": [_totals(core) for core in cores],
        "busy_s": sum(team.busy_s * len(team.cores) for team in loop.teams),
        "samples": loop.timeline.samples,
        "stall": stall,
        "has_crashed": has_crashed,
    }


def _rank_router(order: dict[str, Any], plan: Plan, ranks: list[Core], chance: Random) -> Router:
    if len(ranks) == 1 or order["rank_routing"]:
        return ROUTERS[order["rank_routing"] or "round_robin"](plan, len(ranks))
    if has_applied(_BALANCER_HOOK):
        return balancer.Balancer(plan, ranks, order["api_servers"], chance)
    return LeastLoaded(plan, len(ranks))


def _totals(core: Core) -> dict[str, Any]:
    return {
        "queried_tokens": core.queried_tokens,
        "hit_tokens": core.hit_tokens,
        "computed_tokens": core.ledger.computed_tokens,
        "held_when_idle": core.held_when_idle,
        "why_kv_is_unchecked": core.ledger.why_kv_is_unchecked,
    }


def _tell_of(error: Exception) -> None:
    traceback.print_exception(error)
    failures.note_error("engine", error)


def _write(path: Path, document: object) -> None:
    (partial := path.with_suffix(".partial")).write_text(json.dumps(document))
    partial.replace(path)
