"""These checks send requests at once, so that the cache fills up and some are preempted.

They need `concurrency` in the case. The first request goes alone, and then all the others. If none is
preempted, the checks skip.
"""

import pytest

from kvconform.cases.case import Case
from kvconform.checks.marks import applies_to
from kvconform.engines.target import Target
from kvconform.measuring import invariants
from kvconform.measuring.observation import Observation
from kvconform.measuring.passes import observe_idle
from kvconform.measuring.violations import violation

pytestmark = applies_to(lambda case: case.concurrency)
with_one_cache = applies_to(lambda case: not case.deployment.tier)


@with_one_cache
@pytest.mark.compares_hits
def test_concurrent_hits_stay_within_bounds(kv_case: Case, kv_crowd: Observation) -> None:
    """A request reuses what cannot have been evicted, and no more than it shares with some other one."""
    bounds = invariants.no_hit_exceeds_what_was_computed, invariants.cached_prefixes_hit
    assert not (found := violation(kv_case, kv_crowd, *bounds)), found


def test_preempted_requests_complete(kv_case: Case, kv_target: Target, kv_crowd: Observation) -> None:
    """A request that was preempted still ends with its own lengths, and leaves no block in use."""
    assert not (found := violation(kv_case, kv_crowd, *invariants.LENGTHS)), found
    idle = observe_idle(kv_target)
    assert not (found := violation(kv_case, idle, invariants.idle_engines_hold_no_block)), found


@with_one_cache
def test_usage_counts_only_first_starts(kv_case: Case, kv_crowd: Observation) -> None:
    """`cached_tokens` is the hit of a request's first start, and not that of a start after a preemption."""
    assert not (found := violation(kv_case, kv_crowd, invariants.usage_is_true)), found


@with_one_cache
def test_counters_count_each_request_once(kv_case: Case, kv_crowd: Observation) -> None:
    """Neither waiting for free blocks nor being preempted adds to the prefix-cache counters."""
    assert not (found := violation(kv_case, kv_crowd, *invariants.COUNTERS)), found
