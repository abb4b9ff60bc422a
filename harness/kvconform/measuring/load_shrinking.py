"""From a load under which a rule breaks to the smallest that still breaks it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from kvconform.cases.case import Case
from kvconform.cases.shrunk_files import ShrunkCase
from kvconform.measuring.invariants import Invariant
from kvconform.measuring.observation import Observation
from kvconform.measuring.shrinking import Deadline, OutOfTime, fewest_requests, written
from kvconform.measuring.simulated import SimulatedEvidence
from kvconform.measuring.violations import problems_of
from kvconform.records.causes import SmallestCase
from kvconform.traces.trace import Trace


def shrink_load(
    evidence: SimulatedEvidence, observed: Observation, invariant: Invariant, deadline: Deadline, folder: Path
) -> SmallestCase | str:
    run = evidence.runs[evidence.observations.index(observed)]
    if run.has_hung:
        return "each try would hang too"
    prepared, target = evidence.prepared, evidence.target
    # A case file holds blocks and no text, so a log's replies are told of by the key.
    replies = "reused" if prepared.trace.tokens else evidence.load.replies
    load = msgspec.structs.replace(
        evidence.load, replies=replies, hostile=run.request.faults, max_requests=None, warmup=0
    )
    case: Case = replace(prepared.case, seed=run.request.seed, load=load)

    def breaking_part(trace: Trace) -> Trace | None:
        deadline.keep()
        fewer = SimulatedEvidence(replace(prepared, case=case).with_trace(trace), target, deadline.pace)
        problems, _ = problems_of(fewer.observation_of(fewer.run_seed(0, follows_kv=True)), invariant)
        return trace if problems else None

    def find() -> ShrunkCase | None:
        whole = _as_written(prepared.trace)
        for trace in (whole.select(np.sort([one.index for one in observed.requests])), whole):
            if breaking_part(trace) is not None:
                smallest = fewest_requests(_shortest_start(trace, breaking_part), breaking_part)
                return ShrunkCase(smallest, target.started_as)
        return None

    return written(case, find, folder, f"{target.name} breaks a rule under this load.")


def _as_written(trace: Trace) -> Trace:
    return replace(trace.in_blocks(), arrivals=np.round(trace.arrivals - trace.arrivals.min(), 3))


def _shortest_start(trace: Trace, breaking_part: Callable[[Trace], Trace | None]) -> Trace:
    """By bisection, so that the last request is one that matters."""
    low, high = 0, len(trace)
    with suppress(OutOfTime):
        while high - low > 1:
            middle = (low + high) // 2
            is_enough = breaking_part(trace.select(np.arange(middle))) is not None
            low, high = (low, middle) if is_enough else (middle, high)
    return trace.select(np.arange(high))
