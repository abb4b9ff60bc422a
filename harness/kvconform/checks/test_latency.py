"""These checks stream each request at its arrival time, without waiting for replies or retrying.

Latencies are measured from the moment of sending. TPOT (time per output token) is the time between the first
and the last output token, divided by the number of output tokens minus one.
"""

from kvconform.cases.case import Case
from kvconform.checks.marks import EngineNeed, applies_to, needs
from kvconform.checks.messages import describe_problems
from kvconform.measuring import invariants
from kvconform.measuring.latency import LATE_LIMIT_MS, LatencyReplay
from kvconform.measuring.violations import describe_violation

pytestmark = applies_to(lambda case: case.latency)


def test_replay_completes(kv_case: Case, kv_replay: LatencyReplay) -> None:
    """Every request streams to completion with the case's lengths. The timings go into the run record."""
    failure = describe_violation(kv_case, kv_replay.observed, *invariants.LENGTHS)
    assert not failure, failure


@needs(EngineNeed.WEIGHTS)
@applies_to(lambda case: case.latency and case.latency.budgets)
def test_latency_is_within_budget(kv_case: Case, kv_replay: LatencyReplay) -> None:
    """Every latency budget holds, and the client sent at most 20 ms late at p99. This needs real weights."""
    latencies = kv_replay.metrics
    budgets = kv_case.latency.budgets if kv_case.latency else {}
    assert not latencies.client_fell_behind, (
        f"{kv_case.id}, the client fell behind: it sent {latencies.late_p99_ms:.0f} ms late at p99, over "
        f"{LATE_LIMIT_MS} ms, so the server did not get the case's load. "
        "Lower the speed-up, or use a less busy machine."
    )
    exceeded = []
    for metric, limits in budgets.items():
        percentiles = latencies.percentiles(metric)
        assert percentiles, (
            f"{kv_case.id}, {metric} has a budget, but no request has the two output tokens that are needed "
            "to measure it. Give the case longer outputs, or remove that budget."
        )
        exceeded += [
            f"{metric} {percentile} is {getattr(percentiles, percentile):.1f}, over its budget of {limit}"
            for percentile, limit in limits.items()
            if getattr(percentiles, percentile) > limit
        ]
    traffic_note = (
        "The server had other traffic, which may have slowed it down."
        if kv_replay.observed.had_other_traffic
        else None
    )
    assert not exceeded, describe_problems(
        kv_case,
        [*exceeded, traffic_note],
        "If this latency is acceptable, raise `latency.budgets` in the case.",
    )
