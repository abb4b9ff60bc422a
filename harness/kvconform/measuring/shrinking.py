"""From requests whose hits are wrong to the fewest that still show it."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from kvconform.cases.case import Case
from kvconform.cases.shrunk_files import ShrunkCase, write_case
from kvconform.engines.pool import Starter
from kvconform.engines.target import Target
from kvconform.errors import EngineError, Inconclusive, InputError, SetupFailure, Unsupported
from kvconform.estimates.vllm import blocks_held
from kvconform.measuring.served import ServedEvidence
from kvconform.records.causes import SmallestCase
from kvconform.support.documents import Document
from kvconform.traces.trace import Trace

RERUN_FAILURES = (EngineError, Inconclusive, InputError, SetupFailure, Unsupported)
"""These end an experiment. They must not hide the finding that it is about."""
RANKS_WOULD_MOVE = "leaving a request out would move others to another rank"
"""Why a sequential case with data-parallel ranks is not shrunk."""


class OutOfTime(Exception):
    pass


@dataclass(frozen=True)
class Deadline:
    at: float

    @classmethod
    def after(cls, seconds: float) -> "Deadline":
        return cls(time.monotonic() + seconds)

    @property
    def seconds_left(self) -> float:
        return max(self.at - time.monotonic(), 0)

    def keep(self) -> None:
        if not self.seconds_left:
            raise OutOfTime

    def pace(self, bodies: Sequence[Document]) -> Iterator[Document]:
        for body in bodies:
            self.keep()
            yield body


def up_to_the_first(trace: Trace, is_wrong: ArrayLike) -> Trace | None:
    wrong = np.flatnonzero(is_wrong)
    return trace.select(np.arange(wrong[0] + 1)) if len(wrong) else None


def fewest_requests(trace: Trace, wrong_start: Callable[[Trace], Trace | None]) -> Trace:
    """Try without ever shorter stretches, until no single request can go or the time is up."""
    stretch = max(len(trace) // 2, 1)
    with suppress(OutOfTime):
        while len(trace) > 1:
            before, start = len(trace), 0
            while start < len(trace) - 1:
                kept = np.delete(np.arange(len(trace)), slice(start, min(start + stretch, len(trace) - 1)))
                if (smaller := wrong_start(trace.select(kept))) is None:
                    start += stretch
                else:
                    trace = smaller
            if stretch == 1 and len(trace) == before:
                break
            stretch = max(stretch // 2, 1)
    return trace


def written(
    case: Case,
    find: Callable[[], ShrunkCase | None],
    folder: Path,
    description: str,
    assumed_rules: str | None = None,
) -> SmallestCase | str:
    """The case file of what is found, or else why there is none."""
    try:
        if not (shrunk := find()):
            return "a second run did not differ"
        return SmallestCase(write_case(folder, shrunk, case, description, assumed_rules), len(shrunk.trace))
    except OutOfTime:
        return "--shrink-budget is spent"
    except RERUN_FAILURES as error:
        return str(error).partition("\n")[0].rstrip(".")


@dataclass
class Shrinker:
    """Within one budget for a whole run."""

    seconds_left: float
    start: Starter
    folder: Path

    @contextmanager
    def allowance(self) -> Iterator[Deadline]:
        yield (deadline := Deadline.after(self.seconds_left))
        self.seconds_left = deadline.seconds_left

    def shrink(self, evidence: ServedEvidence) -> SmallestCase | str:
        """For hits that differ from the estimate."""
        if evidence.prepared.case.deployment.dp > 1:
            return RANKS_WOULD_MOVE
        description = f"The last request's hit on {evidence.target.name} differs from the estimate."
        with self.allowance() as deadline:
            find = partial(self._smallest, evidence, deadline)
            return written(evidence.prepared.case, find, self.folder, description, evidence.assumed_rules)

    def _smallest(self, evidence: ServedEvidence, deadline: Deadline) -> ShrunkCase | None:
        prepared, target, layout = evidence.prepared, evidence.target, evidence.target.layout

        def wrong_start_on(one: Target) -> Callable[[Trace], Trace | None]:
            return lambda trace: _wrong_start(
                ServedEvidence(prepared.with_trace(trace), one, evidence.assumed_rules, pace=deadline.pace)
            )

        first = _wrong_start(evidence)
        if first is None or (failing := wrong_start_on(target)(first.in_blocks())) is None:
            return None
        assert layout.num_blocks
        pinned = replace(
            prepared.case.deployment,
            block_size=layout.groups[0].block_size
            if layout.is_plain
            else prepared.case.deployment.block_size,
            num_blocks=layout.num_blocks,
            prefix_caching=layout.prefix_caching,
        )
        # Showing an eviction takes enough requests to fill the cache, so a smaller cache takes fewer.
        held = blocks_held(failing, layout.block_size)
        usable, was_full = int(held.max()) * 5 // 4 + 1, held.sum() >= layout.num_blocks
        if target.is_ours and layout.is_plain and was_full and usable < layout.num_blocks * 3 // 4:
            length = min(usable * layout.block_size, layout.longest_request)
            smaller = replace(pinned, num_blocks=usable + 1, max_model_len=length)
            with suppress(OutOfTime), self.start(smaller) as ready:
                if (also_failing := wrong_start_on(ready())(failing)) is not None:
                    return ShrunkCase(fewest_requests(also_failing, wrong_start_on(ready())), smaller)
        return ShrunkCase(fewest_requests(failing, wrong_start_on(target)), pinned)


def _wrong_start(evidence: ServedEvidence) -> Trace | None:
    differs = np.not_equal(evidence.observed().per_request, evidence.expected().per_request)
    return up_to_the_first(evidence.prepared.trace, differs)
