"""Reruns that explain a loss: the new release with old settings, and both releases on ever fewer requests."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from kvconform.cases.case import Case
from kvconform.cases.flags import Flag
from kvconform.cases.materialize import text_bodies
from kvconform.errors import EngineError, InputError, ReleaseFailure, UnknownFlag
from kvconform.gating.remedy import Settings, best_of, trials
from kvconform.gating.runs import Runner
from kvconform.gating.sides import Engine, Side
from kvconform.records.causes import ChangedSetting, Diagnosis, Rerun, Smallest, changed_settings
from kvconform.records.compare import Comparison
from kvconform.records.cost import Cost, Reuse
from kvconform.support.documents import Document
from kvconform.support.progress import Meter, Status
from kvconform.targets.passes import send_in_turn
from kvconform.targets.shrink import Shrunk, fewest_requests, why_not_shrinkable, write_case
from kvconform.targets.target import Target
from kvconform.targets.vllm.launch import Launcher
from kvconform.traces.trace import Ints, Trace


class _OutOfTime(Exception):
    pass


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
                found[name] = experiments.shrunk(one, out)
    return [found[name] for name in names]


class _Experiments:
    def __init__(
        self, comparison: Comparison, old: Side, new: Engine, runner: Runner, stack: ExitStack
    ) -> None:
        self._comparison, self._old, self._new = comparison, old, new
        self._runner, self._stack, self._suite = runner, stack, runner.suite(new)
        self._cases = {case.id: case for case in self._suite.cases}
        self._launchers: dict[Engine, Launcher] = {}
        self._helped: list[Settings] = []
        self._refused: dict[str, list[ChangedSetting]] = defaultdict(list)
        self._budget_s = self._deadline = 0.0
        self._activity = "looking for the cause"
        stack.enter_context(Meter(new.name, "s of the budget", self._status))

    def _status(self) -> Status:
        spent = self._budget_s - max(self._deadline - time.monotonic(), 0)
        return Status(self._activity, int(spent), int(self._budget_s))

    def allow(self, seconds: float) -> None:
        self._budget_s, self._deadline = seconds, time.monotonic() + seconds

    def remedy(self, name: str) -> Diagnosis:
        before, after = self._comparison.old.case(name), self._comparison.new.case(name)
        if any(change.kind == "rendering" and change.case == name for change in self._comparison.changes):
            return Diagnosis(name, why_untried="the two sides render its requests differently")
        if before.dataset != after.dataset:
            return Diagnosis(name, why_untried="the two sides were sent different requests")
        if not (before.deployment and before.deployment.settings):
            return Diagnosis(name, why_untried="the old record has no settings. Give its release instead")
        reruns, pinned, why_unfinished = [], None, None
        percent, changed = self._comparison.costs[name].percent, changed_settings(before, after)
        try:
            if self._cases[name].is_balanced:
                pinned = self._rerun(name, (), pins_sessions=True)
                pinned = pinned if pinned and pinned.cost.percent < percent else None
            for rerun in trials(changed, self._helped, percent, lambda undone: self._rerun(name, undone)):
                reruns.append(rerun)
        except _OutOfTime:
            why_unfinished = "--remedy-budget is spent"
        except EngineError as error:
            why_unfinished = str(error).partition("\n")[0]
        if (best := best_of(reruns)) and best.settings not in self._helped:
            self._helped.append(best.settings)
        refused = tuple(" ".join(one.undone.words) for one in self._refused[name])
        return Diagnosis(name, best, None if best else pinned, why_unfinished=why_unfinished, refused=refused)

    def _rerun(self, name: str, settings: Settings, pins_sessions: bool = False) -> Rerun | None:
        self._keep_time()
        settings = tuple(replace(one, is_old_refused=one in self._refused[name]) for one in settings)
        case, flags = self._cases[name], [setting.undone for setting in settings]
        case = replace(case, is_balanced=False) if pins_sessions else case
        how = " ".join(word for flag in flags for word in flag.words) or "each session on one rank"
        self._activity = f"rerunning {name} with {how}"
        bodies = self._suite.requests(case, self._runner.scratch)
        launcher = self._launcher(self._new)
        try:
            with self._server(launcher, case, flags) as target:
                hits = self._hits(target, bodies)
        except (EngineError, InputError) as error:
            has_the_flag = isinstance(error, ReleaseFailure) and not isinstance(error, UnknownFlag)
            if not (has_the_flag and len(settings) == 1 and settings[0].may_be_turned_off):
                return None
            self._refused[name] += settings
            return self._rerun(name, settings)
        old, was = (
            self._comparison.costs[name].old,
            self._comparison.old.cases[name].hits_by_tier[""].observed,
        )
        cost = Cost(old, Reuse(old.prompt_tokens, int(hits.sum())))
        return Rerun(settings, cost, len(hits), int((hits >= was).sum()))

    def shrunk(self, diagnosis: Diagnosis, out: Path) -> Diagnosis:
        if not isinstance(self._old, Engine) or self._old.url:
            return replace(diagnosis, why_not_shrunk="kvconform cannot start the old side")
        case = self._cases[diagnosis.case]
        if reason := why_not_shrinkable(case):
            return replace(diagnosis, why_not_shrunk=reason)
        try:
            self._keep_time()
            self._activity = f"shrinking {case.id}"
            launchers = self._launcher(self._old), self._launcher(self._new)
            with self._server(launchers[0], case) as old, self._server(launchers[1], case) as new:
                trace = self._fewest_requests(case, old, new)
        except _OutOfTime:
            return replace(diagnosis, why_not_shrunk="--shrink-budget is spent")
        except EngineError as error:
            return replace(diagnosis, why_not_shrunk=str(error).partition("\n")[0])
        if trace is None:
            return replace(diagnosis, why_not_shrunk="a second run of both sides lost no hit")
        description = f"The last request hits less on {new.name} than on {old.name}."
        path = write_case(out, Shrunk(trace, case.deployment), case, description, None)
        return replace(diagnosis, smallest=Smallest(path, len(trace)))

    def _fewest_requests(self, case: Case, old: Target, new: Target) -> Trace | None:
        def losing_start(trace: Trace) -> Trace | None:
            """The requests up to the first that hits less, sent as the written case will send them."""
            bodies = list(text_bodies(trace, self._suite.tokenizer(case.profile), 0, case.server_adds_bos))
            lost = np.flatnonzero(self._hits(new, bodies) < self._hits(old, bodies))
            return trace.select(np.arange(lost[0] + 1)) if len(lost) else None

        def in_time(trace: Trace) -> Trace | None:
            try:
                return losing_start(trace)
            except _OutOfTime:
                return None

        was, now = (
            side.cases[case.id].hits_by_tier[""].observed
            for side in (self._comparison.old, self._comparison.new)
        )
        first_loss = int(np.argmax(np.less(now, was)))
        start = losing_start(self._suite.workload(case).trace.in_blocks().select(np.arange(first_loss + 1)))
        return None if start is None else fewest_requests(start, in_time, self._deadline)

    def _keep_time(self) -> None:
        if time.monotonic() >= self._deadline:
            raise _OutOfTime

    def _hits(self, target: Target, bodies: Iterable[Document]) -> Ints:
        def while_there_is_time() -> Iterator[Document]:
            for body in bodies:
                self._keep_time()
                yield body

        return np.array(send_in_turn(target, while_there_is_time()).per_request)

    def _launcher(self, engine: Engine) -> Launcher:
        if engine not in self._launchers:
            suite = self._runner.suite(engine)
            assert suite.choice
            runtime = suite.choice.runtime(self._runner.scratch, self._runner.options.engine_timeout)
            self._launchers[engine] = self._stack.enter_context(closing(Launcher(runtime, suite.extra_flags)))
        return self._launchers[engine]

    @contextmanager
    def _server(self, launcher: Launcher, case: Case, flags: Iterable[Flag] = ()) -> Iterator[Target]:
        with launcher.start(
            case.deployment, self._suite.tokenizer(case.profile), last_flags=list(flags)
        ) as ready:
            yield ready()
