"""The simulation's event loop, which sends requests, ends them and steps engines on the virtual clock."""

import functools
import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from random import Random
from typing import Any

import numpy as np

from ..protocol import PoolModel, RequestResult, RunRequest
from .cores import SimulatedCore
from .fault_injection import FaultInjector
from .plan import TrafficPlan
from .pools import ReplicaPool
from .step_times import Pipeline, StepBatch, step_cost
from .timeline import TimelineSampler
from .traffic import Traffic

_STEP_NOISE = 0.01
_WAITING_STEP_S = 0.001  # vLLM's busy loop sleeps this long after a step that computed nothing.
# Timing skipped steps ahead pays from a few steps on. An arrival may cut a long series short.
_MIN_STEPS_TIMED_AHEAD, _MAX_STEPS_TIMED_AHEAD = 4, 256
_IDLE_STEPS, _IDLE_STEP_S = 4, 0.1
_CLOCK = attrgetter("now")
_ENDED, _DUE = 0, 1  # Of two events at the same time, a request's end comes first.
_PREFILL_TRANSFER_PARAMS = {"do_remote_decode": True, "do_remote_prefill": False}


@dataclass(eq=False)
class LockstepGroup:
    """Cores that take each step together, and so share a clock."""

    cores: list[SimulatedCore]
    model: PoolModel
    pipeline: Pipeline | None
    now: float = 0
    skipped_costs: list[tuple[float, float]] = field(default_factory=list)
    """The duration and the work of the next steps, last step first, if a group of one core skips them."""


