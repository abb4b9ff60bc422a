"""Running a load with further seeds, until its cost is clearly on one side of the policy's limits."""

import threading
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

from msgspec.structs import replace

from kvconform.engines.simulator import SimulatedRun
from kvconform.gating.engines import SideEngines, as_startable
from kvconform.gating.sides import EngineSide, Side
from kvconform.measuring.invariants import INVARIANT_BY_LOAD_CHECK
from kvconform.measuring.load_metrics import run_metrics
from kvconform.measuring.shrinking import RERUN_FAILURES, Deadline, OutOfTime
from kvconform.measuring.simulated import SimulatedEvidence
from kvconform.measuring.violations import Violation, find_problems
from kvconform.records.changes import HITS
from kvconform.records.compare import Comparison
from kvconform.records.metric_changes import MIN_SEEDS_TO_PASS
from kvconform.records.record import RunRecord
from kvconform.records.verdict import with_verdict
from kvconform.support import limits
from kvconform.support.documents import Document
from kvconform.support.progress import ProgressMeter, ProgressStatus

Records = tuple[RunRecord, RunRecord]
Compare = Callable[[RunRecord, RunRecord], Comparison]

# The result is tested after every seed, so stopping early takes more confidence than the verdict does.
_CONFIDENCE_TO_STOP = 0.99
_MIN_SEEDS_TO_BLOCK = 3
# Against a record with a single seed, further seeds hardly narrow the interval.
_MAX_SEEDS_AGAINST_ONE = 8


def needs_another_seed(comparison: Comparison, name: str) -> bool:
    """Return whether more seeds of a load could change the verdict on it."""
    cost = comparison.costs[name]
    outcomes = {
        change.kind: change.metric_change.against(change.limit, _CONFIDENCE_TO_STOP)
        for change in comparison.changes
        if change.case == name
        and change.metric_change
        and change.limit is not None
        and not change.metric_change.is_exact
    }
    if not (cost.load and outcomes and name in comparison.deciding_cases):
        return False
    if "over" in outcomes.values() or cost.load.becomes_overloaded:
        # The case blocks, but the verdict should still be able to say whether prefill grew.
        return len(cost.prefill.by_seed) < _MIN_SEEDS_TO_BLOCK or outcomes.get(HITS) == "unresolved"
    return len(cost.prefill.by_seed) < MIN_SEEDS_TO_PASS or set(outcomes.values()) != {"within"}


def with_enough_seeds(
    sides: tuple[Side, Side],
    records: Records,
    compare: Compare,
    engines: SideEngines,
    budget_s: float,
    finished: Collection[str] = (),
) -> Records:
    """Return the records with further seeds of each load that needs them and is not among the `finished`.

    The loads share the budget. Each gets its first few seeds even if that takes longer.
    """
    comparison = compare(*records)
    if not any(map(as_startable, sides)):
        return records
    names = [
        name
        for name in comparison.costs
        if name not in (*finished, *comparison.doubted_cases) and needs_another_seed(comparison, name)
    ]
    total_deadline = Deadline.after(budget_s)

    def rank(name: str) -> tuple[bool, bool]:
        # The high end of a guessed cache size may take its results from the low end.
        user_load = comparison.new.case(name).own
        return name not in comparison.main_cases, bool(user_load and user_load.guess_end == "high")

    for index, name in enumerate(sorted(names, key=rank)):
        deadline = Deadline.after(total_deadline.seconds_left / (len(names) - index))
        try:
            with closing(_seeds_of(name, sides, records, engines)) as seeds:
                for records in seeds:
                    if _has_enough(compare(*records), name, deadline):
                        break
        except RERUN_FAILURES as error:
            note = f"No further seed of {name} could be run: {str(error).splitlines()[0]}"
            records = records[0], replace(records[1], notes=[*records[1].notes, note])
    return records


def _has_enough(comparison: Comparison, name: str, deadline: Deadline) -> bool:
    is_out_of_time = (
        len(comparison.costs[name].prefill.by_seed) >= MIN_SEEDS_TO_PASS and not deadline.seconds_left
    )
    return is_out_of_time or not needs_another_seed(comparison, name)


