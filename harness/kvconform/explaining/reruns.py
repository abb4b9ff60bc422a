"""Runs a case's traffic again with changes, several at a time, within a time budget."""

import threading
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from kvconform.cases.prepared import PreparedCase
from kvconform.cases.variations import with_settings
from kvconform.cases.workload import Workload
from kvconform.explaining.search import Changes, Trial, Untried
from kvconform.measuring.attribution import attribute_misses
from kvconform.measuring.invariants import INVARIANT_BY_LOAD_CHECK
from kvconform.measuring.load_metrics import run_metrics
from kvconform.measuring.servers import ServerManager
from kvconform.measuring.shrinking import RERUN_FAILURES, Deadline, OutOfTime
from kvconform.measuring.simulated import SimulatedEvidence
from kvconform.measuring.violations import find_problems
from kvconform.records.explanation import outcome_of
from kvconform.support.documents import Document
from kvconform.support.progress import ProgressMeter, ProgressStatus

_OUT_OF_TIME = "--remedy-budget was spent"


@dataclass(frozen=True)
class CaseReruns:
    """The reruns of one case, which have the same seed as the run that is explained."""

    prepared: PreparedCase
    repaired: Workload | None
    """The case's requests with their volatile parts neutralised."""
    changed_tokens: int
    """The tokens that the case misses because of those parts."""
    failed_checks: Collection[str]
    """The checks that the case fails as it is. A change that fails any other is not recommended."""
    servers: ServerManager
    deadline: Deadline
    at_once: int
    _is_cancelled: threading.Event = field(default_factory=threading.Event)

    def __call__(self, batch: list[Changes]) -> list[Trial | Untried]:
        with ThreadPoolExecutor(self.at_once) as threads:
            futures = [threads.submit(self._rerun, changes) for changes in batch]

            def status() -> ProgressStatus:
                done = sum(future.done() for future in futures)
                activity = "trying fixes together" if batch and batch[0][1:] else "trying fixes"
                return ProgressStatus(activity, done, len(futures))

            try:
                with ProgressMeter(self.prepared.case.id, "reruns", status):
                    return [future.result() for future in futures]
            except BaseException:
                self._is_cancelled.set()
                raise

    def _pace(self, bodies: Sequence[Document]) -> Sequence[Document]:
        if self._is_cancelled.is_set():
            raise OutOfTime
        self.deadline.raise_if_expired()
        return bodies

    def _rerun(self, changes: Changes) -> Trial | Untried:
        repairs_prompts = any(change.setting is None for change in changes)
        try:
            self._pace(())
            case = with_settings(
                self.prepared.case, dict(change.setting for change in changes if change.setting)
            )
            prepared = replace(self.prepared, case=case)
            if repairs_prompts and self.repaired:
                prepared = replace(prepared, workload=self.repaired)
            with self.servers.start_simulator(case) as simulator:
                evidence = SimulatedEvidence(prepared, simulator, self._pace)
                run = evidence.run_seed(0, follows_kv=True)
        except OutOfTime:
            return Untried(_OUT_OF_TIME)
        except RERUN_FAILURES as error:
            return Untried(f"it did not run ({str(error).splitlines()[0].rstrip('.')})")
        if run.fault:
            return Untried(f"the run did not finish ({run.fault.rstrip('.')})")
        observed = evidence.observation_of(run)
        for check, invariant in INVARIANT_BY_LOAD_CHECK.items():
            if check not in self.failed_checks and find_problems(observed, invariant)[0]:
                return Untried(f"{simulator.name} then fails {check}")
        misses = attribute_misses(observed)
        assert misses
        missed = {cause: misses.total(cause) for cause in misses.tokens}
        if not repairs_prompts:
            missed["prompt_change"] = min(self.changed_tokens, missed.get("new", 0))
            missed["new"] = missed.get("new", 0) - missed["prompt_change"]
        return Trial(outcome_of(run_metrics(run, evidence.trace, simulator)), missed)
