"""Fixtures that talk to an engine. Each hands a check one part of its case's evidence."""

from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from pathlib import Path

import pytest

from kvconform.cases.case import Case
from kvconform.cases.prepared import Prepared
from kvconform.estimates.estimate import Estimate
from kvconform.measuring import needs
from kvconform.measuring.ahead import PassesAhead
from kvconform.measuring.events import Published
from kvconform.measuring.evidence import Evidence, measure
from kvconform.measuring.latency import Replay
from kvconform.measuring.observation import Observation
from kvconform.measuring.probes import Behaviours, observe_behaviours
from kvconform.measuring.servers import Servers
from kvconform.measuring.shrinking import Shrinker
from kvconform.measuring.suite import Suite
from kvconform.models.profiles import Profile
from kvconform.plugin.subjects import is_live, subject_of, takes
from kvconform.records.rendering import Rendering
from kvconform.targets.target import Target
from kvconform.traces.trace import Trace


@pytest.fixture(scope="session")
def kv_servers(request: pytest.FixtureRequest, kv_suite: Suite, kv_workspace: Path) -> Iterator[Servers]:
    subjects = list(dict.fromkeys(filter(None, map(subject_of, filter(is_live, request.session.items)))))
    # An xdist worker does not know which will fall to it. An install shows its progress.
    knows_the_order = not hasattr(request.config, "workerinput")
    capture = request.config.pluginmanager.getplugin("capturemanager")
    uncaptured = capture.global_and_fixture_disabled if capture else nullcontext
    with closing(Servers(kv_suite, kv_workspace, subjects, knows_the_order, uncaptured)) as servers:
        yield servers


@pytest.fixture(scope="session")
def kv_passes_ahead(request: pytest.FixtureRequest, kv_servers: Servers) -> PassesAhead:
    subjects = dict.fromkeys(subject_of(item) for item in request.session.items if takes(item, "kv_pass"))
    kv_servers.send_ahead([case for case in subjects if isinstance(case, Case)][1:])
    return kv_servers.ahead


@pytest.fixture(scope="session")
def kv_evidence(kv_prepared: Prepared, kv_servers: Servers, kv_suite: Suite) -> Evidence:
    target, options = kv_servers.target_for(kv_prepared.case), kv_suite.options
    return measure(kv_prepared, target, options.assume_rules, options.replay_speedup)


def _with_what_is_needed(target: Target, request: pytest.FixtureRequest) -> Target:
    for marker in request.node.iter_markers("needs"):
        needs.require(target, *marker.args)
    return target


@pytest.fixture
def kv_target(request: pytest.FixtureRequest, kv_evidence: Evidence) -> Target:
    return _with_what_is_needed(kv_evidence.target, request)


@pytest.fixture
def kv_probe_target(request: pytest.FixtureRequest, kv_model: Profile, kv_servers: Servers) -> Target:
    return _with_what_is_needed(kv_servers.target_for(kv_model), request)


@pytest.fixture
def kv_behaviours(kv_probe_target: Target) -> Behaviours:
    return observe_behaviours(kv_probe_target)


@pytest.fixture
def kv_expected(kv_evidence: Evidence) -> Estimate:
    return kv_evidence.expected()


@pytest.fixture(scope="session")
def kv_pass(kv_case: Case, kv_evidence: Evidence, kv_passes_ahead: PassesAhead) -> Observation:
    kv_evidence.expected_if_any()  # the record sets each pass beside its estimate
    if sent_ahead := kv_passes_ahead.take(kv_case):
        kv_evidence.measured["in_turn"] = sent_ahead
    return kv_evidence.in_turn()


@pytest.fixture
def kv_observed(kv_evidence: Evidence, kv_pass: Observation) -> Observation:
    return kv_evidence.observed()


@pytest.fixture
def kv_rendering(kv_evidence: Evidence, kv_pass: Observation) -> Rendering:
    return kv_evidence.rendering()


@pytest.fixture
def kv_lookups(kv_evidence: Evidence, kv_pass: Observation) -> Trace:
    return kv_evidence.lookups()


@pytest.fixture(scope="session")
def kv_published(kv_evidence: Evidence) -> Published:
    return kv_evidence.published()


@pytest.fixture(scope="session")
def kv_crowd(kv_evidence: Evidence) -> Observation:
    return kv_evidence.crowd()


@pytest.fixture(scope="session")
def kv_replay(kv_evidence: Evidence, kv_servers: Servers) -> Replay:
    with kv_servers.ahead.paused():
        return kv_evidence.replay()


@pytest.fixture(scope="session")
def kv_shrinker(kv_suite: Suite, kv_servers: Servers) -> Shrinker:
    return Shrinker(
        kv_suite.options.shrink_budget, kv_servers.start, kv_suite.path(kv_suite.options.artifacts)
    )


@pytest.fixture
def kv_shrink(
    request: pytest.FixtureRequest, kv_evidence: Evidence, kv_shrinker: Shrinker, kv_suite: Suite
) -> Callable[[], str]:
    def shrink() -> str:
        if request.node.get_closest_marker("xfail") or not kv_suite.options.shrink_budget:
            return ""
        if isinstance(found := kv_shrinker.shrink(kv_evidence), str):
            return f"Not shrunk: {found}."
        shown = Path(kv_suite.options.artifacts, found.path.name)
        return f"Smallest case that shows it ({found.requests} requests): {shown}"

    return shrink
