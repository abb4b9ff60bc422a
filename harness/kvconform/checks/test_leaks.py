"""Nothing that a request held stays behind, however it ended."""

import pytest

from kvconform.cases.case import Case
from kvconform.cases.prepared import Prepared
from kvconform.checks.marks import applies_to, has_an_lmcache_server, needs
from kvconform.measuring.passes import send_and_abort, send_together
from kvconform.targets.target import Capability, Target

pytestmark = [
    pytest.mark.disturbs_server,
    applies_to(lambda case: has_an_lmcache_server(case) and case.concurrency),
    needs(Capability.TIER_COUNTERS, Capability.RESTART),  # on a shared server, a lock may be another's
]


def _locked_chunks(target: Target) -> int:
    assert target.tier
    return target.tier.locked_chunks()


def test_finished_requests_leave_no_lock(kv_case: Case, kv_prepared: Prepared, kv_target: Target) -> None:
    """After requests that overlapped and were preempted, LMCache can evict every chunk."""
    assert kv_case.concurrency
    send_together(kv_target, kv_prepared.bodies, kv_case.concurrency)
    locked = _locked_chunks(kv_target)
    assert not locked, f"{kv_case.id}, {locked} chunks stay locked after all requests have finished"


@applies_to(lambda case: "running" in case.aborts)
def test_aborted_requests_leave_no_lock(kv_case: Case, kv_prepared: Prepared, kv_target: Target) -> None:
    """The same holds for a request whose client hangs up while it runs."""
    send_and_abort(kv_target, kv_prepared.bodies, at_once=1)
    locked = _locked_chunks(kv_target)
    assert not locked, f"{kv_case.id}, {locked} chunks stay locked after a running request was aborted"


@pytest.mark.disturbs_server(last=True)
@applies_to(lambda case: "waiting" in case.aborts)
def test_aborts_in_the_queue_leave_no_lock(kv_case: Case, kv_prepared: Prepared, kv_target: Target) -> None:
    """And for requests that are aborted after their lookup, while they wait for room."""
    assert kv_case.concurrency
    aborted = send_and_abort(kv_target, kv_prepared.bodies, kv_case.concurrency)
    locked = _locked_chunks(kv_target)
    assert not locked, f"{kv_case.id}, {locked} chunks stay locked after {aborted} requests were aborted"