class EventLoop:
    """One simulated run on the virtual clock.

    With a `prefill_pool`, that pool computes each prompt, and `pool` fetches the KV and decodes.
    """

    def __init__(
        self, plan: TrafficPlan, request: RunRequest, pool: ReplicaPool, prefill_pool: ReplicaPool | None
    ) -> None:
        self._plan = plan
        self._pool, self._prefill_pool = pool, prefill_pool
        self._finishes_copies, self._empties_gpu_before = request.finishes_copies, request.empties_gpu_before
        self._request_limit = min(request.max_requests or len(plan.prompts), len(plan.prompts))
        self._noise = Random(request.seed) if request.seed else None
        self._fault_injector = FaultInjector(request.faults, request.seed, self._request_limit)
        self.traffic = Traffic(plan, request, self._noise)
        pools = [pool, prefill_pool] if prefill_pool else [pool]
        cores = [core for one in pools for core in one.cores]
        self.groups = [
            LockstepGroup(members, one.model, Pipeline(one.model.stages) if one.model.stages > 1 else None)
            for one in pools
            for members in one.lockstep_groups()
        ]
        self._group_of = {core: group for group in self.groups for core in group.cores}
        self._busy: dict[LockstepGroup, None] = {}
        self.timeline = TimelineSampler(cores)
        self.results: list[RequestResult] = []
        self.prefill_results: list[RequestResult] = []
        self._open: dict[int, tuple[RequestResult, SimulatedCore]] = {}
        """Each open request's final result (the decode pool's, if there are two), and its current core."""
        self._ended_count = 0
        self._warmup = request.warmup
        self.busy_s = self.work_s = 0.0
        self._serials = itertools.count()
        self._events: list[tuple[float, int, int, Callable[[float], None]]] = []
        for time, index in self.traffic.initial_requests():
            self._schedule(time, _DUE, self._send, index)

    def run(self, heartbeat: Callable[[int], None]) -> None:
        """Run until every request has ended. `heartbeat` is called with the number that have ended so far."""
        while self._events or self._busy:
            group = min(self._busy, key=_CLOCK, default=None)
            if not group or (self._events and self._events[0][0] <= group.now):
                time, _, _, callback = heapq.heappop(self._events)
                callback(time)
                continue
            if group.now >= self.timeline.due_s:
                self.timeline.take_sample(group.now)
            if group.skipped_costs:
                self._pass_skipped_step(group)
            else:
                heartbeat(self._ended_count)
                self._step(group)
        for core in self._group_of:
            core.settle()
        for core in self._group_of:
            core.count_what_is_held()

    def _schedule(self, time: float, priority: int, event: Callable[..., None], *args: object) -> None:
        """Schedule the call `event(*args, time)` for the virtual time `time`."""
        callback: Callable[[float], None] = functools.partial(event, *args)
        heapq.heappush(self._events, (time, priority, next(self._serials), callback))

    def _wake(self, core: SimulatedCore, now: float) -> None:
        """Mark a core's group as busy, and move the group's clock forward to `now` if it is behind."""
        group = self._group_of[core]
        group.now = max(group.now, now)
        group.skipped_costs.clear()
        self._busy[group] = None

    def _send(self, index: int, now: float) -> None:
        if len(self.results) == self._request_limit:
            return
        if len(self.results) == self._warmup:
            self.busy_s = self.work_s = 0.0
        if self._finishes_copies:
            self._prepare_idle_cores(index)
        core = (self._prefill_pool or self._pool).route(index, now)
        self._wake(core, now)
        result = RequestResult(
            index=index, engine=core.number, sent_s=now, requested_tokens=self._plan.outputs[index]
        )
        # An API server counts the prompt's tokens itself.
        result.reported_prompt_tokens = self._plan.prompts[index]
        self.results.append(result)
        self._open[index] = result, core
        if self._prefill_pool:
            self.prefill_results.append(
                RequestResult(index=index, engine=core.number, sent_s=now, requested_tokens=1)
            )
            core.add(self._plan, self.prefill_results[-1], dict(_PREFILL_TRANSFER_PARAMS))
        else:
            core.add(self._plan, result)
        for time, fault in self._fault_injector.faults_after_send(len(self.results) - 1, now):
            self._schedule(time, _DUE, self._inject_fault, fault, index, core)

    def _prepare_idle_cores(self, index: int) -> None:
        """Let all copies end before a sequential request, and empty the GPU's cache if it needs that."""
        for core in self._group_of:
            core.finish_copies(_IDLE_STEP_S, _IDLE_STEPS)
            if index in self._empties_gpu_before:
                core.engine.reset_prefix_cache()

    def _inject_fault(self, fault: str, index: int, first_core: SimulatedCore, now: float) -> None:
        """Abort the request `index` or reset its core's caches. "force" also preempts running requests."""
        core = self._open[index][1] if index in self._open else first_core
        if fault != "abort":
            core.reset(with_running=fault == "force")
        elif result := core.abort(index, now):
            self._schedule(now, _ENDED, self._end, result, None)
        if core.is_busy:
            self._wake(core, now)

    def _end(self, result: RequestResult, transfer_params: dict[str, Any] | None, now: float) -> None:
        """Handle a request's end in one pool: pass it on to the decode pool, or schedule the next request."""
        final, _ = self._open.pop(result.index)
        is_prefill = result is not final
        pool = self._prefill_pool if self._prefill_pool and is_prefill else self._pool
        pool.on_request_end(result.index)
        if is_prefill and not result.cut_short_by:
            core = self._pool.route(result.index, now)
            self._wake(core, now)
            final.engine = core.number
            self._open[result.index] = final, core
            core.add(self._plan, final, transfer_params)
            return
        final.end_s, final.cut_short_by = result.end_s, result.cut_short_by
        self._ended_count += 1
        if due := self.traffic.next_after(result.index, now):
            self._schedule(due[0], _DUE, self._send, due[1])

    def _step(self, group: LockstepGroup) -> None:
        """Step the busy cores of a group, and advance the group's clock by the modelled time."""
        cores = [core for core in group.cores if core.is_busy]
        handled = [batch for core in cores if (batch := core.step(group.now))]
        seconds = max((batch.stall_s for batch in handled), default=0)
        next_change_s, model = None, group.model
        if batches := [batch for batch in handled if batch.has_work]:
            duration_s, work_s = step_cost(model.speed, batches, len(group.cores))
            seconds += self._with_noise(duration_s)
            self.work_s += work_s * model.gpu_share / model.stages
            if group.pipeline:
                end_s = group.pipeline.end_s(max(batch.scheduled_s for batch in batches), seconds)
                seconds = max(end_s - group.now, 0)
        elif group.pipeline and any(
            batch.has_work for core in cores for batch in core.ledger.batches.values()
        ):
            if handled:  # An empty step keeps its place in the pipeline.
                group.pipeline.end_s(0, 0)
        elif next_change_s := self._next_change_s(group):
            wake_s = min(next_change_s, self._events[0][0]) if self._events else next_change_s
            group.now = max(group.now + _WAITING_STEP_S, wake_s)
        elif handled and any(core.ledger.results for core in cores):
            group.now += _WAITING_STEP_S
        group.now += seconds
        self.busy_s += seconds * len(group.cores) * model.gpu_share
        for core in cores:
            for result, transfer_params in core.deliver(
                self._plan, group.now, is_waiting=bool(next_change_s)
            ):
                self._schedule(group.now, _ENDED, self._end, result, transfer_params)
        if not any(core.is_busy for core in cores):
            del self._busy[group]
        elif len(group.cores) == 1 and cores[0].skipper:
            self._time_skipped_steps(group, *cores[0].skipper.steps_ahead())

    def _with_noise(self, duration_s: float) -> float:
        return duration_s * (1 + _STEP_NOISE * (2 * self._noise.random() - 1)) if self._noise else duration_s

    def _time_skipped_steps(self, group: LockstepGroup, batch: StepBatch, later: range) -> None:
        """Work out the costs of the steps that a group of one core skips next, which is quicker in bulk."""
        if len(later) >= _MIN_STEPS_TIMED_AHEAD:
            last_first = later[:_MAX_STEPS_TIMED_AHEAD][::-1]
            tokens = np.arange(last_first.start, last_first.stop, last_first.step)
            durations_s, works_s = step_cost(group.model.speed, [batch], 1, tokens)
            group.skipped_costs = list(zip(durations_s.tolist(), works_s.tolist(), strict=True))

    def _pass_skipped_step(self, group: LockstepGroup) -> None:
        """Do what `_step` would do for a skipped step whose cost is known."""
        (core,) = group.cores
        assert core.skipper
        core.advance(group.now)
        core.skipper.count_step()
        duration_s, work_s = group.skipped_costs.pop()
        seconds = self._with_noise(duration_s)
        group.now += seconds
        self.busy_s += seconds * group.model.gpu_share
        self.work_s += work_s * group.model.gpu_share

    def _next_change_s(self, group: LockstepGroup) -> float | None:
        """Return when something may next change for a group that has nothing to compute, or None."""
        if not all(core.is_quiescent for core in group.cores):
            return None
        times = [time for core in group.cores if (time := core.bus.next_report_s)]
        if self._prefill_pool and group.cores[0] in self._prefill_pool.cores:
            decoding = (self._group_of[core] for core in self._pool.cores)
            # A prefill core may be holding blocks for the decode pool.
            times += [other.now for other in decoding if other in self._busy]
        return min(times, default=None)
