"""These checks send requests concurrently, so that the cache fills up and some requests are preempted.

They need `concurrency` in the case. The first request is sent alone, and then all the others. If no request
is preempted, the checks are skipped.
"""

import pytest

from kvconform.cases.case import Case
from kvconform.checks.marks import applies_to
from kvconform.engines.target import Target
from kvconform.measuring import invariants
from kvconform.measuring.observation import Observation
from kvconform.measuring.passes import observe_idle
from kvconform.measuring.violations import describe_violation

pytestmark = applies_to(lambda case: case.concurrency)
_without_connector = applies_to(lambda case: not case.deployment.connector)


@_without_connector
@pytest.mark.compares_hits
def test_concurrent_hits_stay_within_bounds(kv_case: Case, kv_crowd: Observation) -> None:
    """A request reuses any prefix that cannot have been evicted, and no more than it shares with another."""
    bounds = invariants.no_hit_exceeds_what_was_computed, invariants.cached_prefixes_hit
    failure = describe_violation(kv_case, kv_crowd, *bounds)
    assert not failure, failure


def test_preempted_requests_complete(kv_case: Case, kv_target: Target, kv_crowd: Observation) -> None:
    """A preempted request still finishes with the right prompt and output lengths, and frees its blocks."""
    failure = describe_violation(kv_case, kv_crowd, *invariants.LENGTHS)
    assert not failure, failure
    idle = observe_idle(kv_target)
    failure = describe_violation(kv_case, idle, invariants.idle_engines_hold_no_block)
    assert not failure, failure


@_without_connector
def test_usage_counts_only_first_starts(kv_case: Case, kv_crowd: Observation) -> None:
    """`cached_tokens` is the hit when a request was first scheduled, not when it resumed after preemption."""
    failure = describe_violation(kv_case, kv_crowd, invariants.usage_is_true)
    assert not failure, failure


@_without_connector
def test_counters_count_each_request_once(kv_case: Case, kv_crowd: Observation) -> None:
    """The prefix cache counters count a request once, even if it waits for free blocks or is preempted."""
    failure = describe_violation(kv_case, kv_crowd, *invariants.COUNTERS)
    assert not failure, failure
