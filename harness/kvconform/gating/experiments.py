"""Reruns that explain a loss: the new release with old settings, and both releases on ever fewer requests."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from kvconform.cases.case import Case
from kvconform.cases.prepared import Prepared
from kvconform.cases.writing import Shrunk
from kvconform.errors import ReleaseFailure, UnknownFlag
from kvconform.flags.parsing import Flag
from kvconform.gating.remedy import Settings, best_of, trials
from kvconform.gating.runs import Runner
from kvconform.gating.sides import Engine, Side
from kvconform.measuring.evidence import measure
from kvconform.measuring.recording import load_case_record
from kvconform.measuring.servers import Servers
from kvconform.measuring.shrinking import (
    RERUN_FAILURES,
    Deadline,
    OutOfTime,
    fewest_requests,
    up_to_the_first,
    written,
)
from kvconform.records.causes import ChangedSetting, Diagnosis, Rerun, Smallest, changed_settings
from kvconform.records.compare import Comparison
from kvconform.records.cost import Cost, Reuse, cost_of
from kvconform.support.progress import Meter, Status
from kvconform.targets.target import Target
from kvconform.traces.trace import Ints, Trace

# A load with more output is rerun with one seed, so that the budget has room for several flags.
_LONG_LOAD_TOKENS = 100_000


def diagnose(
    comparison: Comparison, old: Side, new: Side, runner: Runner, budget_s: float, out: Path
) -> list[Diagnosis]:
    names = comparison.costly_cases if comparison.verdict == "BLOCKED" else []
    if not (names and isinstance(new, Engine) and not new.url):
        return [Diagnosis(name, why_untried="kvconform cannot start the new side") for name in names]
    with ExitStack() as stack:
        experiments = _Experiments(comparison, old, new, runner, stack)
        # The smallest first: what mends it is then tried first on the others.
        by_size = sorted(names, key=lambda name: comparison.costs[name].new.prompt_tokens)
        experiments.allow(budget_s)
        found = {name: experiments.remedy(name) for name in by_size}
        experiments.allow(runner.options.shrink_budget)
        for name in by_size:
            one = found[name]
            if not (one.best or one.pinned or one.why_untried or one.why_unfinished):
                found[name] = replace(one, smallest=experiments.smallest(name, out))
    return [found[name] for name in names]


class _Experiments:
    def __init__(
        self, comparison: Comparison, old: Side, new: Engine, runner: Runner, stack: ExitStack
    ) -> None:
        self._comparison, self._old, self._new = comparison, old, new
        self._runner, self._stack, self._suite = runner, stack, runner.suite(new)
        self._cases = {case.id: case for case in self._suite.cases}
        self._servers: dict[Engine, Servers] = {}
        self._helped: list[Settings] = []
        self._refused: dict[str, list[ChangedSetting]] = defaultdict(list)
        self.allow(0)
        self._activity = "looking for the cause"
        stack.enter_context(Meter(new.name, "s of the budget", self._status))

    def _status(self) -> Status:
        return Status(self._activity, int(self._budget_s - self._deadline.seconds_left), int(self._budget_s))

    def allow(self, seconds: float) -> None:
        self._budget_s, self._deadline = seconds, Deadline.after(seconds)

    def remedy(self, name: str) -> Diagnosis:
        before, after = self._comparison.old.case(name), self._comparison.new.case(name)
        if any(change.kind == "rendering" and change.case == name for change in self._comparison.changes):
            return Diagnosis(name, why_untried="the two sides render its requests differently")
        if before.dataset != after.dataset:
            return Diagnosis(name, why_untried="the two sides were sent different requests")
        if not (before.deployment and before.deployment.settings):
            return Diagnosis(name, why_untried="the old record has no settings. Give its release instead")
        reruns, pinned, why_unfinished = [], None, None
        percent, changed = self._harm(name), changed_settings(before, after)
        try:
            if self._cases[name].is_balanced:
                pinned = self._rerun(name, (), pins_sessions=True)
                pinned = pinned if pinned and pinned.harm < percent else None
            for rerun in trials(changed, self._helped, percent, lambda undone: self._rerun(name, undone)):
                reruns.append(rerun)
        except OutOfTime:
            why_unfinished = "--remedy-budget is spent"
        if (best := best_of(reruns)) and best.settings not in self._helped:
            self._helped.append(best.settings)
        refused = tuple(" ".join(one.undone.words) for one in self._refused[name])
        return Diagnosis(name, best, None if best else pinned, why_unfinished=why_unfinished, refused=refused)

    def _rerun(self, name: str, settings: Settings, pins_sessions: bool = False) -> Rerun | None:
        self._deadline.keep()
        settings = tuple(replace(one, is_old_refused=one in self._refused[name]) for one in settings)
        case, flags = self._cases[name], [setting.undone for setting in settings]
        case = replace(case, is_balanced=False) if pins_sessions else case
        how = " ".join(word for flag in flags for word in flag.words) or "each session on one rank"
        self._activity = f"rerunning {name} with {how}"
        prepared = self._suite.prepared(case, self._runner.scratch)
        try:
            return (self._rerun_under_load if case.load else self._rerun_in_turn)(prepared, settings)
        except RERUN_FAILURES as error:
            has_the_flag = isinstance(error, ReleaseFailure) and not isinstance(error, UnknownFlag)
            if not (has_the_flag and len(settings) == 1 and settings[0].may_be_turned_off):
                return None
            self._refused[name] += settings
            return self._rerun(name, settings)

    def _harm(self, name: str) -> float:
        cost = self._comparison.costs[name]
        return self._comparison.policy.excess(name, cost) if cost.gpu_time else cost.percent

    def _rerun_under_load(self, prepared: Prepared, settings: Settings) -> Rerun | None:
        name, flags = prepared.case.id, [setting.undone for setting in settings]
        before, after = self._comparison.old.case(name), self._comparison.new.case(name)
        assert after.load
        seeds = 1 if after.load.runs[0].output_tokens > _LONG_LOAD_TOKENS else len(after.load.runs)
        with self._servers_of(self._new).clocked(prepared.case, flags) as target:
            evidence = measure(prepared, target, pace=self._deadline.pace)
            evidence.repeated(seeds, follows_kv=False)
        rerun, known = load_case_record(evidence), self._comparison.costs[name]
        if not ((cost := cost_of(before, rerun, known)) and (effect := cost_of(after, rerun, known))):
            return None
        # Else chance would make any flag look like a part of the remedy.
        helps = any(
            one.percent < 0 and one.is_beyond_noise for one in (effect.gpu_time, effect.first_token) if one
        )
        excess = self._comparison.policy.excess(name, cost) if helps else self._harm(name)
        return Rerun(settings, cost, 0, 0, excess)

    def _rerun_in_turn(self, prepared: Prepared, settings: Settings) -> Rerun | None:
        name = prepared.case.id
        with self._server(self._new, prepared.case, [setting.undone for setting in settings]) as target:
            hits = self._hits(prepared, target)
        old = self._comparison.costs[name].old
        was = self._comparison.old.cases[name].hits_by_tier[""].observed
        cost = Cost(old, Reuse(old.prompt_tokens, int(hits.sum())))
        return Rerun(settings, cost, len(hits), int((hits >= was).sum()))

    def smallest(self, name: str, out: Path) -> Smallest | str:
        if not isinstance(old := self._old, Engine) or old.url:
            return "kvconform cannot start the old side"
        if self._cases[name].load:
            return "a cost under load is that of the whole load"
        self._activity, case = f"shrinking {name}", self._cases[name]
        description = f"The last request hits less on {self._new.name} than on {old.name}."
        return written(case, lambda: self._fewest_requests(case, old), out, description)

    def _fewest_requests(self, case: Case, old: Engine) -> Shrunk | None:
        self._deadline.keep()
        prepared = self._suite.prepared(case, self._runner.scratch)
        runs = (self._comparison.old, self._comparison.new)
        was, now = (run.cases[case.id].hits_by_tier[""].observed for run in runs)
        with self._server(old, case) as before, self._server(self._new, case) as after:

            def losing_start(trace: Trace) -> Trace | None:
                fewer = prepared.with_trace(trace)
                return up_to_the_first(trace, self._hits(fewer, after) < self._hits(fewer, before))

            first = up_to_the_first(prepared.trace.in_blocks(), np.less(now, was))
            start = None if first is None else losing_start(first)
            return None if start is None else Shrunk(fewest_requests(start, losing_start), case.deployment)

    def _hits(self, prepared: Prepared, target: Target) -> Ints:
        return np.array(measure(prepared, target, pace=self._deadline.pace).observed().per_request)

    def _servers_of(self, engine: Engine) -> Servers:
        if engine not in self._servers:
            servers = Servers(self._runner.suite(engine), self._runner.scratch)
            self._servers[engine] = self._stack.enter_context(closing(servers))
        return self._servers[engine]

    @contextmanager
    def _server(self, engine: Engine, case: Case, flags: Iterable[Flag] = ()) -> Iterator[Target]:
        with self._servers_of(engine).start(case.deployment, list(flags)) as ready:
            yield ready()
