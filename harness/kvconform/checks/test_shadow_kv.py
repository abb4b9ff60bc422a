"""Hits are true. The weightless worker notes which prefix each slot holds, and checks what it reads."""

import zlib

import pytest

from kvconform.cases.case import Case
from kvconform.checks.marks import applies_to
from kvconform.checks.messages import wrong_kv
from kvconform.measuring.needs import require_shadow_kv
from kvconform.measuring.observation import Observation
from kvconform.measuring.passes import send_as_a_burst
from kvconform.measuring.probes import longest_prompt
from kvconform.targets.bodies import probe_body
from kvconform.targets.target import Target

pytestmark = pytest.mark.needs_weightless
_BLOCKS_SHARED, _OUTPUT, _VARIANTS = 3, 4, 500


# With a second tier, test_loaded_kv_is_the_stored_kv follows the KV through it.
@applies_to(lambda case: not case.deployment.tier)
def test_reused_kv_is_that_of_the_prefix(kv_case: Case, kv_target: Target, kv_pass: Observation) -> None:
    """In every group, each slot that a request reads holds KV that was computed, and for its own prefix."""
    require_shadow_kv(kv_target, kv_pass)
    checks = kv_pass.by_request(kv_pass.log.kv_checks)
    assert all(check and check[1] == 0 for check in checks), wrong_kv(kv_case, checks)


@applies_to(lambda case: case.deployment.prefix_caching)
def test_kv_stays_true_in_a_burst(kv_case: Case, kv_target: Target) -> None:
    """The same holds where requests start in one step, and one of them has yet to compute what they share."""
    size, longest = kv_target.layout.block_size, longest_prompt(kv_target, _OUTPUT)
    # Tokens of the case's own, so that no slot is right by what another case's burst left in it.
    variant = 2 + zlib.crc32(kv_case.id.encode()) % _VARIANTS
    lengths = [min(_BLOCKS_SHARED * size + more, longest) for more in (1, 1, size // 2, size + 1)]
    burst = send_as_a_burst(kv_target, [probe_body(length, variant, _OUTPUT) for length in lengths])
    require_shadow_kv(kv_target, burst)
    checks = burst.by_request(burst.log.kv_checks)
    assert all(check and check[1] == 0 for check in checks), wrong_kv(kv_case, checks)


@applies_to(lambda case: case.concurrency)
def test_kv_stays_true_under_preemption(kv_case: Case, kv_target: Target, kv_crowd: Observation) -> None:
    """And while requests overlap, take each other's blocks, and start again."""
    require_shadow_kv(kv_target, kv_crowd)
    checks = kv_crowd.by_request(kv_crowd.log.kv_checks)
    assert all(check and check[1] == 0 for check in checks), wrong_kv(kv_case, checks)
