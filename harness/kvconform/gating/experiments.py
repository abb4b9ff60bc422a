"""Finding the cause of a loss by reruns: with old settings, with new ones, and on ever fewer requests."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from kvconform.cases.case import Case
from kvconform.cases.prepared import PreparedCase
from kvconform.cases.shrunk_files import ShrunkCase
from kvconform.engines.target import Target
from kvconform.errors import ReleaseFailure, UnknownFlag
from kvconform.gating.engines import SideEngines, startable
from kvconform.gating.fixes import Settings, best_of, trials
from kvconform.gating.reruns import Reruns, ValueReplaced
from kvconform.gating.sides import EngineSide, Side
from kvconform.measuring.served import ServedEvidence
from kvconform.measuring.shrinking import (
    RANKS_WOULD_MOVE,
    RERUN_FAILURES,
    Deadline,
    OutOfTime,
    fewest_requests,
    up_to_the_first,
    written,
)
from kvconform.records.causes import (
    ChangedSetting,
    Diagnosis,
    Rerun,
    SmallestCase,
    cases_to_diagnose,
    changed_settings,
)
from kvconform.records.compare import Comparison
from kvconform.support.progress import ProgressMeter, ProgressStatus
from kvconform.traces.trace import Ints, Trace

# How much of a loss a new value must cause on the old side: to count as a cause, and to end the search.
_LEAST_SHARE, _WHOLE_SHARE = 0.25, 0.95


class _Explained(Exception):
    """A setting that cannot be undone accounts for the whole loss, so no other is worth a rerun."""


def diagnose(
    comparison: Comparison,
    sides: tuple[Side, Side],
    engines: SideEngines,
    budget_s: float,
    shrink_budget_s: float,
    out: Path,
) -> list[Diagnosis]:
    names = cases_to_diagnose(comparison)
    if not (names and (new := startable(sides[1]))):
        return [Diagnosis(name, why_untried="kvconform cannot start the new side") for name in names]
    experiments = _Experiments(Reruns(comparison, sides[0], new, engines, Deadline.after(budget_s)), budget_s)
    with ProgressMeter(new.name, "s of the budget", experiments.status):
        found = list(map(experiments.cause, names))
        experiments.allow(shrink_budget_s)
        for place, one in enumerate(found):
            is_explained = one.best or one.pinned or one.reproduced
            if one.case in comparison.deciding and not (
                is_explained or one.why_untried or one.why_unfinished
            ):
                found[place] = replace(one, smallest=experiments.smallest(one.case, out))
    return found


class _Experiments:
    def __init__(self, reruns: Reruns, budget_s: float) -> None:
        self._reruns, self._comparison, self._budget_s = reruns, reruns.comparison, budget_s
        self._helped: list[Settings] = []
        self._refused: dict[str, list[ChangedSetting]] = defaultdict(list)
        self._reproduced: dict[str, list[Rerun]] = defaultdict(list)
        self._activity = "looking for the cause"

    def status(self) -> ProgressStatus:
        spent_s = self._budget_s - self._reruns.deadline.seconds_left
        return ProgressStatus(self._activity, int(spent_s), int(self._budget_s))

    def allow(self, seconds: float) -> None:
        self._budget_s, self._reruns.deadline = seconds, Deadline.after(seconds)

    def cause(self, name: str) -> Diagnosis:
        before, after = self._comparison.old.case(name), self._comparison.new.case(name)
        if any(change.kind == "rendering" and change.case == name for change in self._comparison.changes):
            return Diagnosis(name, why_untried="the two sides render its requests differently")
        if before.dataset != after.dataset:
            return Diagnosis(name, why_untried="the two sides were sent different requests")
        if not (before.deployment and before.deployment.settings):
            return Diagnosis(name, why_untried="the old record has no settings. Give its release instead")
        found = Diagnosis(name)
        # Otherwise chance would make any setting look like a part of the fix.
        helps_below = max(self._reruns.harm(name) - self._reruns.noise(name), 1e-9)
        try:
            if self._reruns.engines.case(self._reruns.new, name).is_balanced:
                pinned = self._undo(name, (), pins_sessions=True)
                found = replace(found, pinned=pinned if pinned and pinned.harm < helps_below else None)
            changed, harm = changed_settings(self._comparison, name), self._reruns.harm(name)
            for rerun in trials(changed, self._helped, harm, lambda undone: self._try(name, undone)):
                if rerun.harm < helps_below:
                    found = replace(found, best=best_of([*filter(None, [found.best]), rerun]), pinned=None)
        except _Explained:
            pass
        except OutOfTime:
            found = replace(found, why_unfinished="--remedy-budget is spent")
        if found.best and found.best.settings not in self._helped:
            self._helped.append(found.best.settings)
        is_fixed = found.best and found.best.harm <= 0
        reproduced = max(self._reproduced[name], key=lambda rerun: rerun.cost.percent, default=None)
        return replace(found, reproduced=None if is_fixed else reproduced, refused=tuple(self._refused[name]))

    def _try(self, name: str, settings: Settings) -> Rerun | None:
        """Undo settings on the new side. If it cannot take an old value, give the old side the new one."""
        rerun, loss = self._undo(name, settings), self._comparison.costs[name].percent
        if rerun and rerun.harm < self._reruns.harm(name):
            return rerun
        if len(settings) == 1 and settings[0] in self._refused[name] and loss > 0:
            reproduced = self._apply(name, settings[0])
            if reproduced and reproduced.cost.percent > max(_LEAST_SHARE * loss, self._reruns.noise(name)):
                self._reproduced[name].append(reproduced)
                if reproduced.cost.percent >= _WHOLE_SHARE * loss:
                    raise _Explained
        return rerun

    def _undo(self, name: str, settings: Settings, pins_sessions: bool = False) -> Rerun | None:
        settings = tuple(replace(one, is_old_refused=one in self._refused[name]) for one in settings)
        undone = [
            " ".join(one.undone.words) if one.is_flag else f"{one.option} as before" for one in settings
        ]
        self._activity = f"rerunning {name} with {' '.join(undone) or 'each session on one rank'}"
        try:
            return self._reruns.of_the_new_side(name, settings, pins_sessions)
        except ValueReplaced:
            self._refused[name] += settings
            return None
        except RERUN_FAILURES as error:
            has_the_flag = isinstance(error, ReleaseFailure) and not isinstance(error, UnknownFlag)
            if not (has_the_flag and len(settings) == 1 and settings[0].is_flag):
                return None
            if settings[0].old is not None and not settings[0].is_old_refused:
                self._refused[name] += settings
            return self._undo(name, settings) if settings[0].may_be_turned_off else None

    def _apply(self, name: str, setting: ChangedSetting) -> Rerun | None:
        self._activity = f"rerunning {name} on the old side with {' '.join(setting.applied.words)}"
        try:
            return self._reruns.of_the_old_side(name, (setting,))
        except RERUN_FAILURES:
            return None

    def smallest(self, name: str, out: Path) -> SmallestCase | str:
        if not (old := startable(self._reruns.old)):
            return "kvconform cannot start the old side"
        case = self._reruns.engines.case(self._reruns.new, name)
        if self._comparison.costs[name].load:
            return "a cost under load is that of the whole load"
        if case.deployment.dp > 1:
            return RANKS_WOULD_MOVE
        self._activity = f"shrinking {name}"
        description = f"The last request hits less on {self._reruns.new.name} than on {old.name}."
        return written(case, lambda: self._fewest_requests(case, old), out, description)

    def _fewest_requests(self, case: Case, old: EngineSide) -> ShrunkCase | None:
        reruns = self._reruns
        reruns.deadline.keep()
        prepared, old_case = reruns.engines.prepared(reruns.new, case), reruns.engines.case(old, case.id)
        runs = (self._comparison.old, self._comparison.new)
        was, now = (run.cases[case.id].hits_by_tier[""].observed for run in runs)

        def hits(fewer: PreparedCase, target: Target) -> Ints:
            return np.array(ServedEvidence(fewer, target, pace=reruns.deadline.pace).observed().per_request)

        with (
            reruns.engines.servers(old).start(old_case.deployment) as before,
            reruns.engines.servers(reruns.new).start(case.deployment) as after,
        ):

            def losing_start(trace: Trace) -> Trace | None:
                fewer = prepared.with_trace(trace)
                on_the_old_side = hits(replace(fewer, case=old_case), before())
                return up_to_the_first(trace, hits(fewer, after()) < on_the_old_side)

            first = up_to_the_first(prepared.trace.in_blocks(), np.less(now, was))
            start = None if first is None else losing_start(first)
            return (
                None if start is None else ShrunkCase(fewest_requests(start, losing_start), case.deployment)
            )
