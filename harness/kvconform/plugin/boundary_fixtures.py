"""The fixtures of the boundary sweep, which all cases of one deployment share."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import pytest

from kvconform.boundaries.failures import require_rules
from kvconform.boundaries.rules import Finding, Rule
from kvconform.boundaries.shared import SharedSweeps
from kvconform.boundaries.sweep import BoundarySweep
from kvconform.boundaries.trials import Trial
from kvconform.cases.case import Case
from kvconform.measuring.servers import ServerManager
from kvconform.measuring.shrinking import Shrinker
from kvconform.measuring.suite import Suite


@pytest.fixture(scope="session")
def kv_sweeps(kv_suite: Suite, kv_servers: ServerManager) -> SharedSweeps:
    return SharedSweeps(kv_suite, kv_servers)


@pytest.fixture
def kv_boundaries(
    request: pytest.FixtureRequest, kv_case: Case, kv_suite: Suite, kv_sweeps: SharedSweeps
) -> BoundarySweep:
    """The results of the boundary sweep on the case's deployment."""
    if kv_suite.options.vllm_url:
        return kv_sweeps.on_server(request.getfixturevalue("kv_target"))
    return kv_sweeps.simulated(kv_case)


@pytest.fixture
def kv_require(
    request: pytest.FixtureRequest,
    kv_case: Case,
    kv_boundaries: BoundarySweep,
    kv_sweeps: SharedSweeps,
    kv_shrinker: Shrinker,
    kv_suite: Suite,
) -> Callable[..., None]:
    """A function that fails the check if the boundary sweep violates any of the rules that it is given."""

    def shrink(finding: Finding, rule: Rule) -> tuple[Trial, Path] | None:
        if request.node.get_closest_marker("xfail") or not kv_boundaries.started_as:
            return None
        with kv_shrinker.spend_budget() as deadline:
            shrunk = kv_sweeps.shrink(kv_case, finding, rule, deadline, kv_shrinker.folder)
        return shrunk and (shrunk[0], Path(kv_suite.options.artifacts, shrunk[1].name))

    return partial(require_rules, kv_case, kv_boundaries, shrink)
