"""The virtual clock. Whatever is due first happens next: a request is sent or ends, or an engine steps."""

import functools
import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any

from ..protocol import RequestResult, RunRequest
from .cores import SimulatedCore
from .fault_injection import FaultInjector
from .plan import TrafficPlan
from .routers import Router
from .step_times import step_cost
from .timeline import TimelineSampler
from .traffic import Traffic

_STEP_NOISE = 0.01
_WAITING_STEP_S = 0.001  # as long as vLLM's own loop sleeps after a step that computed nothing
_ENDED, _DUE = 0, 1
_TO_BE_HANDED_OVER = {"do_remote_decode": True, "do_remote_prefill": False}


@dataclass(eq=False)
class LockstepGroup:
    """Cores that take each step together."""

    cores: list[SimulatedCore]
    now: float = 0


@dataclass(frozen=True)
class Replica:
    cores: list[SimulatedCore]
    router: Router
    """Among its ranks."""


class ReplicaPool:
    """Replicas behind one router."""

    def __init__(self, replicas: list[Replica], router: Router) -> None:
        self.replicas, self._router = replicas, router
        self._places: dict[int, tuple[int, int]] = {}

    def route(self, index: int, now: float) -> SimulatedCore:
        replica = self.replicas[number := self._router.route(index, now)]
        self._places[index] = number, (rank := replica.router.route(index, now))
        return replica.cores[rank]

    def ended(self, index: int) -> None:
        number, rank = self._places.pop(index)
        self._router.ended(index, number)
        self.replicas[number].router.ended(index, rank)


