"""The fixtures that need a vLLM server. Most give a check one measurement of its case."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, nullcontext
from pathlib import Path

import pytest

from kvconform.cases.case import Case, CaseResource, Subject
from kvconform.cases.prepared import PreparedCase
from kvconform.engines.target import Target
from kvconform.errors import ReleaseFailure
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
from kvconform.support.wording import count_text
from kvconform.traces.trace import Trace


def _subjects(items: Iterable[pytest.Item]) -> list[Subject]:
    """Return the distinct cases and models of these tests, in order."""
    return list(dict.fromkeys(filter(None, map(subject_of, items))))


@pytest.fixture(scope="session")
def kv_servers(
    request: pytest.FixtureRequest, kv_suite: Suite, kv_workspace: Path
) -> Iterator[ServerManager]:
    """The manager of this process's engines. It starts the servers of the selected checks ahead of time."""
    items = request.session.items
    subjects = _subjects(item for item in items if requirements_of(item).is_live)
    served = _subjects(item for item in items if CaseResource.SERVER in requirements_of(item).needs)
    # An xdist worker starts no server ahead of time, because it does not know which checks it will get.
    if hasattr(request.config, "workerinput"):
        served = []
    # Output capture is suspended while an engine is installed, so that the user sees the progress.
    capture = request.config.pluginmanager.getplugin("capturemanager")
    uncaptured = capture.global_and_fixture_disabled if capture else nullcontext
    with closing(ServerManager(kv_suite, kv_workspace, subjects, served, uncaptured)) as servers:
        yield servers


@pytest.fixture(scope="session")
def kv_passes_ahead(request: pytest.FixtureRequest, kv_servers: ServerManager) -> BackgroundPasses:
    """The background passes, which send long cases to separate servers before their checks run."""
    checks = {item: requirements_of(item) for item in request.session.items}
    sent_subjects = _subjects(
        item for item, check in checks.items() if check.sends_the_case and CaseResource.SERVER in check.needs
    )
    kv_servers.send_in_background([case for case in sent_subjects if isinstance(case, Case)])
    return kv_servers.background_passes


@pytest.fixture(scope="session")
def kv_evidence(
    kv_prepared: PreparedCase, kv_servers: ServerManager, kv_suite: Suite, kv_measurements: Measurements
) -> Iterator[ServedEvidence]:
    """The measurements of the case on its server, which is first confirmed to match the case."""
    with kv_measurements.preparing(kv_prepared.case):
        target = kv_servers.target_for(kv_prepared.case)
        options = kv_suite.options
        kv_measurements.engine_packages = kv_servers.packages
        evidence = ServedEvidence(kv_prepared, target, options.assume_rules, options.replay_speedup)
    with kv_measurements.tracking(evidence):
        yield evidence


@pytest.fixture
def kv_target(request: pytest.FixtureRequest, kv_evidence: ServedEvidence, kv_suite: Suite) -> Target:
    """The case's server. The check is skipped or fails if the server lacks a capability that it needs."""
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
    """The server on which the model's behaviours are probed."""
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
    """The estimated hits for the case on this engine."""
    return kv_evidence.expected()


@pytest.fixture(scope="session")
def kv_pass_or_crash(
    kv_case: Case, kv_evidence: ServedEvidence, kv_passes_ahead: BackgroundPasses
) -> Observation | ReleaseFailure:
    """The result of `kv_pass`, or else the error with which the engine crashed during it."""
    # Compute the estimate too, because the run record stores it beside the observed hits.
    kv_evidence.expected_if_any()
    try:
        return kv_evidence.sequential_pass(lambda: kv_passes_ahead.take(kv_case))
    except ReleaseFailure as crash:
        return crash


@pytest.fixture(scope="session")
def kv_pass(kv_pass_or_crash: Observation | ReleaseFailure) -> Observation:
    """The observation of the case's requests, sent one at a time. Its hits may be unmeasured."""
    if isinstance(kv_pass_or_crash, ReleaseFailure):
        raise kv_pass_or_crash
    return kv_pass_or_crash


@pytest.fixture
def kv_observed(kv_evidence: ServedEvidence, kv_pass: Observation) -> Observation:
    """The hits that the engine reported for the case's requests, sent one at a time."""
    return kv_evidence.observed()


@pytest.fixture
def kv_rendering(kv_evidence: ServedEvidence, kv_pass: Observation) -> Rendering:
    """The comparison of the server's chat rendering with kvconform's."""
    return kv_evidence.rendering()


@pytest.fixture
def kv_lookups(kv_evidence: ServedEvidence, kv_pass: Observation) -> Trace:
    """LMCache's lookup log for the case, read as a trace."""
    return kv_evidence.lookups()


@pytest.fixture(scope="session")
def kv_published(kv_evidence: ServedEvidence) -> ObservedEvents:
    """The KV events that each of the case's requests caused."""
    return kv_evidence.event_pass()


@pytest.fixture(scope="session")
def kv_crowd(kv_evidence: ServedEvidence) -> Observation:
    """The observation of the case's requests, sent concurrently so that some are preempted."""
    return kv_evidence.concurrent_pass()


@pytest.fixture(scope="session")
def kv_replay(kv_evidence: ServedEvidence, kv_servers: ServerManager) -> LatencyReplay:
    """The latencies of the case's requests, sent at their arrival times while background passes pause."""
    with kv_servers.background_passes.paused():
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
    """A function that shrinks a case whose hits differ from the estimate, and describes the result."""

    def shrink() -> str:
        if request.node.get_closest_marker("xfail") or not kv_suite.options.shrink_budget:
            return ""
        result = kv_shrinker.shrink(kv_evidence)
        if isinstance(result, str):
            return f"The case was not shrunk to a minimal reproduction: {result}."
        path = Path(kv_suite.options.artifacts, result.path.name)
        return f"Smallest case that reproduces this ({count_text(result.requests, 'request')}): {path}"

    return shrink
