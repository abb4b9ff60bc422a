"""These checks apply to a simulated case, which is a case with a `load`.

They follow every scheduler step, and do not depend on any release's cache rules. A failure names its seed,
and the smallest load that reproduces it is written to `artifacts/CASE.min.yaml`. With fault injection, the
checks of hits and of preemptions are left out, because aborts and resets change both.
"""

from collections.abc import Callable

import pytest

from kvconform.cases.case import Case
from kvconform.checks.marks import applies_to
from kvconform.measuring import invariants
from kvconform.measuring.simulated import SimulatedEvidence
from kvconform.measuring.violations import describe_violation

FindViolation = Callable[[invariants.Invariant], str | None]

# A request has no well-defined hit if it is aborted, or if the cache is reset while it runs.
_without_fault_injection = applies_to(lambda case: not case.has_injected_faults)


@pytest.mark.compares_hits
def test_every_request_ends_under_load(kv_violation: FindViolation) -> None:
    """vLLM neither crashes nor stalls, and each request gets its output, unless kvconform aborts it.

    A stall is any of these: 1,000 steps that compute nothing; computing ten times the tokens of the open
    requests without any output; or one step that takes longer than `--engine-timeout`.
    """
    failure = kv_violation(invariants.every_request_ends)
    assert not failure, failure


def test_prompts_arrive_whole_under_load(kv_violation: FindViolation) -> None:
    """The model receives each prompt in full.

    Only a prefill pool may leave a prompt's end to the decode pool.
    """
    failure = kv_violation(invariants.prompts_arrive_whole)
    assert not failure, failure


@pytest.mark.compares_hits
def test_no_hit_exceeds_what_was_computed(kv_violation: FindViolation) -> None:
    """A request reuses only a prefix that its engine has computed, and nothing if caching is off."""
    failure = kv_violation(invariants.no_hit_exceeds_what_was_computed)
    assert not failure, failure


@_without_fault_injection
def test_a_cache_with_room_hits_under_load(kv_violation: FindViolation) -> None:
    """Each request reuses every prefix that the GPU's cache or the tier cannot have evicted."""
    failure = kv_violation(invariants.cached_prefixes_hit)
    assert not failure, failure


@_without_fault_injection
def test_a_preemption_frees_blocks(kv_violation: FindViolation) -> None:
    """When the scheduler preempts a request that has blocks to itself, the pool gains at least one."""
    failure = kv_violation(invariants.preemptions_free_blocks)
    assert not failure, failure


@_without_fault_injection
def test_usage_has_the_true_hits_under_load(kv_violation: FindViolation) -> None:
    """Each request's `cached_tokens` equals the tokens that the worker skipped at its first scheduling."""
    failure = kv_violation(invariants.usage_is_true)
    assert not failure, failure


@_without_fault_injection
def test_counters_add_up_under_load(kv_violation: FindViolation) -> None:
    """Each engine's prefix cache query and hit counters equal the sums over the requests that it was sent."""
    failure = kv_violation(invariants.counters_add_up)
    assert not failure, failure


def test_an_idle_engine_holds_no_block(kv_violation: FindViolation) -> None:
    """Whenever an engine has no requests, including at the end of the run, all its blocks are free."""
    failure = kv_violation(invariants.idle_engines_hold_no_block)
    assert not failure, failure


@applies_to(lambda case: case.deployment.connector)
def test_an_idle_tier_holds_no_lock(kv_violation: FindViolation) -> None:
    """After all requests and KV transfers have finished, the KV connector can evict everything it holds."""
    failure = kv_violation(invariants.idle_tiers_hold_no_lock)
    assert not failure, failure


def test_no_counter_goes_down(kv_violation: FindViolation) -> None:
    """No step or request adds a negative number to a Prometheus counter, which would crash the API server."""
    failure = kv_violation(invariants.no_counter_goes_down)
    assert not failure, failure


def test_kv_stays_true_under_load(kv_violation: FindViolation) -> None:
    """Each KV slot that a request reads holds KV that was computed for that request's prefix.

    This is checked for the first seed, and with fault injection for every seed.
    """
    failure = kv_violation(invariants.kv_is_true)
    assert not failure, failure


@applies_to(lambda case: case.expect.min_hit_rate is not None)
def test_hit_rate_under_load_is_at_least_the_minimum(kv_case: Case, kv_load: SimulatedEvidence) -> None:
    """With the first seed, the share of prompt tokens that were reused is at least `expect.min_hit_rate`."""
    minimum = invariants.hit_rate_is_at_least(kv_case.expect.min_hit_rate or 0)
    first = next(
        (observed for observed in kv_load.observations if not observed.fault), kv_load.observations[0]
    )
    failure = describe_violation(kv_case, first, minimum)
    assert not failure, failure
