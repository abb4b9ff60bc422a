"""Fixtures that talk to an engine. Each hands a check one part of its case's evidence."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, nullcontext
from pathlib import Path

import pytest

from kvconform.cases.case import Case, CaseResource, Subject
from kvconform.cases.prepared import PreparedCase
from kvconform.engines.target import Target
from kvconform.estimates.estimate import Estimate
from kvconform.measuring.background_passes import BackgroundPasses
from kvconform.measuring.events import ObservedEvents
from kvconform.measuring.latency import LatencyReplay
from kvconform.measuring.measurements import Measurements
from kvconform.measuring.observation import Observation
from kvconform.measuring.probes import Behaviours, observe_behaviours
from kvconform.measuring.served import ServedEvidence
from kvconform.measuring.servers import ServerManager
from kvconform.measuring.shrinking import Shrinker
from kvconform.measuring.suite import Suite
from kvconform.models.profiles import Profile
from kvconform.plugin.applicability import require_applicable, requirements_of
from kvconform.plugin.subjects import subject_of
from kvconform.records.rendering import Rendering
from kvconform.traces.trace import Trace


def _subjects(items: Iterable[pytest.Item]) -> list[Subject]:
    return list(dict.fromkeys(filter(None, map(subject_of, items))))


@pytest.fixture(scope="session")
def kv_servers(
    request: pytest.FixtureRequest, kv_suite: Suite, kv_workspace: Path
) -> Iterator[ServerManager]:
    items = request.session.items
    subjects = _subjects(item for item in items if requirements_of(item).is_live)
    served = _subjects(item for item in items if CaseResource.SERVER in requirements_of(item).needs)
    if hasattr(request.config, "workerinput"):  # an xdist worker does not know which will fall to it
        served = []
    # An install shows its progress.
    capture = request.config.pluginmanager.getplugin("capturemanager")
    uncaptured = capture.global_and_fixture_disabled if capture else nullcontext
    with closing(ServerManager(kv_suite, kv_workspace, subjects, served, uncaptured)) as servers:
        yield servers


@pytest.fixture(scope="session")
def kv_passes_ahead(request: pytest.FixtureRequest, kv_servers: ServerManager) -> BackgroundPasses:
    checks = {item: requirements_of(item) for item in request.session.items}
    sent = _subjects(
        item for item, one in checks.items() if one.sends_the_case and CaseResource.SERVER in one.needs
    )
    kv_servers.send_ahead([case for case in sent if isinstance(case, Case)][1:])
    return kv_servers.ahead


@pytest.fixture(scope="session")
def kv_evidence(
    kv_prepared: PreparedCase, kv_servers: ServerManager, kv_suite: Suite, kv_measurements: Measurements
) -> Iterator[ServedEvidence]:
    with kv_measurements.preparing(kv_prepared.case):
        target, options = kv_servers.target_for(kv_prepared.case), kv_suite.options
        kv_measurements.engine_packages = kv_servers.packages
        evidence = ServedEvidence(kv_prepared, target, options.assume_rules, options.replay_speedup)
    with kv_measurements.following(evidence):
        yield evidence


@pytest.fixture
def kv_target(request: pytest.FixtureRequest, kv_evidence: ServedEvidence, kv_suite: Suite) -> Target:
    require_applicable(request.node, kv_evidence.prepared.case, kv_suite, kv_evidence.target)
    return kv_evidence.target


@pytest.fixture
def kv_probe_target(
    request: pytest.FixtureRequest,
    kv_model: Profile,
    kv_servers: ServerManager,
    kv_suite: Suite,
    kv_measurements: Measurements,
) -> Target:
    target = kv_servers.target_for(kv_model)
    kv_measurements.engine_packages = kv_servers.packages
    kv_measurements.add_model(kv_model)
    require_applicable(request.node, kv_model, kv_suite, target)
    return target


@pytest.fixture
def kv_behaviours(kv_model: Profile, kv_probe_target: Target, kv_measurements: Measurements) -> Behaviours:
    behaviours = observe_behaviours(kv_probe_target)
    kv_measurements.add_model(kv_model, behaviours)
    return behaviours


@pytest.fixture
def kv_expected(kv_evidence: ServedEvidence) -> Estimate:
    return kv_evidence.expected()


@pytest.fixture(scope="session")
def kv_pass(kv_case: Case, kv_evidence: ServedEvidence, kv_passes_ahead: BackgroundPasses) -> Observation:
    kv_evidence.expected_if_any()  # the record sets each pass beside its estimate
    return kv_evidence.in_turn(lambda: kv_passes_ahead.take(kv_case))


@pytest.fixture
def kv_observed(kv_evidence: ServedEvidence, kv_pass: Observation) -> Observation:
    return kv_evidence.observed()


@pytest.fixture
def kv_rendering(kv_evidence: ServedEvidence, kv_pass: Observation) -> Rendering:
    return kv_evidence.rendering()


@pytest.fixture
def kv_lookups(kv_evidence: ServedEvidence, kv_pass: Observation) -> Trace:
    return kv_evidence.lookups()


@pytest.fixture(scope="session")
def kv_published(kv_evidence: ServedEvidence) -> ObservedEvents:
    return kv_evidence.published()


@pytest.fixture(scope="session")
def kv_crowd(kv_evidence: ServedEvidence) -> Observation:
    return kv_evidence.crowd()


@pytest.fixture(scope="session")
def kv_replay(kv_evidence: ServedEvidence, kv_servers: ServerManager) -> LatencyReplay:
    with kv_servers.ahead.paused():
        return kv_evidence.replay()


@pytest.fixture(scope="session")
def kv_shrinker(kv_suite: Suite, kv_servers: ServerManager) -> Shrinker:
    return Shrinker(
        kv_suite.options.shrink_budget, kv_servers.start, kv_suite.path(kv_suite.options.artifacts)
    )


@pytest.fixture
def kv_shrink(
    request: pytest.FixtureRequest, kv_evidence: ServedEvidence, kv_shrinker: Shrinker, kv_suite: Suite
) -> Callable[[], str]:
    def shrink() -> str:
        if request.node.get_closest_marker("xfail") or not kv_suite.options.shrink_budget:
            return ""
        if isinstance(found := kv_shrinker.shrink(kv_evidence), str):
            return f"Not shrunk: {found}."
        shown = Path(kv_suite.options.artifacts, found.path.name)
        return f"Smallest case that shows it ({found.requests} requests): {shown}"

    return shrink
