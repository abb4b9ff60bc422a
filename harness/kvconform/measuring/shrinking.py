"""Shrinks a case whose hits are wrong to the fewest requests that still show the problem."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from kvconform.cases.case import Case
from kvconform.cases.shrunk_files import ShrunkCase, write_shrunk_case
from kvconform.engines.pool import Starter
from kvconform.engines.target import Target
from kvconform.errors import EngineError, Inconclusive, InputError, SetupFailure, Unsupported
from kvconform.estimates.vllm import blocks_held
from kvconform.measuring.served import ServedEvidence
from kvconform.records.causes import SmallestCase
from kvconform.support.documents import Document
from kvconform.traces.trace import Trace

RERUN_FAILURES = (EngineError, Inconclusive, InputError, SetupFailure, Unsupported)
"""The errors that end a rerun. Callers catch them, so that they do not hide the original finding."""
RANKS_WOULD_MOVE = "leaving a request out would move other requests to another data-parallel rank"
"""The reason why a sequential case with data-parallel ranks is not shrunk."""


class OutOfTime(Exception):
    """Raised when a `Deadline` has passed."""


@dataclass(frozen=True)
class Deadline:
    """The time, on the monotonic clock, at which shrinking or rerunning must stop."""

    at: float

    @classmethod
    def after(cls, seconds: float) -> "Deadline":
        return cls(time.monotonic() + seconds)

    @property
    def seconds_left(self) -> float:
        return max(self.at - time.monotonic(), 0)

    def raise_if_expired(self) -> None:
        if not self.seconds_left:
            raise OutOfTime

    def pace(self, bodies: Sequence[Document]) -> Iterator[Document]:
        """Yield the request bodies, and raise `OutOfTime` as soon as the deadline has passed."""
        for body in bodies:
            self.raise_if_expired()
            yield body


def cut_after_first_wrong(trace: Trace, is_wrong: ArrayLike) -> Trace | None:
    """Return the trace up to and including its first wrong request, or None if no request is wrong."""
    wrong = np.flatnonzero(is_wrong)
    return trace.select(np.arange(wrong[0] + 1)) if len(wrong) else None


def minimize_requests(trace: Trace, failing_prefix: Callable[[Trace], Trace | None]) -> Trace:
    """Remove ever smaller batches of requests from a failing trace, until none can go or the time is up.

    `failing_prefix` returns a trace up to its first wrong request, or None if the trace no longer fails.
    """
    batch = max(len(trace) // 2, 1)
    with suppress(OutOfTime):
        while len(trace) > 1:
            length_before = len(trace)
            start = 0
            while start < len(trace) - 1:
                kept = np.delete(np.arange(len(trace)), slice(start, min(start + batch, len(trace) - 1)))
                smaller = failing_prefix(trace.select(kept))
                if smaller is None:
                    start += batch
                else:
                    trace = smaller
            if batch == 1 and len(trace) == length_before:
                break
            batch = max(batch // 2, 1)
    return trace


def shrink_and_save(
    case: Case,
    find: Callable[[], ShrunkCase | None],
    folder: Path,
    description: str,
    assumed_rules: str | None = None,
) -> SmallestCase | str:
    """Shrink a case by calling `find`, and save the result as a case file in `folder`.

    Return the saved case, or else a phrase that says why the case could not be shrunk.
    """
    try:
        if not (shrunk := find()):
            return "a second run did not reproduce the problem"
        return SmallestCase(
            write_shrunk_case(folder, shrunk, case, description, assumed_rules), len(shrunk.trace)
        )
    except OutOfTime:
        return "the time allowed by --shrink-budget ran out"
    except RERUN_FAILURES as error:
        return str(error).partition("\n")[0].rstrip(".")


@dataclass
class Shrinker:
    """Shrinks failing cases, within one time budget that all cases of a run share."""

    seconds_left: float
    start: Starter
    folder: Path

    @contextmanager
    def spend_budget(self) -> Iterator[Deadline]:
        """Yield a deadline at the end of the remaining budget, and afterwards subtract the time used."""
        deadline = Deadline.after(self.seconds_left)
        yield deadline
        self.seconds_left = deadline.seconds_left

    def shrink(self, evidence: ServedEvidence) -> SmallestCase | str:
        """Save the smallest case whose hits still differ from the estimate, or return why that failed."""
        if evidence.prepared.case.deployment.dp > 1:
            return RANKS_WOULD_MOVE
        description = f"The last request's hit on {evidence.target.name} differs from the estimate."
        with self.spend_budget() as deadline:
            find = partial(self._find_smallest_case, evidence, deadline)
            return shrink_and_save(
                evidence.prepared.case, find, self.folder, description, evidence.assumed_rules
            )

    def _find_smallest_case(self, evidence: ServedEvidence, deadline: Deadline) -> ShrunkCase | None:
        """Return the fewest requests, on a smaller cache if possible, that still differ from the estimate."""
        prepared, target = evidence.prepared, evidence.target
        layout = target.layout

        def failing_prefix_on(server: Target) -> Callable[[Trace], Trace | None]:
            return lambda trace: _failing_prefix(
                ServedEvidence(prepared.with_trace(trace), server, evidence.assumed_rules, pace=deadline.pace)
            )

        first = _failing_prefix(evidence)
        if first is None:
            return None
        failing = failing_prefix_on(target)(first.without_token_paths())
        if failing is None:
            return None
        assert layout.num_blocks
        pinned = replace(
            prepared.case.deployment,
            block_size=layout.groups[0].block_size
            if layout.is_plain_attention
            else prepared.case.deployment.block_size,
            num_blocks=layout.num_blocks,
            prefix_caching=layout.prefix_caching,
        )
        # Showing an eviction takes enough requests to fill the cache, so a smaller cache takes fewer.
        held = blocks_held(failing, layout.block_size)
        usable_blocks = int(held.max()) * 5 // 4 + 1
        was_full = held.sum() >= layout.num_blocks
        if (
            target.started_by_kvconform
            and layout.is_plain_attention
            and was_full
            and usable_blocks < layout.num_blocks * 3 // 4
        ):
            length = min(usable_blocks * layout.block_size, layout.longest_request)
            smaller = replace(pinned, num_blocks=usable_blocks + 1, max_model_len=length)
            with suppress(OutOfTime), self.start(smaller) as ready:
                also_failing = failing_prefix_on(ready())(failing)
                if also_failing is not None:
                    return ShrunkCase(minimize_requests(also_failing, failing_prefix_on(ready())), smaller)
        return ShrunkCase(minimize_requests(failing, failing_prefix_on(target)), pinned)


def _failing_prefix(evidence: ServedEvidence) -> Trace | None:
    """Return the case's trace up to the first request whose hit differs from the estimate, or None."""
    differs = np.not_equal(evidence.observed().per_request, evidence.expected().per_request)
    return cut_after_first_wrong(evidence.prepared.trace, differs)
