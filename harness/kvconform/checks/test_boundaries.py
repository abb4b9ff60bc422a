"""These checks probe a case's deployment at the prompt lengths that its layout makes special.

They need none of the case's traffic. The [boundary sweep](../concepts/boundaries.md) runs once for each
deployment, and its cases share the result. A failure names the length and the path, and the fewest requests
that show it are written to `artifacts/CASE.min.yaml`.
"""

from collections.abc import Callable

import pytest

from kvconform.boundaries import rules
from kvconform.boundaries.sweep import BoundarySweep
from kvconform.boundaries.trials import CachePath
from kvconform.cases.case import Case
from kvconform.checks.marks import EngineNeed, applies_to, needs
from kvconform.connectors.in_engine import Nixl
from kvconform.engines.target import Capability
from kvconform.errors import BeyondLimit, Unsupported
from kvconform.measuring import invariants

RequireRules = Callable[..., None]
pytestmark = [pytest.mark.disturbs_server, applies_to(lambda case: not case.is_derived)]
_simulated = needs(EngineNeed.SIMULATION)


def _may_have_a_tier(case: Case) -> bool:
    return case.deployment.connector is not None and case.deployment.connector.kind is not Nixl


@pytest.mark.compares_hits
@applies_to(lambda case: case.deployment.prefix_caching)
def test_the_gpu_cache_hits_at_every_boundary(kv_boundaries: BoundarySweep, kv_require: RequireRules) -> None:
    """In the GPU's cache, each repeat, extension and shared prefix gets the hit that the layout allows.

    A longer prefix also never hits over a block less than a shorter one.
    """
    if not kv_boundaries.layout.prefix_caching:
        raise Unsupported(". ".join(Capability.PREFIX_CACHING.value))
    kv_require(rules.hits_through(CachePath.GPU))
    if not rules.has_bounds(kv_boundaries, CachePath.GPU):
        raise BeyondLimit("no prompt that fits in the engine is long enough to hit. Raise max_model_len.")


@pytest.mark.compares_hits
@applies_to(_may_have_a_tier)
def test_the_tier_hits_at_every_boundary(kv_boundaries: BoundarySweep, kv_require: RequireRules) -> None:
    """Once the GPU's cache is emptied, the tier supplies what the layout allows, and what the GPU did."""
    tier = kv_boundaries.layout.cache_tier
    if not tier:
        raise Unsupported("the KV connector has no cache tier with these flags")
    if tier.selective_setting:
        raise BeyondLimit(f"with {tier.selective_setting}, the tier need not store or fetch every prompt")
    if not (
        kv_boundaries.started_as or any(one.trial.path is CachePath.TIER for one in kv_boundaries.results)
    ):
        raise Unsupported(". ".join(Capability.RESET.value))
    kv_require(rules.hits_through(CachePath.TIER))
    if not rules.has_bounds(kv_boundaries, CachePath.TIER):
        raise BeyondLimit(
            "no prompt that is long enough to hit fits both in the engine and in a fifth of the tier. "
            "Give the case a larger tier or max_model_len."
        )


@_simulated
@applies_to(lambda case: case.load and case.load.prefill_replicas)
def test_the_decode_pool_gets_each_prompt_at_every_boundary(kv_require: RequireRules) -> None:
    """With P/D disaggregation, the decode pool computes no whole block of a prompt again."""
    kv_require(rules.the_decode_pool_gets_each_prompt)


@_simulated
def test_requests_end_at_every_boundary(kv_require: RequireRules) -> None:
    """vLLM neither crashes nor stalls at any length up to the maximum, and each request gets its output."""
    kv_require(rules.in_each_trial(*invariants.LENGTHS), rules.no_step_hangs)


@_simulated
def test_kv_stays_true_at_every_boundary(kv_require: RequireRules) -> None:
    """Through each path, a request reuses only KV that was computed, and computed for its own prefix."""
    kv_require(rules.in_each_trial(invariants.no_hit_exceeds_what_was_computed, invariants.kv_is_true))


@_simulated
def test_accounting_is_true_at_every_boundary(kv_require: RequireRules) -> None:
    """Each request's usage has its true hit, the counters add up, and no block or chunk stays held."""
    leaks = invariants.idle_engines_hold_no_block, invariants.idle_tiers_hold_no_lock
    kv_require(
        rules.in_each_trial(invariants.usage_is_true), rules.in_the_totals(*invariants.COUNTERS, *leaks)
    )
