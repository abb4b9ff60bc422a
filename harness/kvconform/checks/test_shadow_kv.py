"""Hits are true. The weightless worker notes which prefix each slot holds, and checks what it reads."""

import pytest

from kvconform.cases.case import Case
from kvconform.checks.marks import applies_to
from kvconform.checks.messages import wrong_kv
from kvconform.targets.needs import require_shadow_kv
from kvconform.targets.observation import Observation

pytestmark = pytest.mark.needs_weightless


# With a second tier, test_loaded_kv_is_the_stored_kv follows the KV through it.
@applies_to(lambda case: not case.deployment.tiers)
def test_reused_kv_is_that_of_the_prefix(kv_case: Case, kv_pass: Observation) -> None:
    """In every group, each slot that a request reads holds KV that was computed, and for its own prefix."""
    require_shadow_kv(kv_pass)
    checks = kv_pass.by_request(kv_pass.log.kv_checks)
    assert all(check and check[1] == 0 for check in checks), wrong_kv(kv_case, checks)


@applies_to(lambda case: case.concurrency)
def test_kv_stays_true_under_preemption(kv_case: Case, kv_crowd: Observation) -> None:
    """The same holds while requests overlap, take each other's blocks, and start again."""
    require_shadow_kv(kv_crowd)
    checks = kv_crowd.by_request(kv_crowd.log.kv_checks)
    assert all(check and check[1] == 0 for check in checks), wrong_kv(kv_case, checks)
