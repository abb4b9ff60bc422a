"""The fixtures for cases with a `load` key, which run in a simulation."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest

from kvconform.cases.prepared import PreparedCase
from kvconform.measuring.invariants import Invariant
from kvconform.measuring.load_shrinking import shrink_load
from kvconform.measuring.measurements import Measurements
from kvconform.measuring.observation import Observation
from kvconform.measuring.servers import ServerManager
from kvconform.measuring.shrinking import Shrinker
from kvconform.measuring.simulated import SimulatedEvidence
from kvconform.measuring.suite import Suite
from kvconform.measuring.violations import first_violation
from kvconform.support.wording import count_text


@pytest.fixture(scope="session")
def kv_cores(
    kv_prepared: PreparedCase, kv_servers: ServerManager, kv_measurements: Measurements
) -> Iterator[SimulatedEvidence]:
    """The case's simulated engine cores, started but with no seed run yet."""
    with ExitStack() as stack:
        with kv_measurements.preparing(kv_prepared.case):
            target = stack.enter_context(kv_servers.start_simulator(kv_prepared.case))
            kv_measurements.engine_packages = kv_servers.packages
            evidence = SimulatedEvidence(
                kv_prepared, target, unfilled=kv_servers.unfilled_runs(kv_prepared.case)
            )
        with kv_measurements.tracking(evidence):
            yield evidence


@pytest.fixture(scope="session")
def kv_load(kv_cores: SimulatedEvidence, kv_suite: Suite) -> SimulatedEvidence:
    """The results of simulating the case's load with each of its seeds."""
    kv_cores.observe(kv_suite.repeats_of(kv_cores.prepared.case))
    return kv_cores


@pytest.fixture
def kv_violation(
    request: pytest.FixtureRequest, kv_load: SimulatedEvidence, kv_shrinker: Shrinker, kv_suite: Suite
) -> Callable[[Invariant], str | None]:
    """A function that describes the first run that violates an invariant, or returns None.

    The description ends with the path of the smallest case that reproduces the violation.
    """

    def shrink_and_describe(observed: Observation, invariant: Invariant) -> str:
        if request.node.get_closest_marker("xfail") or not kv_suite.options.shrink_budget:
            return ""
        with kv_shrinker.spend_budget() as deadline:
            result = shrink_load(kv_load, observed, invariant, deadline, kv_shrinker.folder)
        if isinstance(result, str):
            return f"\nThe load was not shrunk to a minimal reproduction: {result}."
        path = Path(kv_suite.options.artifacts, result.path.name)
        return f"\nSmallest load that reproduces this ({count_text(result.requests, 'request')}): {path}"

    def violation(invariant: Invariant) -> str | None:
        found = first_violation(kv_load.observations, invariant)
        if not found:
            return None
        return found.describe(kv_load.prepared.case) + shrink_and_describe(found.observed, invariant)

    return violation
