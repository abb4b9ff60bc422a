"""These checks stream each request at its arrival time, without waiting for replies or retrying.

Times run from the moment of sending. The time per output token is that from the first output token to the
last, divided by one less than their number.
"""

from kvconform.cases.case import Case
from kvconform.checks.marks import EngineNeed, applies_to, needs
from kvconform.checks.messages import problems_in
from kvconform.measuring import invariants
from kvconform.measuring.latency import LATE_LIMIT_MS, LatencyReplay
from kvconform.measuring.violations import violation

pytestmark = applies_to(lambda case: case.latency)


def test_replay_completes(kv_case: Case, kv_replay: LatencyReplay) -> None:
    """Every request streams to its end with the case's lengths. The run record gets the timings."""
    assert not (found := violation(kv_case, kv_replay.observed, *invariants.LENGTHS)), found


@needs(EngineNeed.WEIGHTS)
@applies_to(lambda case: case.latency and case.latency.budgets)
def test_latency_is_within_budget(kv_case: Case, kv_replay: LatencyReplay) -> None:
    """The client sent at most 20 ms late at p99, and every budget holds. This needs real weights."""
    figures, budgets = kv_replay.figures, kv_case.latency.budgets if kv_case.latency else {}
    assert not figures.client_fell_behind, (
        f"{kv_case.id}, the client fell behind: it sent {figures.late_p99_ms:.0f} ms late at p99, over "
        f"{LATE_LIMIT_MS} ms, so the server did not get the case's load. "
        "Lower the speed-up, or use a less busy machine."
    )
    over = []
    for metric, limits in budgets.items():
        spread = figures.percentiles(metric)
        assert spread, f"{kv_case.id}, {metric} has a budget, but no request has the two tokens that it takes"
        over += [
            f"{metric} {rank} is {getattr(spread, rank):.1f}, over its budget of {limit}"
            for rank, limit in limits.items()
            if getattr(spread, rank) > limit
        ]
    disturbed = "The server had other traffic." if kv_replay.observed.had_other_traffic else None
    assert not over, problems_in(kv_case, [*over, disturbed])
