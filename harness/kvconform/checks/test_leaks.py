"""These checks verify that no chunk stays locked in LMCache's server, regardless of how a request ended."""

import pytest

from kvconform.cases.case import Case
from kvconform.cases.prepared import PreparedCase
from kvconform.checks.marks import applies_to, has_lmcache_server, needs
from kvconform.engines.target import Capability, Target
from kvconform.measuring import invariants
from kvconform.measuring.passes import observe_locks, send_and_abort, send_concurrently
from kvconform.measuring.violations import describe_violation

pytestmark = [
    pytest.mark.disturbs_server,
    applies_to(lambda case: has_lmcache_server(case) and case.concurrency),
    # Only a server that kvconform can restart is private. On a shared one, another client may hold a lock.
    needs(Capability.CONNECTOR_COUNTERS, Capability.RESTART),
]


def test_finished_requests_leave_no_lock(kv_case: Case, kv_prepared: PreparedCase, kv_target: Target) -> None:
    """After concurrent requests that were preempted have finished, LMCache can evict every chunk."""
    assert kv_case.concurrency
    send_concurrently(kv_target, kv_prepared.bodies, kv_case.concurrency)
    failure = describe_violation(kv_case, observe_locks(kv_target), invariants.idle_tiers_hold_no_lock)
    assert not failure, failure


@applies_to(lambda case: "running" in case.aborts)
def test_aborted_requests_leave_no_lock(kv_case: Case, kv_prepared: PreparedCase, kv_target: Target) -> None:
    """After a client aborts a running request, LMCache can evict every chunk."""
    send_and_abort(kv_target, kv_prepared.bodies, concurrency=1)
    failure = describe_violation(kv_case, observe_locks(kv_target), invariants.idle_tiers_hold_no_lock)
    assert not failure, failure


@pytest.mark.disturbs_server(last=True)
@applies_to(lambda case: "waiting" in case.aborts)
def test_aborts_in_the_queue_leave_no_lock(
    kv_case: Case, kv_prepared: PreparedCase, kv_target: Target
) -> None:
    """After requests are aborted in the queue, between lookup and start, LMCache can evict every chunk."""
    assert kv_case.concurrency
    send_and_abort(kv_target, kv_prepared.bodies, kv_case.concurrency)
    failure = describe_violation(kv_case, observe_locks(kv_target), invariants.idle_tiers_hold_no_lock)
    assert not failure, failure
