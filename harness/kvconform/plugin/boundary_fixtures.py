"""The fixtures of the boundary sweep, which all cases of one deployment share."""

from collections.abc import Callable
from pathlib import Path

import pytest

from kvconform.boundaries.failures import describe_findings, steps_of
from kvconform.boundaries.rules import Finding, Rule
from kvconform.boundaries.shared import SharedSweeps
from kvconform.boundaries.sweep import BoundarySweep
from kvconform.cases.case import Case
from kvconform.errors import CheckFailure, Unsupported
from kvconform.measuring.servers import ServerManager
from kvconform.measuring.shrinking import Shrinker
from kvconform.measuring.suite import Suite
from kvconform.support.wording import count_text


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

    def reproduction(finding: Finding, rule: Rule) -> str:
        if not finding.trial:
            return ""
        may_shrink = kv_boundaries.started_as and kv_suite.options.shrink_budget
        if may_shrink and not request.node.get_closest_marker("xfail"):
            with kv_shrinker.spend_budget() as deadline:
                shrunk = kv_sweeps.shrink(kv_case, finding, rule, deadline, kv_shrinker.folder)
            if shrunk:
                trial, saved = shrunk
                path = Path(kv_suite.options.artifacts, saved.name)
                size = count_text(len(trial.requests), "request")
                return f"\n{steps_of(trial, kv_boundaries.layout)}\nSmallest case ({size}): {path}"
        return f"\n{steps_of(finding.trial, kv_boundaries.layout)}"

    def require(*rules: Rule) -> None:
        found = [(finding, rule) for rule in rules for finding in rule(kv_boundaries)]
        if found:
            findings = [finding for finding, _ in found]
            message = describe_findings(findings, kv_boundaries.layout) + reproduction(*found[0])
            raise CheckFailure(f"{kv_case.id}, {message}", {finding.kind for finding in findings})
        if kv_boundaries.unsent:
            raise Unsupported(
                f"the engine crashed or stalled before {count_text(kv_boundaries.unsent, 'trial')} of the "
                "boundary sweep could be sent. See the failure of test_requests_end_at_every_boundary."
            )

    return require
