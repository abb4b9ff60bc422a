"""Running one side of a gate again on one case, with some settings of the other side."""

from dataclasses import dataclass, replace
from statistics import stdev

import msgspec
import numpy as np

from kvconform.cases.case import Case
from kvconform.flags.parsing import Flag
from kvconform.gating.engines import SideEngines, startable
from kvconform.gating.fixes import Settings
from kvconform.gating.sides import EngineSide, Side
from kvconform.measuring.drivers import measure
from kvconform.measuring.recording import case_record
from kvconform.measuring.shrinking import Deadline
from kvconform.records.causes import CONNECTOR, REPLICAS, ROUTING, Rerun
from kvconform.records.changes import cost_changes
from kvconform.records.compare import Comparison
from kvconform.records.cost import Cost, cost_of
from kvconform.records.metric_changes import FEWEST_SEEDS

# A load with more output is rerun with one seed, so that the budget has room for several settings.
_LONG_LOAD_TOKENS = 100_000


class ValueReplaced(Exception):
    """The release started, but resolved a flag to another value than the one it was given."""


@dataclass
class Reruns:
    comparison: Comparison
    old: Side
    new: EngineSide
    engines: SideEngines
    deadline: Deadline

    def of_the_new_side(self, name: str, undone: Settings, pins_sessions: bool = False) -> Rerun | None:
        """Run the new side with old settings. Return None if those include a part that cannot be had."""
        case = self.engines.case(self.new, name)
        if parts := [one.option for one in undone if not one.is_flag]:
            if not (with_parts := self._with_old_parts(case, parts)):
                return None
            case = with_parts
        if pins_sessions:
            case = replace(case, is_balanced=False)
        flags = [one.undone for one in undone if one.is_flag]
        is_one_value = (
            len(undone) == 1 and undone[0].old not in (None, "None") and not undone[0].is_old_refused
        )
        expected = {one.key: str(one.old) for one in undone if one.is_flag and is_one_value}
        return self._run(self.new, case, undone, flags, expected)

    def of_the_old_side(self, name: str, applied: Settings) -> Rerun | None:
        """Run the old side with new settings. Return None if kvconform cannot start it."""
        if not (old := startable(self.old)):
            return None
        return self._run(old, self.engines.case(old, name), applied, [one.applied for one in applied], {})

    def harm(self, name: str, cost: Cost | None = None) -> float:
        """Return by how many percent a cost is too high, by default the one that the gate measured.

        Under load that is beyond the policy's limit, since a rerun there never equals the old side.
        """
        cost, policy = cost or self.comparison.costs[name], self.comparison.policy
        if not cost.load:
            return cost.percent
        excesses = [
            change.shift.percent - limit
            for change in cost_changes(name, cost)
            if change.shift and (limit := policy.limit_for(name, change.kind)) is not None
        ]
        # The first is that of prefill, which is far less noisy than TTFT. So TTFT counts only without it.
        measured = self.comparison.costs[name].percent - (policy.limit_for(name, "hits") or 0)
        return excesses[0] if measured > 0 else max(excesses)

    def noise(self, name: str) -> float:
        """Return how far chance may move the harm of a rerun."""
        cost = self.comparison.costs[name]
        if not cost.load or len(cost.prefill.by_seed) < 2:
            return 0
        is_about_prefill = cost.percent > (self.comparison.policy.limit_for(name, "hits") or 0)
        shift = cost.prefill if is_about_prefill else cost.load.first_token
        return float(2 * stdev(shift.by_seed) / np.sqrt(self._seeds(name)))

    def _with_old_parts(self, case: Case, parts: list[str]) -> Case | None:
        if CONNECTOR in parts:
            if not (old := startable(self.old)):
                return None
            was = self.engines.case(old, case.id).deployment
            case = replace(case, deployment=replace(case.deployment, tier=was.tier, env=was.env))
        if case.load and (before := self.comparison.old.case(case.id).load):
            keys = [key for part, key in ((REPLICAS, "replicas"), (ROUTING, "routing")) if part in parts]
            undone = {key: getattr(before.settings, key) for key in keys}
            case = replace(case, load=msgspec.structs.replace(case.load, **undone))
        return case

    def _seeds(self, name: str) -> int:
        load = self.comparison.costs[name].load
        if not load or load.new_runs[0].output_tokens > _LONG_LOAD_TOKENS:
            return 1
        return min(len(load.old_runs), FEWEST_SEEDS)

    def _run(
        self, engine: EngineSide, case: Case, settings: Settings, flags: list[Flag], expected: dict[str, str]
    ) -> Rerun | None:
        """`expected` has the settings that the flags must resolve to."""
        self.deadline.keep()
        name, prepared = case.id, self.engines.prepared(engine, case)
        seeds, before = self._seeds(name), self.comparison.old.case(name)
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
            now >= was for now, was in zip(after.hits.observed, before.hits.observed, strict=False)
        ]
        return Rerun(settings, cost, self.harm(name, cost), len(is_restored), sum(is_restored))
