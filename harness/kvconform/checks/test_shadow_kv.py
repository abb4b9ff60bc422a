"""These checks show that hits are true, and need a weightless server.

Its worker notes which prefix each KV slot holds, and compares that with what each request reads. That record
is the shadow KV.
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
from kvconform.measuring.violations import violation

pytestmark = needs(EngineNeed.NO_WEIGHTS)
_BLOCKS_SHARED, _OUTPUT, _VARIANTS = 3, 4, 500


# With a second tier, test_loaded_kv_is_the_stored_kv follows the KV through it.
@applies_to(lambda case: not case.deployment.tier)
def test_reused_kv_is_that_of_the_prefix(kv_case: Case, kv_pass: Observation) -> None:
    """In every group, each slot that a request reads holds KV that was computed, and for its own prefix."""
    assert not (found := violation(kv_case, kv_pass, invariants.kv_is_true)), found


@applies_to(lambda case: case.deployment.prefix_caching)
def test_kv_stays_true_in_a_burst(kv_case: Case, kv_target: Target) -> None:
    """Four requests with one uncached prefix start in one step, and none reads KV before it is computed."""
    size, longest = kv_target.layout.block_size, longest_prompt(kv_target, _OUTPUT)
    # Tokens of the case's own, so that no slot is right by what another case's burst left in it.
    variant = 2 + zlib.crc32(kv_case.id.encode()) % _VARIANTS
    lengths = [min(_BLOCKS_SHARED * size + more, longest) for more in (1, 1, size // 2, size + 1)]
    burst = send_as_a_burst(kv_target, [probe_body(length, variant, _OUTPUT) for length in lengths])
    assert not (found := violation(kv_case, burst, invariants.kv_is_true)), found


@applies_to(lambda case: case.concurrency)
def test_kv_stays_true_under_preemption(kv_case: Case, kv_crowd: Observation) -> None:
    """No request reads missing or foreign KV while requests overlap, are preempted and start again."""
    assert not (found := violation(kv_case, kv_crowd, invariants.kv_is_true)), found
