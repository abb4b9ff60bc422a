"""Skips the steps in which every running request only decodes, with the same results as running them.

A skipped step is still timed on the virtual clock, but vLLM is not called. Before vLLM's next step, each
request gets the tokens of the skipped steps, and vLLM's scheduler then allocates and caches their blocks.
docs/concepts/load.md lists the conditions.
"""

import bisect
from dataclasses import dataclass
from typing import Any

from .. import releases
from ..sequences import ScheduledChunk
from .boundaries import Boundary, DecodeShape, boundaries_of, steps_before
from .ledger import RequestLedger
from .plan import TrafficPlan
from .step_times import StepBatch

# The scheduler tells a KV connector of a finished request in one step, and handles its answer in the next.
_STEADY_STEPS_WITH_A_CONNECTOR = 2


@dataclass(slots=True)
class _Skip:
    """A series of skipped steps that is under way."""

    requests: list[Any]
    positions: list[int]
    """The number of tokens that vLLM has scheduled of each request before the series."""
    shape: DecodeShape
    batch: StepBatch
    """The work of the last step that vLLM scheduled."""
    crosses_blocks: bool
    limit: int
    steps: int = 0


class DecodeSkipper:
    """Decides which steps of one engine core are skipped, and brings the core up to date after them."""

    def __init__(
        self, scheduler: Any, ledger: RequestLedger, plan: TrafficPlan, shared_replies: set[int]
    ) -> None:
        """`shared_replies` are the requests whose reply another request may hit while they still run."""
        self._scheduler, self._ledger = scheduler, ledger
        self._plan, self._shared_replies = plan, shared_replies
        manager = self._scheduler.kv_cache_manager
        self._pool = manager.block_pool
        self._units = [group.block_size for group in manager.coordinator.single_type_managers]
        self._groups = ledger.worker.groups
        self._only_allocates = all(group.kind == "full_attention" for group in self._groups)
        self._stores_output = bool(ledger.transfer and ledger.transfer.stores_output)
        self._boundaries: dict[tuple[DecodeShape, bool], set[Boundary]] = {}
        self._skip: _Skip | None = None
        self._may_start = False
        self._unallocated: _Skip | None = None
        """The series whose tokens have no blocks until vLLM's next step."""
        self._refused: Any = None
        """The request for which the last step found no blocks."""
        self._last_state: object = None
        self._last_scheduled: dict[str, int] = {}
        self._scheduled_before: dict[str, int] = {}
        self._steady_steps = 0
        self.skipped_steps = 0
        allocate = manager.allocate_slots

        def allocate_and_note(request: Any, *args: Any, **kwargs: Any) -> Any:
            blocks = allocate(request, *args, **kwargs)
            if blocks is None:
                self._refused = request
            return blocks

        manager.allocate_slots = allocate_and_note

    def skip_step(self) -> StepBatch | None:
        """Skip the next step and return the work whose time passes in it, or None if vLLM has to run it."""
        if self._may_start:
            self._may_start = False
            self._skip = self._start()
            if self._skip and self._skip.crosses_blocks:
                self._unallocated = self._skip
        skip = self._skip
        if not skip or skip.steps == skip.limit:
            self.catch_up()
            self._refused = None
            return None
        self.count_step()
        return skip.batch.later_by((skip.steps - skip.shape.steps_in_flight) * skip.shape.output)

    def steps_ahead(self) -> tuple[StepBatch, range]:
        """Return a batch, and by how many tokens it is advanced in each step that can still be skipped."""
        if not (skip := self._skip):
            return StepBatch(), range(0)
        first, last = (steps - skip.shape.steps_in_flight for steps in (skip.steps + 1, skip.limit))
        tokens = skip.shape.output
        return skip.batch, range(first * tokens, last * tokens + 1, tokens)

    def count_step(self) -> None:
        """Count the next of the `steps_ahead` as skipped."""
        skip = self._skip
        assert skip
        skip.steps += 1
        self._ledger.count_computed(len(skip.requests) * skip.shape.scheduled)

    def catch_up(self) -> None:
        """Give the requests the tokens of the skipped steps. vLLM has to run the next step."""
        skip, self._skip, self._may_start = self._skip, None, False
        if not skip:
            return
        count = skip.steps * skip.shape.output
        outputs = self._ledger.worker.skip_steps(skip.steps, skip.shape.steps_in_flight)
        for request, tokens in zip(skip.requests, outputs, strict=True):
            request.append_output_token_ids(tokens)
            request.num_computed_tokens += count
            self._ledger.results[request.request_id].output_tokens += count
        for key in self._ledger.batches:
            self._ledger.batches[key] = skip.batch.later_by(count)
        self.skipped_steps += skip.steps

    def after_step(self, lookups: int) -> None:
        """Note that vLLM ran a step, after which its counters of queried tokens add up to `lookups`."""
        ledger = self._ledger
        scheduled = ledger.scheduled_tokens
        late, self._unallocated = self._unallocated, None
        if late and not all(one.request_id in scheduled or one.is_finished() for one in late.requests):
            raise RuntimeError("vLLM did not schedule every running request after skipped decode steps")
        self._scheduled_before, self._last_scheduled = self._last_scheduled, scheduled
        is_copying = ledger.bus.next_report_s is not None
        state = scheduled, len(self._scheduler.requests), lookups, ledger.bus.sent_copies, is_copying
        is_steady = state == self._last_state and not is_copying
        self._steady_steps = self._steady_steps + 1 if is_steady else 0
        self._last_state = state
        self._may_start = True

    def cache_usage(self) -> float | None:
        """Return the share of the cache in use if skipped steps have changed it, and otherwise None."""
        if not (skip := self._unallocated):
            return None
        free: int = self._pool.get_num_free_blocks() - sum(self._blocks_needed(skip, skip.steps))
        return 1.0 - free / int(self._pool.num_gpu_blocks - 1)

    def _start(self) -> _Skip | None:
        """Return the series of steps that can be skipped from here on, or None if there is none."""
        ledger = self._ledger
        chunks = ledger.worker.chunks
        if not (shape := self._decode_shape(chunks)):
            return None
        requests = [self._scheduler.requests[chunk.sequence.name] for chunk in chunks]
        has_queue = len(ledger.results) > len(requests)
        if not self._is_steady(shape, has_queue):
            return None
        # vLLM has to handle each request's last token, and near the end it drops speculative tokens.
        reserve = 1
        if shape.is_speculative:
            reserve += (1 + shape.steps_in_flight) * shape.scheduled + shape.allocates_ahead
        remaining = min(request.max_tokens - request.num_output_tokens for request in requests)
        limit = (remaining - reserve) // shape.output
        if limit < 1:
            return None
        with_margin = self._stores_output or self._may_hit_each_other(requests)
        positions = [request.num_computed_tokens for request in requests]
        crosses_blocks = not with_margin and self._may_cross_blocks()
        skip = _Skip(requests, positions, shape, ledger.last_batch, crosses_blocks, limit)
        if crosses_blocks:
            skip.limit = self._steps_with_blocks(skip)
        else:
            skip.limit = self._steps_within_blocks(skip, with_margin)
        return skip if skip.limit > 0 else None

    def _decode_shape(self, chunks: list[ScheduledChunk]) -> DecodeShape | None:
        """Return the shape of the last step if it decoded all running requests alike, and otherwise None."""
        ledger, scheduler = self._ledger, self._scheduler
        if not chunks or len(chunks) != len(scheduler.running) or len(ledger.batches) > 1:
            return None
        output, rejected = chunks[0].output, chunks[0].rejected
        for chunk in reversed(chunks):  # A request that prefills is usually the last.
            result = ledger.results.get(chunk.sequence.name)
            is_alike = chunk.is_decode and chunk.output == output and chunk.rejected == rejected
            if chunk.is_first or not (is_alike and result and result.output_tokens):
                return None
        return DecodeShape(
            scheduled=output + rejected,
            output=output,
            steps_in_flight=len(ledger.batches),
            frees_behind=releases.optional(scheduler.running[0], "num_in_flight_tokens"),
            allocates_ahead=scheduler.num_lookahead_tokens,
            hashes_ahead=releases.optional(scheduler, "num_hash_lookahead_tokens"),
        )

    def _is_steady(self, shape: DecodeShape, has_queue: bool) -> bool:
        """Return whether the next steps will repeat the last one."""
        scheduler = self._scheduler
        if self._ledger.transfer:
            # A KV connector looks a waiting request up in each step, which can change what it evicts.
            return not has_queue and self._steady_steps >= _STEADY_STEPS_WITH_A_CONNECTOR
        if has_queue:
            is_stuck = self._refused or len(scheduler.running) >= scheduler.max_num_running_reqs
            return bool(is_stuck and self._steady_steps)
        if shape.is_speculative:
            return self._steady_steps > 0
        # With async scheduling, a prompt's last blocks behind a window are freed in its second decode step.
        return self._only_allocates or self._last_scheduled.items() <= self._scheduled_before.items()

    def _may_hit_each_other(self, requests: list[Any]) -> bool:
        """Return whether another request may hit the output of a running one, as soon as it is cached."""
        indices = [int(request.request_id) for request in (*requests, self._refused) if request]
        prompts = set(map(self._plan.prompt_key, indices))
        return len(prompts) < len(indices) or not self._shared_replies.isdisjoint(indices)

    def _may_cross_blocks(self) -> bool:
        """Return whether blocks may be allocated late, because only their number matters.

        Other groups than full attention also free blocks while they decode, so the order matters too.
        """
        scheduler = self._scheduler
        if not self._only_allocates:
            return False
        # Evicting part of a waiting request's hit cannot let it in, if its whole prompt has to fit.
        return not self._refused or bool(
            releases.optional(scheduler, "scheduler_reserve_full_isl")
            and not releases.optional(scheduler, "cache_aware_window")
        )

    def _steps_within_blocks(self, skip: _Skip, with_margin: bool) -> int:
        """Return how many of the steps pass before a request allocates, caches or frees a block."""
        key = skip.shape, with_margin
        if key not in self._boundaries:
            groups = zip(self._groups, self._units, strict=True)
            self._boundaries[key] = {
                boundary for group, unit in groups for boundary in boundaries_of(group, unit, *key)
            }
        steps = (
            steps_before(boundary, skip.positions, skip.shape.output) for boundary in self._boundaries[key]
        )
        return min(skip.limit, *steps)

    def _steps_with_blocks(self, skip: _Skip) -> int:
        """Return for how many of the steps there are free blocks, with enough left for vLLM's next step."""
        limit, needed = skip.limit, self._blocks_needed(skip, skip.limit)
        # With async scheduling, vLLM would not schedule a request again whose last token is then in flight.
        if skip.shape.steps_in_flight and any(
            blocks and request.num_output_tokens + limit + 1 == request.max_tokens
            for request, blocks in zip(skip.requests, needed, strict=True)
        ):
            limit -= 1
        free = self._pool.get_num_free_blocks()
        if sum(needed) + len(needed) * len(self._units) * skip.shape.output <= free:
            return limit
        steps = range(2, limit + 2)
        return bisect.bisect_right(steps, free, key=lambda count: sum(self._blocks_needed(skip, count)))

    def _blocks_needed(self, skip: _Skip, steps: int) -> list[int]:
        """Return how many blocks each request allocates in the first `steps` steps after vLLM's last one."""
        shape = skip.shape
        tokens = (steps - 1) * shape.output + shape.scheduled + shape.allocates_ahead
        needed = [0] * len(skip.positions)
        for group, unit in enumerate(self._units):
            for index, chunk in enumerate(self._ledger.worker.chunks):
                blocks = -(-(skip.positions[index] + tokens) // unit)
                needed[index] += max(blocks - len(chunk.sequence.tables[group]), 0)
        return needed
