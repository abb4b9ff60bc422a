"""Requests that overlap and run out of room. Their order is unknown, so these rules hold for any."""

import pytest

from kvconform.cases.case import Case
from kvconform.checks.marks import applies_to
from kvconform.checks.messages import unequal_counters, unequal_requests
from kvconform.estimates.bounds import hit_bounds
from kvconform.measuring.needs import require_hits, require_log
from kvconform.measuring.observation import Observation
from kvconform.targets.target import Target
from kvconform.traces.trace import Trace

pytestmark = applies_to(lambda case: case.concurrency)
with_one_cache = applies_to(lambda case: not case.deployment.tier)


@with_one_cache
@pytest.mark.compares_hits
def test_concurrent_hits_stay_within_bounds(
    kv_case: Case, kv_trace: Trace, kv_target: Target, kv_crowd: Observation
) -> None:
    """A request reuses the prefix that all requests share, and no more than it shares with some other one.

    Some request must compute each distinct block, so the hits add up to no more than the ideal cache's.
    """
    require_hits(kv_target, kv_crowd)
    bounds = hit_bounds(kv_trace, kv_target.layout)
    for index, (least, hit, most) in enumerate(
        zip(bounds.least, kv_crowd.per_request, bounds.most, strict=True)
    ):
        assert least <= hit <= most, f"{kv_case.id}, request {index} reused {hit}, outside {least} to {most}"
    assert kv_crowd.hit_tokens <= bounds.total, (
        f"{kv_case.id}, the hits add up to {kv_crowd.hit_tokens}, and no order gives over {bounds.total}"
    )


def test_preempted_requests_complete(kv_case: Case, kv_trace: Trace, kv_crowd: Observation) -> None:
    """A request that was preempted still ends with its own prompt and completion lengths."""
    counted, lengths = kv_crowd.token_counts, kv_trace.token_counts
    assert counted == lengths, unequal_requests(kv_case, "prompt and completion tokens", counted, lengths)


@with_one_cache
def test_usage_counts_only_first_starts(kv_case: Case, kv_target: Target, kv_crowd: Observation) -> None:
    """What a request finds cached when it starts again after a preemption is not in its cached_tokens."""
    require_log(kv_target, kv_crowd)
    require_hits(kv_target, kv_crowd)
    logged, usage = kv_crowd.first_starts, kv_crowd.prompts_and_hits
    assert logged == usage, unequal_requests(
        kv_case, "prompt and hit at its first start in the log", logged, usage
    )


@with_one_cache
def test_counters_count_each_request_once(kv_case: Case, kv_target: Target, kv_crowd: Observation) -> None:
    """Neither waiting for room nor being preempted adds to the prefix-cache counters."""
    require_hits(kv_target, kv_crowd)
    expected = kv_crowd.usage_as_counters(kv_target.layout.prefix_caching)
    grown = {key: kv_crowd.counters.get(key) for key in expected}
    assert grown == expected, unequal_counters(kv_case, grown, expected)
