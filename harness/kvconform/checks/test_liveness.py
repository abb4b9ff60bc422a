"""This check verifies that a case's own repeats hit. It needs neither an estimate nor a second release."""

from kvconform.boundaries.failures import require_rules
from kvconform.boundaries.rules import hits_through
from kvconform.boundaries.shared import SharedSweeps
from kvconform.boundaries.trials import CachePath
from kvconform.cases.case import Case
from kvconform.checks.marks import applies_to
from kvconform.engines.target import Capability, Target
from kvconform.measuring import invariants
from kvconform.measuring.needs import require
from kvconform.measuring.observation import Observation
from kvconform.measuring.violations import describe_violation


@applies_to(lambda case: case.deployment.prefix_caching or case.deployment.connector)
def test_repeats_that_have_room_hit(
    kv_case: Case, kv_target: Target, kv_observed: Observation, kv_sweeps: SharedSweeps
) -> None:
    """Repeated prompts that fit in the GPU's cache or the CPU tier get at least the lower bound on hits."""
    if not kv_target.connector:
        require(kv_target, Capability.PREFIX_CACHING)
    if kv_observed.is_layout_assumed:
        # It is unknown how much of the case fits in this server's cache, but a single trial certainly does.
        require_rules(kv_case, kv_sweeps.on_server(kv_target), lambda *_: None, hits_through(CachePath.GPU))
        return
    failure = describe_violation(kv_case, kv_observed, invariants.cached_prefixes_hit)
    assert not failure, failure
