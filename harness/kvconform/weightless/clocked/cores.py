"""One of the release's engine cores, stepped by us in place of its own loop."""

from collections.abc import Callable
from typing import Any

from .. import releases
from .ledger import Ledger, Row
from .plan import Plan
from .speed import Batch

_MOST_EMPTY_STEPS = 1000
# Between two tokens of output, a core computes no open request this many times over.
_MOST_RECOMPUTES = 10


class Stall(Exception):
    """The core will not end its requests. The message says how that shows."""


class Core:
    def __init__(
        self, number: int, engine: Any, ledger: Ledger, request: Callable[[str, list[int], int, float], Any]
    ) -> None:
        self.number, self.engine, self.ledger, self._request = number, engine, ledger, request
        self.stats: Any = None
        """The scheduler's latest."""
        self.queried_tokens = self.hit_tokens = 0
        self.held_when_idle = 0.0
        self._handled: Batch | None = None
        self._outputs: list[Any] = []
        self._empty_steps = self._computed_at_last_output = self._open_tokens = 0
        update = engine.scheduler.update_from_output

        # A step's time passes when its output is handled. With async scheduling that is a step later.
        def note_and_update(step: Any, *args: Any, **named: Any) -> Any:
            self._handled = ledger.batches.pop(id(step), None) or Batch()
            return update(step, *args, **named)

        engine.scheduler.update_from_output = note_and_update

    @property
    def is_busy(self) -> bool:
        return bool(self.ledger.rows or self.engine.batch_queue or self.engine.scheduler.has_requests())

    def add(self, plan: Plan, row: Row) -> None:
        name, prompt, output = str(row.index), plan.prompts[row.index], plan.outputs[row.index]
        self.ledger.rows[name] = row
        self._open_tokens += prompt + output
        request = self._request(name, plan.tokens(row.index, 0, prompt), output, row.sent_s)
        self.engine.add_request(*self.engine.preprocess_add_request(request))

    def step(self) -> Batch | None:
        """The work whose output came back, if any did."""
        computed, self._handled = self.ledger.computed_tokens, None
        outputs, has_executed = self.engine.step_fn()
        self.engine.post_step(has_executed)
        self._outputs = []
        for message in (outputs or {}).values():
            self._outputs += message.outputs
            if message.scheduler_stats:
                self._count(message.scheduler_stats)
        if not (self._handled and self._handled.has_work) and any(one.new_token_ids for one in self._outputs):
            raise LookupError("tokens came from a step that we did not see handled, and so cannot time")
        self._empty_steps = 0 if self.ledger.computed_tokens > computed else self._empty_steps + 1
        return self._handled

    def _count(self, stats: Any) -> None:
        self.stats = stats
        self.queried_tokens += stats.prefix_cache_stats.queries
        self.hit_tokens += stats.prefix_cache_stats.hits
        if in_a_tier := releases.optional(stats, "connector_prefix_cache_stats"):
            self.hit_tokens += in_a_tier.hits

    def deliver(self, plan: Plan, now: float) -> list[Row]:
        """Hands out the last step's output, and gives the requests that it ends."""
        rows, ended = self.ledger.rows, []
        for output in self._outputs:
            if (row := rows.get(output.request_id)) is None:
                raise Stall(f"request {output.request_id} got output after its end")
            if row.first_s is None:
                if (cached := releases.cached_tokens(output)) is not None:
                    row.reported_hit = cached
                row.first_s = now if output.new_token_ids else None
            row.output_tokens += len(output.new_token_ids)
            if output.finish_reason is not None:
                row.end_s = now
                ended.append(row)
            elif row.output_tokens > plan.outputs[row.index]:
                raise Stall(f"request {row.index} went on past its {plan.outputs[row.index]} tokens")
        self._require_progress()
        for row in ended:
            self.ledger.ended(str(row.index))
            self._open_tokens -= plan.prompts[row.index] + plan.outputs[row.index]
        if not self.is_busy:
            self._empty_steps = 0
            self.held_when_idle = max(self.held_when_idle, self.stats.kv_cache_usage)
        return ended

    def _require_progress(self) -> None:
        computed, count = self.ledger.computed_tokens, len(self.ledger.rows)
        if self._outputs or not count:
            self._computed_at_last_output = computed
        if self._empty_steps > _MOST_EMPTY_STEPS:
            raise Stall(f"it computed nothing in {_MOST_EMPTY_STEPS:,} steps, with {count} requests open")
        if (since := computed - self._computed_at_last_output) > _MOST_RECOMPUTES * self._open_tokens:
            raise Stall(f"it computed {since:,} tokens and gave no output, with {count} requests open")
