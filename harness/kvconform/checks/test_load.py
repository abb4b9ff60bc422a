"""These checks are for a case with a `load`. They follow every step, and need no release's rules.

A failure names its seed, and the smallest load that still shows it is written to `artifacts/CASE.min.yaml`.
Fault injection leaves out the three checks that add up hits, because an aborted request has no single hit.
"""

from collections.abc import Callable

import pytest

from kvconform.cases.case import Case
from kvconform.checks.marks import applies_to
from kvconform.errors import BeyondLimit
from kvconform.measuring import invariants
from kvconform.measuring.residency import can_follow_residency
from kvconform.measuring.simulated import SimulatedEvidence
from kvconform.measuring.violations import violation
from kvconform.models.shape import unusual_layers

FindViolation = Callable[[invariants.Invariant], str | None]

# A request has no single hit once it is aborted, or once the cache is reset under it.
_without_fault_injection = applies_to(lambda case: not case.has_injected_faults)


@pytest.mark.compares_hits
def test_every_request_ends_under_load(kv_violation: FindViolation) -> None:
    """vLLM neither crashes nor stalls, and each request gets its tokens, unless kvconform aborts it.

    A stall is 1,000 steps that compute nothing, ten times the open requests computed with no output, or one
    step that takes longer than `--engine-timeout`.
    """
    assert not (found := kv_violation(invariants.every_request_ends)), found


def test_prompts_arrive_whole_under_load(kv_violation: FindViolation) -> None:
    """The model gets each prompt in full. Only a prefill pool may leave its end to the decode pool."""
    assert not (found := kv_violation(invariants.prompts_arrive_whole)), found


@pytest.mark.compares_hits
def test_no_hit_exceeds_what_was_computed(kv_violation: FindViolation) -> None:
    """A request reuses only a prefix that its own engine has computed, and with caching off nothing."""
    assert not (found := kv_violation(invariants.no_hit_exceeds_what_was_computed)), found


@_without_fault_injection
@applies_to(lambda case: not unusual_layers(case.profile.config))
def test_a_cache_with_room_hits_under_load(kv_load: SimulatedEvidence, kv_violation: FindViolation) -> None:
    """Each request reuses every prefix that cannot have been evicted. This needs full attention."""
    assert not (found := kv_violation(invariants.cached_prefixes_hit)), found
    if kv_load.target.layout.prefix_caching and not can_follow_residency(kv_load.observations[0]):
        raise BeyondLimit("under load, kvconform has a lower bound only for one group of full attention")


@_without_fault_injection
def test_usage_has_the_true_hits_under_load(kv_violation: FindViolation) -> None:
    """Each request's `cached_tokens` is what the worker was spared at its first start."""
    assert not (found := kv_violation(invariants.usage_is_true)), found


@_without_fault_injection
def test_counters_add_up_under_load(kv_violation: FindViolation) -> None:
    """Each engine's counters of queries and of hits are the sums over the requests that it was sent."""
    assert not (found := kv_violation(invariants.counters_add_up)), found


def test_an_idle_engine_holds_no_block(kv_violation: FindViolation) -> None:
    """Whenever an engine has no request, as at the end, all its blocks are free."""
    assert not (found := kv_violation(invariants.idle_engines_hold_no_block)), found


@applies_to(lambda case: case.deployment.tier)
def test_an_idle_tier_holds_no_lock(kv_violation: FindViolation) -> None:
    """Once every request has ended and every copy is reported, the tier can evict all that it has."""
    assert not (found := kv_violation(invariants.idle_tiers_hold_no_lock)), found


def test_no_counter_goes_down(kv_violation: FindViolation) -> None:
    """No step and no request adds a negative number to a counter, which would end the API server."""
    assert not (found := kv_violation(invariants.no_counter_goes_down)), found


def test_kv_stays_true_under_load(kv_violation: FindViolation) -> None:
    """Each slot that a request reads holds KV that was computed, and for its own prefix.

    This is followed for the first seed, and with fault injection for every seed.
    """
    assert not (found := kv_violation(invariants.kv_is_true)), found


@applies_to(lambda case: case.expect.min_hit_rate is not None)
def test_hit_rate_under_load_is_at_least_the_minimum(kv_case: Case, kv_load: SimulatedEvidence) -> None:
    """With the first seed, the share of the prompt tokens that were reused is at least `min_hit_rate`."""
    minimum = invariants.hit_rate_is_at_least(kv_case.expect.min_hit_rate or 0)
    first = next((one for one in kv_load.observations if not one.fault), kv_load.observations[0])
    assert not (found := violation(kv_case, first, minimum)), found