class EventLoop:
    def __init__(
        self, plan: TrafficPlan, request: RunRequest, pool: ReplicaPool, prefill_pool: ReplicaPool | None
    ) -> None:
        """With `prefill_pool`, that computes each prompt, and `pool` takes its KV and decodes."""
        self._plan, self._pool, self._prefill_pool = plan, pool, prefill_pool
        self._speed = request.speed
        self._most = min(request.max_requests or len(plan.prompts), len(plan.prompts))
        self._noise = Random(request.seed) if request.seed else None
        self._hostility = FaultInjector(request.faults, request.seed, self._most)
        self._traffic = Traffic(plan, request, self._noise)
        replicas = [*pool.replicas, *(prefill_pool.replicas if prefill_pool else ())]
        cores = [core for replica in replicas for core in replica.cores]
        # Ranks that share their experts step in lockstep.
        together = [one.cores for one in replicas] if request.speed.experts else [[core] for core in cores]
        self.teams = [LockstepGroup(members) for members in together]
        self._team_of = {core: team for team in self.teams for core in team.cores}
        self._busy: dict[LockstepGroup, None] = {}
        self.timeline = TimelineSampler(cores)
        self.rows: list[RequestResult] = []
        self.prefill_rows: list[RequestResult] = []
        self._open: dict[int, tuple[RequestResult, SimulatedCore]] = {}
        """Each request's last row, and the core that it is at."""
        self._ended, self._warmup = 0, request.warmup
        self.busy_s = self.work_s = 0.0
        self._serials = itertools.count()
        self._events: list[tuple[float, int, int, Callable[[float], None]]] = []
        for time, index in self._traffic.at_first():
            self._expect(time, _DUE, self._send, index)

    def run(self, pulse: Callable[[int], None]) -> None:
        while self._events or self._busy:
            pulse(self._ended)
            team = min(self._busy, key=lambda one: one.now, default=None)
            if team and not (self._events and self._events[0][0] <= team.now):
                self._step(team)
            else:
                time, _, _, happen = heapq.heappop(self._events)
                happen(time)
        for core in self._team_of:
            core.settle()

    def _expect(self, time: float, kind: int, event: Callable[..., None], *about: object) -> None:
        happen: Callable[[float], None] = functools.partial(event, *about)
        heapq.heappush(self._events, (time, kind, next(self._serials), happen))

    def _wake(self, core: SimulatedCore, now: float) -> None:
        team = self._team_of[core]
        team.now, self._busy[team] = max(team.now, now), None

    def _send(self, index: int, now: float) -> None:
        if len(self.rows) == self._most:
            return
        if len(self.rows) == self._warmup:
            self.busy_s = self.work_s = 0.0
        core = (self._prefill_pool or self._pool).route(index, now)
        self._wake(core, now)
        row = RequestResult(
            index=index, engine=core.number, sent_s=now, asked_tokens=self._plan.outputs[index]
        )
        row.reported_prompt_tokens = self._plan.prompts[index]  # an API server counts these itself
        self.rows.append(row)
        self._open[index] = row, core
        if self._prefill_pool:
            self.prefill_rows.append(
                RequestResult(index=index, engine=core.number, sent_s=now, asked_tokens=1)
            )
            core.add(self._plan, self.prefill_rows[-1], dict(_TO_BE_HANDED_OVER))
        else:
            core.add(self._plan, row)
        for time, act in self._hostility.after_sending(len(self.rows) - 1, now):
            self._expect(time, _DUE, self._disturb, act, index, core)

    def _disturb(self, act: str, index: int, first_core: SimulatedCore, now: float) -> None:
        core = self._open[index][1] if index in self._open else first_core
        if act != "abort":
            core.reset(with_running=act == "force")
        elif row := core.abort(index, now):
            self._expect(now, _ENDED, self._end, row, None)
        if core.is_busy:
            self._wake(core, now)

    def _end(self, row: RequestResult, handover: dict[str, Any] | None, now: float) -> None:
        last, _ = self._open.pop(row.index)
        (self._prefill_pool if self._prefill_pool and row is not last else self._pool).ended(row.index)
        if row is not last and not row.cut_short_by:
            self._wake(core := self._pool.route(row.index, now), now)
            last.engine, self._open[row.index] = core.number, (last, core)
            core.add(self._plan, last, handover)
            return
        last.end_s, last.cut_short_by = row.end_s, row.cut_short_by
        self._ended += 1
        if due := self._traffic.after(row.index, now):
            self._expect(due[0], _DUE, self._send, due[1])

    def _step(self, team: LockstepGroup) -> None:
        if team.now >= self.timeline.due_s:
            self.timeline.take(team.now)
        cores = [core for core in team.cores if core.is_busy]
        handled = [batch for core in cores if (batch := core.step(team.now))]
        seconds, awaited = max((batch.stall_s for batch in handled), default=0), None
        if batches := [batch for batch in handled if batch.has_work]:
            noise = _STEP_NOISE * (2 * self._noise.random() - 1) if self._noise else 0
            duration_s, work_s = step_cost(self._speed, batches, len(team.cores))
            seconds += duration_s * (1 + noise)
            self.work_s += work_s
        elif awaited := self._awaited(team):
            team.now = max(team.now + _WAITING_STEP_S, min([awaited, *(one[0] for one in self._events[:1])]))
        elif handled and any(core.ledger.rows for core in cores):
            team.now += _WAITING_STEP_S
        team.now += seconds
        self.busy_s += seconds * len(team.cores)
        for core in cores:
            for row, handover in core.deliver(self._plan, team.now, is_waiting=bool(awaited)):
                self._expect(team.now, _ENDED, self._end, row, handover)
        if not any(core.is_busy for core in cores):
            del self._busy[team]

    def _awaited(self, team: LockstepGroup) -> float | None:
        """When something may next change for a team that has nothing to compute."""
        if not all(core.is_at_rest for core in team.cores):
            return None
        times = [time for core in team.cores if (time := core.bus.next_report_s)]
        if self._prefill_pool and any(one.cores[0] in team.cores for one in self._prefill_pool.replicas):
            decoding = (self._team_of[core] for replica in self._pool.replicas for core in replica.cores)
            times += [one.now for one in decoding if one in self._busy]  # it may hold blocks for them
        return min(times, default=None)
