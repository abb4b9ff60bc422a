"""These checks verify that each hit supplies the right KV.

They need a weightless server, which is vLLM with a worker that has no model. That worker records which prefix
each KV slot would hold, and compares this record, the shadow KV, with what each request reads.
"""

import zlib

from kvconform.cases.case import Case
from kvconform.checks.marks import EngineNeed, applies_to, needs
from kvconform.engines.bodies import probe_body
from kvconform.engines.target import Target
from kvconform.measuring import invariants
from kvconform.measuring.observation import Observation
from kvconform.measuring.passes import send_as_a_burst
from kvconform.measuring.probes import longest_prompt
from kvconform.measuring.violations import describe_violation

pytestmark = needs(EngineNeed.NO_WEIGHTS)
_BLOCKS_SHARED = 3
_OUTPUT_TOKENS = 4
_VARIANTS = 500


# For a case with a KV connector, test_loaded_kv_is_the_stored_kv checks this instead.
@applies_to(lambda case: not case.deployment.connector)
def test_reused_kv_is_that_of_the_prefix(kv_case: Case, kv_pass: Observation) -> None:
    """In every KV cache group, each slot that a request reads holds KV computed for that request's prefix."""
    failure = describe_violation(kv_case, kv_pass, invariants.kv_is_true)
    assert not failure, failure


@applies_to(lambda case: case.deployment.prefix_caching)
def test_kv_stays_true_in_a_burst(kv_case: Case, kv_target: Target) -> None:
    """Four requests with one uncached prefix start in the same step, and none reads uncomputed KV."""
    size = kv_target.layout.block_size
    longest = longest_prompt(kv_target, _OUTPUT_TOKENS)
    # Each case uses different tokens, so that KV left by another case's burst cannot make a slot look right.
    variant = 2 + zlib.crc32(kv_case.id.encode()) % _VARIANTS
    lengths = [min(_BLOCKS_SHARED * size + extra, longest) for extra in (1, 1, size // 2, size + 1)]
    burst = send_as_a_burst(kv_target, [probe_body(length, variant, _OUTPUT_TOKENS) for length in lengths])
    failure = describe_violation(kv_case, burst, invariants.kv_is_true)
    assert not failure, failure


@applies_to(lambda case: case.concurrency)
def test_kv_stays_true_under_preemption(kv_case: Case, kv_crowd: Observation) -> None:
    """No request reads uncomputed KV or another prefix's KV while requests are preempted and resumed."""
    failure = describe_violation(kv_case, kv_crowd, invariants.kv_is_true)
    assert not failure, failure
