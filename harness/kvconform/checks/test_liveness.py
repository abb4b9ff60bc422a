"""This check verifies that the cache hits at all. It needs neither an estimate nor a second release."""

from dataclasses import replace

from kvconform.cases.case import Case
from kvconform.checks.marks import applies_to
from kvconform.engines.bodies import probe_body
from kvconform.engines.target import Capability, Target
from kvconform.measuring import invariants
from kvconform.measuring.needs import require
from kvconform.measuring.observation import Observation
from kvconform.measuring.passes import send_sequentially
from kvconform.measuring.probes import longest_prompt
from kvconform.measuring.violations import describe_violation
from kvconform.traces.trace import Request, build_trace

_PROBED_BLOCKS = (3, 5)
# These prompts differ from those of other probes, which an engine that ignores salts would find cached.
_FIRST_VARIANT = 50
_PROBE = "repeated prompts"


def _send_repeated_prompts(target: Target) -> Observation:
    """Send two probe prompts twice each.

    This catches a broken cache even if none of the case's repeats fit in the cache.
    """
    size = target.layout.largest_cache_unit
    lengths = [min(blocks * size + size // 2, longest_prompt(target, 1)) for blocks in _PROBED_BLOCKS]
    prompts = [(variant, length) for variant, length in enumerate(lengths, _FIRST_VARIANT) for _ in range(2)]
    trace = build_trace(
        [Request(0, length, 1, [variant] * -(-length // size)) for variant, length in prompts], size
    )
    observed = send_sequentially(
        target, [probe_body(length, variant) for variant, length in prompts], trace=trace
    )
    return replace(observed, traffic_name="prompts that were sent twice", run_name="in a probe")


@applies_to(lambda case: case.deployment.prefix_caching or case.deployment.connector)
def test_repeats_that_have_room_hit(kv_case: Case, kv_target: Target, kv_observed: Observation) -> None:
    """Repeated prompts that fit in the GPU's cache or the CPU tier get at least the lower bound on hits."""
    if not kv_target.connector:
        require(kv_target, Capability.PREFIX_CACHING)
    # With an assumed layout, it is unknown how much of the case fits in the cache.
    if not kv_observed.is_layout_assumed:
        failure = describe_violation(kv_case, kv_observed, invariants.cached_prefixes_hit)
        assert not failure, failure
    # An earlier case's probe counts only if this case's hits show that the cache still works. With a KV
    # connector the probe is always sent, because it also empties the CPU tier for the next case.
    if _PROBE in kv_target.passed_probes and any(kv_observed.per_request) and not kv_target.connector:
        return
    kv_target.passed_probes.discard(_PROBE)
    failure = describe_violation(kv_case, _send_repeated_prompts(kv_target), invariants.cached_prefixes_hit)
    assert not failure, failure
    kv_target.passed_probes.add(_PROBE)