def _seed_count(record: RunRecord, name: str) -> int:
    load = record.cases[name].load
    assert load
    return len(load.runs)


def _seeds_of(
    name: str, sides: tuple[Side, Side], records: Records, engines: SideEngines
) -> Generator[Records, None, None]:
    """Yield the records again after each further seed. Both sides run that seed at the same time."""
    counts = [_seed_count(record, name) for record in records]
    stored_counts = [count for side, count in zip(sides, counts, strict=True) if not as_startable(side)]
    if not stored_counts:
        max_seeds = limits.REPEATS
    elif stored_counts[0] > 1:
        max_seeds = stored_counts[0]
    else:
        max_seeds = _MAX_SEEDS_AGAINST_ONE
    seed = first = min(count for side, count in zip(sides, counts, strict=True) if as_startable(side))
    if first >= max_seeds:
        return
    started: list[SimulatedEvidence] = []

    def status() -> ProgressStatus:
        details = [load.run_progress for load in started if load.run_progress]
        return ProgressStatus(", ".join([f"the sides differ, so running seed {seed + 1}", *details[-1:]]))

    with (
        ProgressMeter(name, "seeds", status),
        _start_simulators(name, list(map(as_startable, sides)), engines) as (threads, loads),
    ):
        started += filter(None, loads)
        for seed in range(first, max_seeds):
            runs = [
                threads.submit(load.run_seed, seed) if load and _seed_count(record, name) == seed else None
                for load, record in zip(loads, records, strict=True)
            ]
            old, new = (
                _with_a_run(record, load, run.result()) if run and load else record
                for record, load, run in zip(records, loads, runs, strict=True)
            )
            records = (old, new)
            yield records
            if any(run and run.result().fault for run in runs):
                return


@contextmanager
def _start_simulators(
    name: str, sides: list[EngineSide | None], engines: SideEngines
) -> Iterator[tuple[ThreadPoolExecutor, list[SimulatedEvidence | None]]]:
    """Start a case's simulators on both sides at once. Yield a thread pool and each side's evidence."""
    has_ended = threading.Event()

    def raise_if_ended(bodies: Sequence[Document]) -> Sequence[Document]:
        if has_ended.is_set():
            raise OutOfTime
        return bodies

    with ExitStack() as old_stack, ExitStack() as new_stack, ThreadPoolExecutor(2) as threads:
        try:
            starts = []
            for engine, stack in zip(sides, (old_stack, new_stack), strict=True):
                if engine:
                    prepared = engines.prepared(engine, engines.case(engine, name))
                    servers = engines.servers(engine)
                    simulator = threads.submit(stack.enter_context, servers.start_simulator(prepared.case))
                starts.append((prepared, simulator, servers.unfilled_runs(prepared.case)) if engine else None)
            loads = [
                SimulatedEvidence(start[0], start[1].result(), raise_if_ended, start[2]) if start else None
                for start in starts
            ]
            yield threads, loads
        finally:
            has_ended.set()


def _with_a_run(record: RunRecord, evidence: SimulatedEvidence, run: SimulatedRun) -> RunRecord:
    """Add a run's metrics to a record, and fail each check that had passed and that this run violates."""
    case = evidence.prepared.case
    observed = evidence.observation_of(run)
    checks = []
    for check in record.checks:
        invariant = (
            INVARIANT_BY_LOAD_CHECK.get(check.check)
            if (check.case, check.outcome) == (case.id, "passed")
            else None
        )
        if invariant and (problems := find_problems(observed, invariant)[0]):
            check = replace(check, outcome="failed", message=Violation(observed, problems).describe(case))
        checks.append(check)
    measured = record.cases[case.id]
    assert measured.load
    if not run.fault:
        runs = [*measured.load.runs, run_metrics(run, evidence.trace, evidence.target)]
        measured = replace(measured, load=replace(measured.load, runs=runs))
    return with_verdict(replace(record, checks=checks, cases=record.cases | {case.id: measured}))
