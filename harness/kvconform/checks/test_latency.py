"""A case replayed open-loop at its arrival times, streaming."""

import pytest

from kvconform.cases.case import Case
from kvconform.checks import helpers
from kvconform.checks.helpers import applies_to, require
from kvconform.engines.latency import budget_problems
from kvconform.engines.runs import Run
from kvconform.support.documents import Document
from kvconform.traces.trace import Trace

pytestmark = [pytest.mark.live, applies_to(lambda case: case.is_fixed or "latency" in case.spec)]


def test_replay_completes(case: Case, trace: Trace, replayed: tuple[Run, Document]) -> None:
    """Every request streams to its end with the case's lengths. The run record gets the timings."""
    require(
        case.id,
        helpers.token_count_problems(
            replayed[0], trace.input_lengths.tolist(), trace.output_lengths.tolist()
        ),
    )


@pytest.mark.needs_weights
@applies_to(lambda case: "budgets" in case.spec.get("latency", {}))
def test_latency_is_within_budget(case: Case, replayed: tuple[Run, Document]) -> None:
    """The client kept to the arrival times, and each percentile that has a budget is within it."""
    run, figures = replayed
    if problems := list(budget_problems(figures, case.spec["latency"]["budgets"])):
        require(case.id, [*problems, "The server had other traffic." if run.had_other_traffic else None])
