"""Running one side of a gate again on one case, with some settings of the other side."""

from dataclasses import dataclass, replace
from statistics import stdev

import msgspec
import numpy as np

from kvconform.cases.case import Case
from kvconform.deployments.deployment import Deployment
from kvconform.flags.parsing import Flag
from kvconform.gating.engines import SideEngines, as_startable
from kvconform.gating.fixes import Settings
from kvconform.gating.sides import EngineSide, Side
from kvconform.measuring.drivers import measure
from kvconform.measuring.recording import case_record
from kvconform.measuring.shrinking import Deadline
from kvconform.records.causes import CONNECTOR, LOAD_KEYS_BY_PART, Rerun
from kvconform.records.changes import cost_changes
from kvconform.records.compare import Comparison
from kvconform.records.cost import Cost, cost_of
from kvconform.records.metric_changes import MIN_SEEDS_TO_PASS

# A load with more output tokens than this is rerun with one seed, so that several settings fit the budget.
_LONG_LOAD_TOKENS = 100_000


class ValueReplaced(Exception):
    """Raised when a release starts, but resolves a flag to another value than the one it was given."""


@dataclass
class Reruns:
    """The reruns of a gate's two sides, which must end by a shared deadline."""

    comparison: Comparison
    old: Side
    new: EngineSide
    engines: SideEngines
    deadline: Deadline

    def rerun_new_side(self, name: str, undone: Settings, pins_sessions: bool = False) -> Rerun | None:
        """Rerun the new side with old settings. Return None if the old KV connector cannot be restored."""
        case = self.engines.case(self.new, name)
        if parts := [setting.option for setting in undone if not setting.is_flag]:
            if not (with_parts := self._with_old_parts(case, parts)):
                return None
            case = with_parts
        if pins_sessions:
            case = replace(case, uses_dp_balancer=False)
        flags = [setting.old_flag for setting in undone if setting.is_flag]
        is_one_value = (
            len(undone) == 1 and undone[0].old not in (None, "None") and not undone[0].is_old_refused
        )
        expected = {setting.key: str(setting.old) for setting in undone if setting.is_flag and is_one_value}
        return self._run(self.new, case, undone, flags, expected)

    def rerun_old_side(self, name: str, applied: Settings) -> Rerun | None:
        """Rerun the old side with new settings. Return None if kvconform cannot start the old side."""
        if not (old := as_startable(self.old)):
            return None
        return self._run(
            old, self.engines.case(old, name), applied, [setting.new_flag for setting in applied], {}
        )

    def excess_percent(self, name: str, cost: Cost | None = None) -> float:
        """Return how far a cost is too high, in percent. The default is the cost that the gate measured.

        Under load only the part above the policy's limit counts, since a rerun never equals the old side.
        """
        cost = cost or self.comparison.costs[name]
        policy = self.comparison.policy
        if not cost.load:
            return cost.percent
        excesses = [
            change.metric_change.percent - limit
            for change in cost_changes(name, cost)
            if change.metric_change and (limit := policy.limit_for(name, change.kind)) is not None
        ]
        # The first excess is that of prefill, which is far less noisy than TTFT. So the other metrics count
        # only if the gate measured no excess in prefill.
        measured_prefill_excess = self.comparison.costs[name].percent - (policy.limit_for(name, "hits") or 0)
        return excesses[0] if measured_prefill_excess > 0 else max(excesses)

    def noise(self, name: str) -> float:
        """Return how far chance may move the excess cost of a rerun, in percent."""
        cost = self.comparison.costs[name]
        if not cost.load or len(cost.prefill.by_seed) < 2:
            return 0
        is_about_prefill = cost.percent > (self.comparison.policy.limit_for(name, "hits") or 0)
        metric_change = cost.prefill if is_about_prefill else cost.load.ttft
        return float(2 * stdev(metric_change.by_seed) / np.sqrt(self._seeds(name)))

    def _with_old_parts(self, case: Case, parts: list[str]) -> Case | None:
        """Return the case with the old side's KV connector, replicas or routing, as `parts` says.

        Return None if the connector is needed and kvconform cannot start the old side.
        """
        if CONNECTOR in parts:
            if not (old := as_startable(self.old)):
                return None
            old_pool, pool = self.engines.case(old, case.id).deployment, case.deployment
            decode = None
            if pool.decode or old_pool.decode:
                decode = _with_connector_of(old_pool.decode or old_pool, pool.decode or pool)
            case = replace(case, deployment=replace(_with_connector_of(old_pool, pool), decode=decode))
        if case.load and (before := self.comparison.old.case(case.id).load):
            keys = [key for part in parts for key in LOAD_KEYS_BY_PART.get(part, ())]
            undone = {key: getattr(before.settings, key) for key in keys}
            case = replace(case, load=msgspec.structs.replace(case.load, **undone))
        return case

    def _seeds(self, name: str) -> int:
        load = self.comparison.costs[name].load
        if not load or load.new_runs[0].output_tokens > _LONG_LOAD_TOKENS:
            return 1
        return min(len(load.old_runs), MIN_SEEDS_TO_PASS)

    def _run(
        self, engine: EngineSide, case: Case, settings: Settings, flags: list[Flag], expected: dict[str, str]
    ) -> Rerun | None:
        """Measure a case with extra flags, and return its cost relative to the old side.

        Raise ValueReplaced unless the engine resolves its settings to the values in `expected`.
        """
        self.deadline.raise_if_expired()
        name = case.id
        prepared = self.engines.prepared(engine, case)
        seeds = self._seeds(name)
        before = self.comparison.old.case(name)
        with measure(prepared, self.engines.servers(engine), flags, self.deadline.pace) as evidence:
            resolved = evidence.description.settings
            if any(str(resolved.get(key)) != value for key, value in expected.items()):
                raise ValueReplaced
            evidence.observe(seeds, follows_kv=False)
        # A flag does not change how a request is rendered, so both sides count the old side's tokens.
        after = msgspec.structs.replace(case_record(evidence), rendering=before.rendering)
        if not (cost := cost_of(before.with_seeds(seeds), after)):
            return None
        assert before.hits
        assert after.hits
        is_restored = [
            new_hit >= old_hit
            for new_hit, old_hit in zip(after.hits.observed, before.hits.observed, strict=False)
        ]
        return Rerun(settings, cost, self.excess_percent(name, cost), len(is_restored), sum(is_restored))


def _with_connector_of(source: Deployment, pool: Deployment) -> Deployment:
    return replace(pool, connector=source.connector, env=source.env)
