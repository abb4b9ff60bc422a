"""One of the release's engine cores, stepped by us in place of its own loop."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from unittest import mock

from .. import releases
from ..protocol import EngineTotals, RequestResult
from .ledger import RequestLedger
from .plan import TrafficPlan
from .sidecar import LmcacheSidecar
from .step_times import StepBatch

Handover = dict[str, Any] | None
"""The `kv_transfer_params` by which a request goes from the prefill to the decode pool."""
_MOST_EMPTY_STEPS = 1000
# Between two tokens of output, a core computes no open request this many times over.
_MOST_RECOMPUTES = 10
_STEPS_TO_HEAR = 3  # of what a worker reports, with async scheduling
_STEPS_TO_SETTLE = 20


class Stall(Exception):
    """The core will not end its requests. The message says how that shows."""


class SimulatedCore:
    def __init__(
        self,
        number: int,
        engine: Any,
        ledger: RequestLedger,
        request: Callable[[str, list[int], int, float, Handover], Any],
        sidecar: LmcacheSidecar | None = None,
    ) -> None:
        self.number, self.engine, self.ledger, self._request = number, engine, ledger, request
        self.bus, self._sidecar = ledger.bus, sidecar
        self.stats: Any = None
        """The scheduler's latest."""
        self._counters: Counter[str] = Counter(queries=0, hits=0, external_queries=0, external_hits=0)
        self.held_when_idle = 0.0
        self.locks: int | None = None
        self.negative_counter: str | None = None
        self._handled: StepBatch | None = None
        self._outputs: list[Any] = []
        self._aborted: set[str] = set()
        self._empty_steps = self._quiet_steps = self._computed_at_last_output = self._open_tokens = 0
        update = engine.scheduler.update_from_output

        # A step's time passes when its output is handled. With async scheduling that is a step later.
        def note_and_update(step: Any, *args: Any, **named: Any) -> Any:
            self._handled = ledger.batches.pop(id(step), None) or StepBatch()
            return update(step, *args, **named)

        engine.scheduler.update_from_output = note_and_update

    @property
    def is_busy(self) -> bool:
        return bool(self.ledger.rows or self.engine.batch_queue or self.engine.scheduler.has_requests())

    @property
    def is_at_rest(self) -> bool:
        """Nothing has come to it for some steps, and so it has acted on all that did."""
        return not self.is_busy or self._quiet_steps > _STEPS_TO_HEAR

    def add(self, plan: TrafficPlan, row: RequestResult, handover: Handover = None) -> None:
        name, prompt = str(row.index), plan.prompts[row.index]
        self.ledger.rows[name] = row
        self._open_tokens += prompt + row.asked_tokens
        self._quiet_steps = 0
        request = self._request(
            name, plan.tokens(row.index, 0, prompt), row.asked_tokens, row.sent_s, handover
        )
        self.engine.add_request(*self.engine.preprocess_add_request(request))

    def abort(self, index: int, now: float) -> RequestResult | None:
        """None if it has ended already."""
        if row := self.ledger.rows.get(name := str(index)):
            self.engine.abort_requests([name])
            row.end_s, row.cut_short_by, self._quiet_steps = now, "abort", 0
            self._aborted.add(name)
            self.ledger.ended(name)
        return row

    def reset(self, with_running: bool) -> None:
        self._quiet_steps, self._computed_at_last_output = 0, self.ledger.computed_tokens
        with suppress(RuntimeError):  # a server gives its caller that error, and goes on
            releases.reset_caches(self.engine, with_running)

    def step(self, now: float) -> StepBatch | None:
        """The work whose output came back, if any did."""
        computed, awaited, self._handled = self.ledger.computed_tokens, self.bus.next_report_s, None
        self.bus.advance(now)
        if self._sidecar:
            self._sidecar.advance(now)
        outputs, has_executed = self.engine.step_fn()
        self.engine.post_step(has_executed)
        self._outputs = []
        for message in (outputs or {}).values():
            self._outputs += [one for one in message.outputs if one.request_id not in self._aborted]
            if message.scheduler_stats:
                self._count(message.scheduler_stats)
        if not (self._handled and self._handled.has_work) and any(one.new_token_ids for one in self._outputs):
            raise LookupError("tokens came from a step that we did not see handled, and so cannot time")
        has_computed = self.ledger.computed_tokens > computed
        self._empty_steps = 0 if has_computed else self._empty_steps + 1
        self._quiet_steps = 0 if has_computed or awaited != self.bus.next_report_s else self._quiet_steps + 1
        return self._handled

    def _count(self, stats: Any) -> None:
        self.stats, own = stats, stats.prefix_cache_stats
        in_a_tier = releases.optional(stats, "connector_prefix_cache_stats")
        self._counters["queries"] += own.queries
        self._counters["hits"] += own.hits
        if in_a_tier:
            self._counters["external_queries"] += in_a_tier.queries
            self._counters["external_hits"] += in_a_tier.hits
        for name, counts in (("prefix cache", own), ("external prefix cache", in_a_tier)):
            if counts and min(counts.queries, counts.hits) < 0:
                self.negative_counter = (
                    f"the {name}'s queries and hits grew by {counts.queries} and {counts.hits}"
                )

    def deliver(
        self, plan: TrafficPlan, now: float, is_waiting: bool = False
    ) -> list[tuple[RequestResult, Handover]]:
        """Hands out the last step's output, and gives the requests that it ends."""
        rows, ended = self.ledger.rows, []
        for output in self._outputs:
            if (row := rows.get(output.request_id)) is None:
                raise Stall(f"request {output.request_id} got output after its end")
            if row.first_token_s is None:
                self._note_usage(row, output, plan.prompts[row.index])
                row.first_token_s = now if output.new_token_ids else None
            row.output_tokens += len(output.new_token_ids)
            if output.finish_reason is not None:
                row.end_s, row.cut_short_by = now, "error" if str(output.finish_reason) == "error" else None
                ended.append((row, releases.optional(output, "kv_transfer_params")))
            elif row.output_tokens > row.asked_tokens:
                raise Stall(f"request {row.index} went on past its {row.asked_tokens} tokens")
        self._empty_steps *= not is_waiting
        self._require_progress()
        for row, _ in ended:
            self.ledger.ended(str(row.index))
            self._open_tokens -= plan.prompts[row.index] + row.asked_tokens
        if not self.is_busy:
            self._empty_steps = 0
            # A tier may hold blocks for a copy whose end the engine hears of only at its next step.
            if not self.ledger.transfer:
                self.held_when_idle = max(self.held_when_idle, self.stats.kv_cache_usage)
        return ended

    def _note_usage(self, row: RequestResult, output: Any, prompt: int) -> None:
        if usage := releases.cached_tokens(output):
            row.reported_hit, row.external_hit = usage
        if output.new_token_ids:
            for name, count in releases.prompt_counters(output, prompt).items():
                if count < 0:
                    self.negative_counter = f"request {row.index} adds {count} to the prompt tokens' {name}"

    def _require_progress(self) -> None:
        computed, count = self.ledger.computed_tokens, len(self.ledger.rows)
        if self._outputs or not count:
            self._computed_at_last_output = computed
        if self._empty_steps > _MOST_EMPTY_STEPS:
            raise Stall(f"it computed nothing in {_MOST_EMPTY_STEPS:,} steps, with {self._open_requests()}")
        if (since := computed - self._computed_at_last_output) > _MOST_RECOMPUTES * self._open_tokens:
            raise Stall(f"it computed {since:,} tokens and gave no output, with {self._open_requests()}")

    def _open_requests(self) -> str:
        """With the states of those that hold KV, which tell one deadlock from another."""
        requests = self.engine.scheduler.requests.values()
        holding = Counter(str(one.status) for one in requests if one.num_computed_tokens)
        states = " and ".join(f"{count} {state}" for state, count in sorted(holding.items()))
        return f"{len(self.ledger.rows)} requests open" + f", of which {states} hold KV" * bool(holding)

    def totals(self) -> EngineTotals:
        return EngineTotals(
            counters=dict(self._counters),
            negative_counter=self.negative_counter,
            held_when_idle=self.held_when_idle,
            locks=self.locks,
            may_evict_from_s=self.ledger.may_evict_from_s,
            why_kv_is_unchecked=self.ledger.why_kv_is_unchecked,
            failed_fetches=self.bus.failures,
            computed_tokens=self.ledger.computed_tokens,
            blocks_used=len(self.ledger.used_blocks - {0}),  # block 0 is vLLM's null block
            disk_tokens=self.ledger.disk_tokens,
        )

    def settle(self) -> None:
        """At the end, a core with a tier takes the steps that its next request would bring."""
        if not self.ledger.transfer:
            return
        with mock.patch.object(self.engine.scheduler, "has_requests", return_value=True):
            for _ in range(_STEPS_TO_SETTLE):
                self.step(self.bus.now + 1000)
        self.held_when_idle = self.stats.kv_cache_usage
        in_the_engine = self.ledger.transfer.locks(self.engine.scheduler.connector)
        self.locks = in_the_engine + (self._sidecar.locks() if self._sidecar else 0)
