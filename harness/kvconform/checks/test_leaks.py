"""These checks show that no chunk stays locked in LMCache's server, however a request ended."""

import pytest

from kvconform.cases.case import Case
from kvconform.cases.prepared import PreparedCase
from kvconform.checks.marks import applies_to, has_an_lmcache_server, needs
from kvconform.engines.target import Capability, Target
from kvconform.measuring import invariants
from kvconform.measuring.passes import observe_locks, send_and_abort, send_together
from kvconform.measuring.violations import violation

pytestmark = [
    pytest.mark.disturbs_server,
    applies_to(lambda case: has_an_lmcache_server(case) and case.concurrency),
    needs(Capability.TIER_COUNTERS, Capability.RESTART),  # on a shared server, a lock may be another's
]


def test_finished_requests_leave_no_lock(kv_case: Case, kv_prepared: PreparedCase, kv_target: Target) -> None:
    """After requests that overlapped and were preempted, LMCache can evict every chunk."""
    assert kv_case.concurrency
    send_together(kv_target, kv_prepared.bodies, kv_case.concurrency)
    assert not (found := violation(kv_case, observe_locks(kv_target), invariants.idle_tiers_hold_no_lock)), (
        found
    )


@applies_to(lambda case: "running" in case.aborts)
def test_aborted_requests_leave_no_lock(kv_case: Case, kv_prepared: PreparedCase, kv_target: Target) -> None:
    """After a client hangs up on a running request, LMCache can evict every chunk."""
    send_and_abort(kv_target, kv_prepared.bodies, at_once=1)
    assert not (found := violation(kv_case, observe_locks(kv_target), invariants.idle_tiers_hold_no_lock)), (
        found
    )


@pytest.mark.disturbs_server(last=True)
@applies_to(lambda case: "waiting" in case.aborts)
def test_aborts_in_the_queue_leave_no_lock(
    kv_case: Case, kv_prepared: PreparedCase, kv_target: Target
) -> None:
    """After requests are aborted between their lookup and their start, LMCache can evict every chunk."""
    assert kv_case.concurrency
    send_and_abort(kv_target, kv_prepared.bodies, kv_case.concurrency)
    assert not (found := violation(kv_case, observe_locks(kv_target), invariants.idle_tiers_hold_no_lock)), (
        found
    )
