"""Wraps one of the release's engine cores, which kvconform steps in place of the core's busy loop."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from unittest import mock

from .. import releases
from ..protocol import EngineTotals, RequestResult
from .kv_events import EventIndex
from .ledger import RequestLedger
from .plan import TrafficPlan
from .preemptions import watch_preemptions
from .sidecar import LmcacheSidecar
from .skipping import DecodeSkipper
from .step_times import StepBatch

KvTransferParams = dict[str, Any] | None
"""The `kv_transfer_params` with which a request moves from the prefill pool to the decode pool."""
_MAX_EMPTY_STEPS = 1000
# A core has stalled if it computes its open requests this many times over without any output.
_MAX_RECOMPUTES = 10
_REPORT_LATENCY_STEPS = 3  # With async scheduling, a worker's report takes this many steps to take effect.
_STEPS_TO_SETTLE = 20


class Stall(Exception):
    """The error for a core that will never finish its requests. The message describes the symptom."""


class SimulatedCore:
    """One vLLM `EngineCore` that is stepped on the virtual clock, with its counters and stall detection."""

    def __init__(
        self,
        number: int,
        engine: Any,
        ledger: RequestLedger,
        make_request: Callable[[str, Any, int, float, KvTransferParams], Any],
        sidecar: LmcacheSidecar | None = None,
    ) -> None:
        self.number = number
        self.engine = engine
        self.ledger = ledger
        self.bus = ledger.bus
        self._make_request = make_request
        self._sidecar = sidecar
        self.skipper: DecodeSkipper | None = None
        self.on_first_token: Callable[[int, float], None] | None = None
        """A router's callback, which gets a request's index and the time."""
        self._event_index: EventIndex | None = None
        self._published: list[Any] = []
        self._has_skipped_step = False
        self.stats: Any = None
        """The scheduler's latest statistics."""
        self._counters: Counter[str] = Counter(queries=0, hits=0, external_queries=0, external_hits=0)
        self.held_when_idle = 0.0
        self.locks: int | None = None
        self.negative_counter: str | None = None
        self._handled_batch: StepBatch | None = None
        self._outputs: list[Any] = []
        self._aborted: set[str] = set()
        self._engine_requests: dict[str, Any] = {}
        self._empty_steps = self._quiet_steps = self._computed_at_last_output = self._open_tokens = 0
        update = engine.scheduler.update_from_output

        # A step's time passes when its output is handled, which with async scheduling is one step later.
        def record_and_update(scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
            self._handled_batch = ledger.batches.pop(id(scheduler_output), None) or StepBatch()
            return update(scheduler_output, *args, **kwargs)

        engine.scheduler.update_from_output = record_and_update
        self._are_preemptions_watched = watch_preemptions(engine.scheduler, ledger.on_futile_preemption)

    @property
    def is_busy(self) -> bool:
        return bool(self.ledger.results or self.engine.batch_queue or self.engine.scheduler.has_requests())

    @property
    def is_quiescent(self) -> bool:
        """Return whether the core is idle, or has had enough steps to act on everything that it has seen."""
        return not self.is_busy or self._quiet_steps > _REPORT_LATENCY_STEPS

    @property
    def cache_usage(self) -> float:
        """The share of the KV cache that running requests hold."""
        usage = self.skipper.cache_usage() if self.skipper else None
        if usage is None:
            usage = self.stats.kv_cache_usage if self.stats else 0
        return usage

    @property
    def waiting_requests(self) -> int:
        return int(self.stats.num_waiting_reqs) if self.stats else 0

    def index_events(self) -> EventIndex:
        """Return an index that gets the KV events which the scheduler publishes, each at its step's end."""
        if self._event_index:
            return self._event_index
        scheduler, groups = self.engine.scheduler, self.ledger.worker.groups
        group = next((number for number, one in enumerate(groups) if one.kind == "full_attention"), 0)
        block_size = scheduler.kv_cache_manager.coordinator.single_type_managers[group].block_size
        self._event_index = EventIndex(block_size, group)
        scheduler.kv_event_publisher.publish = lambda batch: self._published.extend(batch.events)
        return self._event_index

    def add(self, plan: TrafficPlan, result: RequestResult, transfer_params: KvTransferParams = None) -> None:
        """Submit the request that `result` belongs to. `result` is filled in as the request runs."""
        if self.skipper:
            self.skipper.catch_up()
        request_id = str(result.index)
        prompt_tokens = plan.prompts[result.index]
        self.ledger.results[request_id] = result
        self._open_tokens += prompt_tokens + result.requested_tokens
        self._quiet_steps = 0
        request = self._make_request(
            request_id,
            plan.prompt(result.index),
            result.requested_tokens,
            result.sent_s,
            plan.transfer_params(result.index) | (transfer_params or {}) or None,
        )
        engine_request, *other_arguments = self.engine.preprocess_add_request(request)
        self._engine_requests[request_id] = engine_request
        self.engine.add_request(engine_request, *other_arguments)

    def abort(self, index: int, now: float) -> RequestResult | None:
        """Abort a request and return its result, or return None if the request has already ended."""
        request_id = str(index)
        if result := self.ledger.results.get(request_id):
            self.engine.abort_requests([request_id])
            result.end_s, result.cut_short_by = now, "abort"
            self._quiet_steps = 0
            self._aborted.add(request_id)
            del self._engine_requests[request_id]
            self.ledger.on_request_end(request_id)
        return result

    def reset(self, with_running: bool) -> None:
        """Reset the core's caches. With `with_running`, the running requests are preempted first."""
        self._quiet_steps = 0
        self._computed_at_last_output = self.ledger.computed_tokens
        with suppress(RuntimeError):  # A server returns this error to its client and keeps running.
            releases.reset_caches(self.engine, with_running)

    def advance(self, now: float) -> None:
        """Move the clocks of the core's copies and of its LMCache server forward to `now`."""
        self.bus.advance(now)
        if self._sidecar:
            self._sidecar.advance(now)

    def step(self, now: float) -> StepBatch | None:
        """Step the engine once, and return the batch whose output the scheduler handled, if there is one."""
        report_due_before = self.bus.next_report_s
        self.advance(now)
        skipped_batch = self.skipper.skip_step() if self.skipper else None
        follows_skipped_steps, self._has_skipped_step = self._has_skipped_step, bool(skipped_batch)
        if skipped_batch:
            return skipped_batch
        computed_before = self.ledger.computed_tokens
        if follows_skipped_steps:  # Each of them gave output.
            self._computed_at_last_output = computed_before
        self._handled_batch = None
        outputs, has_executed = self.engine.step_fn()
        self.engine.post_step(has_executed)
        self._outputs = []
        for message in (outputs or {}).values():
            self._outputs += [output for output in message.outputs if output.request_id not in self._aborted]
            if message.scheduler_stats:
                self._add_stats(message.scheduler_stats)
        has_handled_work = self._handled_batch and self._handled_batch.has_work
        if not has_handled_work and any(output.new_token_ids for output in self._outputs):
            raise LookupError(
                "kvconform cannot time a step that returned tokens, "
                "because it did not see vLLM's scheduler handle the step's output"
            )
        has_computed = self.ledger.computed_tokens > computed_before
        self._empty_steps = 0 if has_computed else self._empty_steps + 1
        self._quiet_steps = (
            0 if has_computed or report_due_before != self.bus.next_report_s else self._quiet_steps + 1
        )
        if self.skipper:
            self.skipper.after_step(self._counters["queries"])
        return self._handled_batch

    def _add_stats(self, stats: Any) -> None:
        """Add one step's scheduler statistics to the counters, and record any negative increment."""
        self.stats = stats
        local = stats.prefix_cache_stats
        external = releases.optional(stats, "connector_prefix_cache_stats")
        self._counters["queries"] += local.queries
        self._counters["hits"] += local.hits
        if external:
            self._counters["external_queries"] += external.queries
            self._counters["external_hits"] += external.hits
        for name, counts in (("prefix cache", local), ("external prefix cache", external)):
            if counts and min(counts.queries, counts.hits) < 0:
                self.negative_counter = (
                    f"a counter went down: in one step, the {name}'s queries and hits "
                    f"grew by {counts.queries} and {counts.hits}"
                )

    def deliver(
        self, plan: TrafficPlan, now: float, is_waiting: bool = False
    ) -> list[tuple[RequestResult, KvTransferParams]]:
        """Apply the last step's outputs to the requests' results, and return the requests that ended.

        `is_waiting` means that the core is waiting for a copy or for the decode pool, which is not a stall.
        """
        if self._has_skipped_step:
            return []
        if self._handled_batch:
            self.ledger.on_step_end(self._handled_batch, now)
        if self._published and self._event_index:
            self._event_index.receive(self._published, now)
            self._published = []
        results, ended = self.ledger.results, []
        for output in self._outputs:
            if (result := results.get(output.request_id)) is None:
                raise Stall(f"request {output.request_id} got more output after it had ended")
            if result.first_token_s is None:
                self._record_usage(result, output, plan.prompts[result.index])
                result.first_token_s = now if output.new_token_ids else None
                if output.new_token_ids and self.on_first_token:
                    self.on_first_token(result.index, now)
            result.output_tokens += len(output.new_token_ids)
            if output.finish_reason is not None:
                result.end_s = now
                result.cut_short_by = "error" if str(output.finish_reason) == "error" else None
                ended.append((result, releases.optional(output, "kv_transfer_params")))
            elif result.output_tokens > result.requested_tokens:
                raise Stall(
                    f"request {result.index} went on past its limit "
                    f"of {result.requested_tokens} output tokens"
                )
        if is_waiting:
            self._empty_steps = 0
        self._require_progress()
        for result, _ in ended:
            self.ledger.on_request_end(str(result.index))
            del self._engine_requests[str(result.index)]
            self._open_tokens -= plan.prompts[result.index] + result.requested_tokens
        if not self.is_busy:
            self._empty_steps = 0
            # A KV connector may hold blocks for a copy whose end the engine learns of only at its next step.
            if not self.ledger.transfer:
                self.held_when_idle = max(self.held_when_idle, self.stats.kv_cache_usage)
        return ended

    def _record_usage(self, result: RequestResult, output: Any, prompt_tokens: int) -> None:
        request = self._engine_requests[output.request_id]
        if usage := releases.reported_hits(output, request, prompt_tokens, self.ledger.block_size):
            result.reported_hit, result.external_hit = usage
        if output.new_token_ids:
            for name, count in releases.prompt_counters(output, prompt_tokens).items():
                if count < 0:
                    self.negative_counter = (
                        f"a counter went down: request {result.index} adds {count} "
                        f"to the prompt tokens' {name}"
                    )

    def _require_progress(self) -> None:
        """Raise `Stall` if the core keeps stepping without computing, or computing without any output."""
        computed, open_count = self.ledger.computed_tokens, len(self.ledger.results)
        if self._outputs or not open_count:
            self._computed_at_last_output = computed
        if self._empty_steps > _MAX_EMPTY_STEPS:
            raise Stall(f"it computed nothing in {_MAX_EMPTY_STEPS:,} steps, with {self._open_summary()}")
        if (tokens := computed - self._computed_at_last_output) > _MAX_RECOMPUTES * self._open_tokens:
            raise Stall(f"it computed {tokens:,} tokens and gave no output, with {self._open_summary()}")

    def _open_summary(self) -> str:
        """Describe the open requests, with the statuses of those that hold KV, to tell deadlocks apart."""
        requests = self.engine.scheduler.requests.values()
        holding = Counter(str(request.status) for request in requests if request.num_computed_tokens)
        statuses = " and ".join(f"{count} {status}" for status, count in sorted(holding.items()))
        description = f"{len(self.ledger.results)} requests open"
        if holding:
            description += f", of which {statuses} hold KV"
        return description

    def totals(self) -> EngineTotals:
        return EngineTotals(
            counters=dict(self._counters),
            negative_counter=self.negative_counter,
            idle_cache_usage=self.held_when_idle,
            locks=self.locks,
            may_evict_from_s=self.ledger.may_evict_from_s,
            why_kv_is_unchecked=self.ledger.why_kv_is_unchecked,
            are_preemptions_watched=self._are_preemptions_watched,
            longest_copy_s=self.bus.longest_copy_s,
            failed_fetches=self.bus.failed_fetches,
            computed_tokens=self.ledger.computed_tokens,
            blocks_used=len(self.ledger.used_blocks - {0}),  # block 0 is vLLM's null block
            disk_tokens=self.ledger.disk_tokens,
        )

    def finish_copies(self, step_s: float, steps: int) -> None:
        """Take the steps that an idle core's next request would cause, so that its copies end."""
        if self.ledger.transfer:
            with mock.patch.object(self.engine.scheduler, "has_requests", return_value=True):
                for _ in range(steps):
                    self.step(self.bus.now + step_s)

    def settle(self) -> None:
        """Let the KV connector finish its copies after the run."""
        self.finish_copies(1000, _STEPS_TO_SETTLE)

    def count_what_is_held(self) -> None:
        """Count the blocks and chunks that are still held, once all cores that share a tier have settled."""
        if not self.ledger.transfer:
            return
        self.held_when_idle = self.stats.kv_cache_usage
        engine_locks = self.ledger.transfer.count_locks(self.engine.scheduler.connector)
        self.locks = engine_locks + (self._sidecar.count_locks() if self._sidecar else 0)
