"""The search for the cause of a loss, by rerunning a case with other settings or with fewer requests."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from kvconform.cases.case import Case
from kvconform.cases.prepared import PreparedCase
from kvconform.cases.shrunk_files import ShrunkCase
from kvconform.engines.target import Target
from kvconform.errors import ReleaseFailure, UnknownFlag
from kvconform.gating.engines import SideEngines, as_startable
from kvconform.gating.fixes import Settings, best_of, helpful_reruns
from kvconform.gating.reruns import Reruns, ValueReplaced
from kvconform.gating.sides import EngineSide, Side
from kvconform.measuring.served import ServedEvidence
from kvconform.measuring.shrinking import (
    RANKS_WOULD_MOVE,
    RERUN_FAILURES,
    Deadline,
    OutOfTime,
    cut_after_first_wrong,
    minimize_requests,
    shrink_and_save,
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

# A new value counts as a cause if it reproduces this share of the loss on the old side.
_MIN_SHARE = 0.25
# The search ends once a new value reproduces this share of the loss.
_WHOLE_SHARE = 0.95


class _Explained(Exception):
    """Raised to end the search when a setting that cannot be undone explains the whole loss."""


def diagnose(
    comparison: Comparison,
    sides: tuple[Side, Side],
    engines: SideEngines,
    budget_s: float,
    shrink_budget_s: float,
    out: Path,
) -> list[Diagnosis]:
    """Look for the cause of each costly case's loss, and shrink the deciding cases that have none.

    `budget_s` limits the search and `shrink_budget_s` the shrinking. Shrunk cases are written to `out`.
    """
    names = cases_to_diagnose(comparison)
    if not (names and (new := as_startable(sides[1]))):
        return [Diagnosis(name, why_untried="kvconform cannot start the new side") for name in names]
    experiments = _Experiments(Reruns(comparison, sides[0], new, engines, Deadline.after(budget_s)), budget_s)
    with ProgressMeter(new.name, "s of the budget", experiments.status):
        diagnoses = list(map(experiments.find_cause, names))
        experiments.reset_budget(shrink_budget_s)
        for index, diagnosis in enumerate(diagnoses):
            is_explained = diagnosis.best or diagnosis.pinned or diagnosis.reproduced
            if diagnosis.case in comparison.deciding_cases and not (
                is_explained or diagnosis.why_untried or diagnosis.why_unfinished
            ):
                diagnoses[index] = replace(diagnosis, smallest=experiments.shrink(diagnosis.case, out))
    return diagnoses


class _Experiments:
    """The reruns that look for causes, which share one time budget and what earlier reruns showed."""

    def __init__(self, reruns: Reruns, budget_s: float) -> None:
        self._reruns = reruns
        self._comparison = reruns.comparison
        self._budget_s = budget_s
        self._helped: list[Settings] = []
        self._refused: dict[str, list[ChangedSetting]] = defaultdict(list)
        self._reproduced: dict[str, list[Rerun]] = defaultdict(list)
        self._activity = "looking for the cause"

    def status(self) -> ProgressStatus:
        spent_s = self._budget_s - self._reruns.deadline.seconds_left
        return ProgressStatus(self._activity, int(spent_s), int(self._budget_s))

    def reset_budget(self, seconds: float) -> None:
        self._budget_s = seconds
        self._reruns.deadline = Deadline.after(seconds)

    def find_cause(self, name: str) -> Diagnosis:
        """Rerun a case with old settings until its hits are back, no setting is left, or time runs out."""
        before, after = self._comparison.old.case(name), self._comparison.new.case(name)
        if any(change.kind == "rendering" and change.case == name for change in self._comparison.changes):
            return Diagnosis(name, why_untried="the two sides render its requests differently")
        if before.dataset != after.dataset:
            return Diagnosis(name, why_untried="the two sides were sent different requests")
        if not (before.deployment and before.deployment.settings):
            return Diagnosis(
                name, why_untried="the old record has no settings. Give its release as OLD instead"
            )
        diagnosis = Diagnosis(name)
        # A rerun must improve by more than the noise, or chance would make any setting look like a fix.
        helps_below = max(self._reruns.excess_percent(name) - self._reruns.noise(name), 1e-9)
        try:
            if self._reruns.engines.case(self._reruns.new, name).uses_dp_balancer:
                pinned = self._undo(name, (), pins_sessions=True)
                diagnosis = replace(
                    diagnosis, pinned=pinned if pinned and pinned.excess_percent < helps_below else None
                )
            changed = changed_settings(self._comparison, name)
            excess = self._reruns.excess_percent(name)
            for rerun in helpful_reruns(
                changed, self._helped, excess, lambda undone: self._try(name, undone)
            ):
                if rerun.excess_percent < helps_below:
                    diagnosis = replace(
                        diagnosis, best=best_of([*filter(None, [diagnosis.best]), rerun]), pinned=None
                    )
        except _Explained:
            pass
        except OutOfTime:
            diagnosis = replace(diagnosis, why_unfinished="--remedy-budget is spent")
        if diagnosis.best and diagnosis.best.settings not in self._helped:
            self._helped.append(diagnosis.best.settings)
        is_fixed = diagnosis.best and diagnosis.best.excess_percent <= 0
        reproduced = max(self._reproduced[name], key=lambda rerun: rerun.cost.percent, default=None)
        return replace(
            diagnosis, reproduced=None if is_fixed else reproduced, refused=tuple(self._refused[name])
        )

    def _try(self, name: str, settings: Settings) -> Rerun | None:
        """Undo settings on the new side. If it cannot take an old value, give the old side the new one."""
        rerun = self._undo(name, settings)
        loss = self._comparison.costs[name].percent
        if rerun and rerun.excess_percent < self._reruns.excess_percent(name):
            return rerun
        if len(settings) == 1 and settings[0] in self._refused[name] and loss > 0:
            reproduced = self._apply(name, settings[0])
            if reproduced and reproduced.cost.percent > max(_MIN_SHARE * loss, self._reruns.noise(name)):
                self._reproduced[name].append(reproduced)
                if reproduced.cost.percent >= _WHOLE_SHARE * loss:
                    raise _Explained
        return rerun

    def _undo(self, name: str, settings: Settings, pins_sessions: bool = False) -> Rerun | None:
        """Rerun the new side with the old values of some settings. Return None if it cannot run so.

        If the release refuses a flag's old value, the flag is turned off instead where that is possible.
        """
        settings = tuple(
            replace(setting, is_old_refused=setting in self._refused[name]) for setting in settings
        )
        undone = [
            " ".join(setting.old_flag.words) if setting.is_flag else f"{setting.option} as before"
            for setting in settings
        ]
        self._activity = f"rerunning {name} with {' '.join(undone) or 'each session on one rank'}"
        try:
            return self._reruns.rerun_new_side(name, settings, pins_sessions)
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
        """Rerun the old side with a setting's new value. Return None if it cannot run so."""
        self._activity = f"rerunning {name} on the old side with {' '.join(setting.new_flag.words)}"
        try:
            return self._reruns.rerun_old_side(name, (setting,))
        except RERUN_FAILURES:
            return None

    def shrink(self, name: str, out: Path) -> SmallestCase | str:
        """Write the smallest case that still shows the loss. Return that case, or why there is none."""
        if not (old := as_startable(self._reruns.old)):
            return "kvconform cannot start the old side"
        case = self._reruns.engines.case(self._reruns.new, name)
        if self._comparison.costs[name].load:
            return "a cost under load depends on all of the requests"
        if case.deployment.dp > 1:
            return RANKS_WOULD_MOVE
        self._activity = f"shrinking {name}"
        description = f"The last request hits less on {self._reruns.new.name} than on {old.name}."
        return shrink_and_save(case, lambda: self._fewest_requests(case, old), out, description)

    def _fewest_requests(self, case: Case, old: EngineSide) -> ShrunkCase | None:
        """Drop requests for as long as the last one still hits less on the new side than on the old."""
        reruns = self._reruns
        reruns.deadline.raise_if_expired()
        prepared = reruns.engines.prepared(reruns.new, case)
        old_case = reruns.engines.case(old, case.id)
        runs = (self._comparison.old, self._comparison.new)
        old_hits, new_hits = (run.cases[case.id].hits_by_tier[""].observed for run in runs)

        def hits(fewer: PreparedCase, target: Target) -> Ints:
            return np.array(ServedEvidence(fewer, target, pace=reruns.deadline.pace).observed().per_request)

        with (
            reruns.engines.servers(old).start(old_case.deployment) as old_server,
            reruns.engines.servers(reruns.new).start(case.deployment) as new_server,
        ):

            def up_to_first_loss(trace: Trace) -> Trace | None:
                fewer = prepared.with_trace(trace)
                on_the_old_side = hits(replace(fewer, case=old_case), old_server())
                return cut_after_first_wrong(trace, hits(fewer, new_server()) < on_the_old_side)

            first = cut_after_first_wrong(prepared.trace.without_token_paths(), np.less(new_hits, old_hits))
            start = None if first is None else up_to_first_loss(first)
            return (
                None
                if start is None
                else ShrunkCase(minimize_requests(start, up_to_first_loss), case.deployment)
            )
