"""Shrinks a simulated load that violates an invariant to the fewest requests that still violate it."""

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
from kvconform.measuring.shrinking import Deadline, OutOfTime, minimize_requests, shrink_and_save
from kvconform.measuring.simulated import SimulatedEvidence
from kvconform.measuring.violations import find_problems
from kvconform.records.causes import SmallestCase
from kvconform.traces.trace import Trace


def shrink_load(
    evidence: SimulatedEvidence, observed: Observation, invariant: Invariant, deadline: Deadline, folder: Path
) -> SmallestCase | str:
    """Save the smallest load that still violates the invariant as a case file, or return why that failed."""
    run = evidence.runs[evidence.observations.index(observed)]
    if run.has_hung:
        return "the engine hung, and every attempt to shrink the load would hang too"
    prepared, target = evidence.prepared, evidence.target
    # A case file has no text, so its `replies` key must state that prompts repeat earlier replies.
    replies = "reused" if prepared.trace.tokens else evidence.load.replies
    load = msgspec.structs.replace(
        evidence.load, replies=replies, hostile=run.request.faults, max_requests=None, warmup=0
    )
    case: Case = replace(prepared.case, seed=run.request.seed, load=load)

    def keep_if_violating(trace: Trace) -> Trace | None:
        """Return the trace if simulating it violates the invariant, and None otherwise."""
        deadline.raise_if_expired()
        candidate = SimulatedEvidence(replace(prepared, case=case).with_trace(trace), target, deadline.pace)
        problems, _ = find_problems(
            candidate.observation_of(candidate.run_seed(0, follows_kv=True)), invariant
        )
        return trace if problems else None

    def find() -> ShrunkCase | None:
        whole = _as_stored_in_a_case(prepared.trace)
        for trace in (whole.select(np.sort([request.index for request in observed.requests])), whole):
            if keep_if_violating(trace) is not None:
                smallest = minimize_requests(
                    _shortest_violating_prefix(trace, keep_if_violating), keep_if_violating
                )
                return ShrunkCase(smallest, target.started_as)
        return None

    return shrink_and_save(
        case, find, folder, f"{target.name} violates a prefix-cache invariant under this load."
    )


def _as_stored_in_a_case(trace: Trace) -> Trace:
    """Return the trace as a case file would store it: in blocks, with arrival times in whole ms from zero."""
    return replace(trace.without_token_paths(), arrivals=np.round(trace.arrivals - trace.arrivals.min(), 3))


def _shortest_violating_prefix(trace: Trace, keep_if_violating: Callable[[Trace], Trace | None]) -> Trace:
    """Return the shortest run of leading requests that still violates the invariant.

    This bisects, so that the last request of the result is one that matters.
    """
    low, high = 0, len(trace)
    with suppress(OutOfTime):
        while high - low > 1:
            middle = (low + high) // 2
            is_enough = keep_if_violating(trace.select(np.arange(middle))) is not None
            if is_enough:
                high = middle
            else:
                low = middle
    return trace.select(np.arange(high))
