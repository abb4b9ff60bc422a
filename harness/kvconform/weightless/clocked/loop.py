"""The virtual clock. Whatever is due first happens next: a request is sent or ends, or an engine steps."""

import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any

from .cores import Core
from .ledger import Row
from .plan import Plan
from .routers import Router
from .speed import step_seconds
from .traffic import Traffic

_STEP_NOISE = 0.01
_WAITING_STEP_S = 0.001  # as long as vLLM's own loop sleeps after a step that computed nothing
_MOST_SAMPLES = 400
_ENDED, _DUE = 0, 1


@dataclass(eq=False)
class Team:
    """Cores that take each step together."""

    cores: list[Core]
    now: float = 0
    busy_s: float = 0


@dataclass(frozen=True)
class Replica:
    cores: list[Core]
    router: Router
    """Among its ranks."""


class Timeline:
    """The longer a run gets, the farther apart its samples are."""

    def __init__(self, cores: list[Core]) -> None:
        self._cores, self._interval_s = cores, 0.01
        self.due_s = 0.0
        self.samples: list[tuple[float, float, int, int]] = []

    def take(self, now: float) -> None:
        stats = [core.stats for core in self._cores if core.stats]
        running = sum(one.num_running_reqs for one in stats)
        waiting = max(sum(len(core.ledger.rows) for core in self._cores) - running, 0)
        self.samples.append(
            (now, sum(one.kv_cache_usage for one in stats) / len(self._cores), running, waiting)
        )
        if len(self.samples) > _MOST_SAMPLES:
            self.samples, self._interval_s = self.samples[::2], 2 * now / _MOST_SAMPLES
        self.due_s = now + self._interval_s


class Loop:
    def __init__(
        self, plan: Plan, order: dict[str, Any], replicas: list[Replica], router: Router, noise: Random | None
    ) -> None:
        self._plan, self._replicas, self._router, self._noise = plan, replicas, router, noise
        self._speed, self._most = order["speed"], order["load"]["max_requests"] or len(plan.prompts)
        self._traffic = Traffic(plan, order["load"], noise)
        cores = [core for replica in replicas for core in replica.cores]
        together = [one.cores for one in replicas] if order["in_lockstep"] else [[core] for core in cores]
        self.teams = [Team(members) for members in together]
        self._team_of = {core: team for team in self.teams for core in team.cores}
        self._busy: dict[Team, None] = {}
        self.timeline = Timeline(cores)
        self.rows: list[Row] = []
        self._ended, self._warmup = 0, order["load"]["warmup"]
        self.warmup_busy_s = 0.0
        self._serials = itertools.count()
        self._events: list[tuple[float, int, int, int]] = []
        self._places: dict[int, tuple[int, int]] = {}
        for time, index in self._traffic.at_first():
            self._expect(time, _DUE, index)

    @property
    def busy_s(self) -> float:
        return sum(team.busy_s * len(team.cores) for team in self.teams)

    def run(self, pulse: Callable[[int], None]) -> None:
        while self._events or self._busy:
            pulse(self._ended)
            team = min(self._busy, key=lambda one: one.now, default=None)
            if team and not (self._events and self._events[0][0] <= team.now):
                self._step(team)
                continue
            time, kind, _, index = heapq.heappop(self._events)
            if kind == _ENDED:
                self._end(index, time)
            elif len(self.rows) < self._most:
                self._send(index, time)

    def _expect(self, time: float, kind: int, index: int) -> None:
        heapq.heappush(self._events, (time, kind, next(self._serials), index))

    def _send(self, index: int, now: float) -> None:
        if len(self.rows) == self._warmup:
            self.warmup_busy_s = self.busy_s
        replica = self._replicas[number := self._router.route(index, now)]
        core = replica.cores[rank := replica.router.route(index, now)]
        self._places[index] = number, rank
        team = self._team_of[core]
        team.now, self._busy[team] = max(team.now, now), None
        self.rows.append(Row(index, core.number, now))
        core.add(self._plan, self.rows[-1])

    def _end(self, index: int, now: float) -> None:
        number, rank = self._places.pop(index)
        self._router.ended(index, number)
        self._replicas[number].router.ended(index, rank)
        self._ended += 1
        if due := self._traffic.after(index, now):
            self._expect(due[0], _DUE, due[1])

    def _step(self, team: Team) -> None:
        if team.now >= self.timeline.due_s:
            self.timeline.take(team.now)
        cores = [core for core in team.cores if core.is_busy]
        handled = [batch for core in cores if (batch := core.step())]
        if batches := [batch for batch in handled if batch.has_work]:
            seconds = step_seconds(self._speed, batches)
            seconds *= 1 + _STEP_NOISE * (2 * self._noise.random() - 1) if self._noise else 1
            team.now, team.busy_s = team.now + seconds, team.busy_s + seconds
        elif handled and any(core.ledger.rows for core in cores):
            team.now += _WAITING_STEP_S
        for core in cores:
            for row in core.deliver(self._plan, team.now):
                self._expect(team.now, _ENDED, row.index)
        if not any(core.is_busy for core in cores):
            del self._busy[team]
