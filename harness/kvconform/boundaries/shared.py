"""Runs the boundary sweep once for each deployment, and gives the result to each of its cases."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from kvconform.boundaries.failures import save_trial, smallest_trial
from kvconform.boundaries.rules import Finding, Rule
from kvconform.boundaries.sweep import BoundarySweep, sweep_case, sweep_server, sweep_simulator
from kvconform.boundaries.trials import Trial
from kvconform.cases.case import Case
from kvconform.engines.target import Target
from kvconform.measuring.servers import ServerManager
from kvconform.measuring.shrinking import RERUN_FAILURES, Deadline
from kvconform.measuring.suite import Suite


def sweep_key(case: Case) -> object:
    """Return a value that is equal for the cases that share a sweep."""
    swept = sweep_case(case)
    return swept.deployment, swept.load, swept.varied_flags


class SharedSweeps:
    """The sweeps that one process has run. An error is kept too, so that a start fails only once."""

    def __init__(self, suite: Suite, servers: ServerManager) -> None:
        self._suite, self._servers = suite, servers
        self._simulated: dict[object, BoundarySweep | Exception] = {}
        self._on_server: BoundarySweep | Exception | None = None
        self._shrunk: dict[tuple[object, Finding], tuple[Trial, Path] | None] = {}

    def simulated(self, case: Case) -> BoundarySweep:
        """Return the sweep of a case's deployment on simulated engine cores."""
        if (key := sweep_key(case)) not in self._simulated:
            swept = sweep_case(case)
            try:
                with self._servers.start_simulator(swept) as simulator:
                    tokenizer = self._suite.tokenizer(case.profile)
                    self._simulated[key] = sweep_simulator(swept, tokenizer, simulator)
            except RERUN_FAILURES as error:
                self._simulated[key] = error
        return _unless_failed(self._simulated[key])

    def on_server(self, target: Target) -> BoundarySweep:
        """Return the sweep of the user's running server, which all cases share."""
        if self._on_server is None:
            try:
                self._on_server = sweep_server(target)
            except RERUN_FAILURES as error:
                self._on_server = error
        return _unless_failed(self._on_server)

    def shrink(
        self, case: Case, finding: Finding, rule: Rule, deadline: Deadline, folder: Path
    ) -> tuple[Trial, Path] | None:
        """Find the fewest requests that show a finding on cold caches, and save them as a case file."""
        if (key := (sweep_key(case), finding)) not in self._shrunk:
            self._shrunk[key] = None
            sweep = self.simulated(case)
            if deadline.seconds_left and not sweep.hang:
                with suppress(*RERUN_FAILURES):
                    self._shrunk[key] = self._shrink(case, finding, rule, sweep, folder)
        return self._shrunk[key]

    def _shrink(
        self, case: Case, finding: Finding, rule: Rule, sweep: BoundarySweep, folder: Path
    ) -> tuple[Trial, Path] | None:
        swept = sweep_case(case)
        with self._servers.start_simulator(swept) as simulator:
            rerun = partial(sweep_simulator, swept, self._suite.tokenizer(case.profile), simulator)
            trial = smallest_trial(finding, rule, sweep, rerun)
        return (trial, save_trial(trial, swept, simulator, folder)) if trial else None


def _unless_failed(result: BoundarySweep | Exception) -> BoundarySweep:
    if isinstance(result, Exception):
        raise result
    return result
