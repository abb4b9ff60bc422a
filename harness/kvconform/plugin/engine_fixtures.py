"""Fixtures that talk to an engine. Each kind of pass happens once for a case, and all its checks share it."""

from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import pytest

from kvconform.cases.case import Case
from kvconform.cases.deployment import overridden
from kvconform.cases.folder import CaseFolder
from kvconform.cases.live import live_requests, pinned_ranks
from kvconform.cases.workload import Workload
from kvconform.errors import CannotJudge, Inconclusive, InputError, Unsupported
from kvconform.estimates.coverage import NO_ESTIMATE, why_not_modelled
from kvconform.estimates.ideal import ideal_hits
from kvconform.estimates.releases import MESSAGES_TAKE_A_SALT, has_reached
from kvconform.estimates.tiers import Estimate, estimate_ranks
from kvconform.models.profiles import Profile
from kvconform.models.tokenizer import Tokenizer
from kvconform.plugin.servers import Servers
from kvconform.plugin.shrinking import ShrinkBudget
from kvconform.plugin.subjects import is_live, subject_of, takes
from kvconform.plugin.suite import Suite
from kvconform.records.rendering import Rendering, rendering_of
from kvconform.support import limits
from kvconform.support.documents import Document
from kvconform.targets import needs
from kvconform.targets.ahead import PassesAhead
from kvconform.targets.events.passes import Published, send_and_listen
from kvconform.targets.latency import Replay, latency_figures
from kvconform.targets.lmcache.tier import lmcache_behind
from kvconform.targets.observation import Observation
from kvconform.targets.passes import send_in_turn, send_on_time, send_together
from kvconform.targets.probes import Behaviours, observe_behaviours
from kvconform.targets.target import Capability, Target
from kvconform.traces.trace import Trace


@pytest.fixture(scope="session")
def kv_servers(request: pytest.FixtureRequest, kv_workspace: Path) -> Iterator[Servers]:
    subjects = dict.fromkeys(filter(None, map(subject_of, filter(is_live, request.session.items))))
    with closing(Servers(request.config, kv_workspace, list(subjects))) as servers:
        yield servers


@pytest.fixture(scope="session")
def kv_passes_ahead(request: pytest.FixtureRequest, kv_servers: Servers) -> PassesAhead:
    subjects = dict.fromkeys(subject_of(item) for item in request.session.items if takes(item, "kv_pass"))
    kv_servers.send_ahead([case for case in subjects if isinstance(case, Case)][1:])
    return kv_servers.ahead


@pytest.fixture(scope="session")
def kv_server(kv_case: Case, kv_trace: Trace, kv_servers: Servers, kv_suite: Suite) -> Target:
    target, wanted = (
        kv_servers.target_for(kv_case),
        overridden(kv_case.deployment, kv_suite.extra_flags.direct),
    )
    needs.require_deployment(target, wanted, kv_trace, kv_case.is_fixed)
    return target


def _with_what_is_needed(target: Target, request: pytest.FixtureRequest) -> Target:
    for marker in request.node.iter_markers("needs"):
        needs.require(target, *marker.args)
    return target


@pytest.fixture
def kv_target(request: pytest.FixtureRequest, kv_server: Target) -> Target:
    return _with_what_is_needed(kv_server, request)


@pytest.fixture
def kv_probe_target(request: pytest.FixtureRequest, kv_model: Profile, kv_servers: Servers) -> Target:
    return _with_what_is_needed(kv_servers.target_for(kv_model), request)


@pytest.fixture
def kv_behaviours(kv_probe_target: Target) -> Behaviours:
    return observe_behaviours(kv_probe_target)


@pytest.fixture(scope="session")
def kv_estimate(
    kv_case: Case, kv_trace: Trace, kv_server: Target, kv_assumed_rules: str | None
) -> Estimate | Unsupported:
    layout, rules = kv_server.layout, kv_assumed_rules or kv_server.version
    reason = "the balancer chooses the ranks" if kv_case.is_balanced else why_not_modelled(layout, rules)
    if not reason:
        plays_back = Capability.PLAYBACK in kv_server.capabilities
        trace = kv_trace if plays_back else kv_trace.without_replies()
        try:
            return estimate_ranks(trace, pinned_ranks(kv_case, trace), layout, rules)
        except InputError as error:  # the engine has started on it, so the limit is that of our model
            reason = str(error).rstrip(".")
    return Unsupported(f"{NO_ESTIMATE}, as {reason}. The hits are still recorded for comparison.")


@pytest.fixture
def kv_expected(kv_estimate: Estimate | Unsupported) -> Estimate:
    """The hits that this engine should give, for the case sent one request at a time."""
    if isinstance(kv_estimate, Unsupported):
        raise Unsupported(*kv_estimate.args)
    return kv_estimate


@pytest.fixture(scope="session")
def kv_pass(
    kv_case: Case,
    kv_requests: list[Document],
    kv_server: Target,
    kv_estimate: Estimate | Unsupported,
    kv_passes_ahead: PassesAhead,
) -> Observation:
    # It takes kv_estimate since the record sets each pass beside its estimate.
    if sent_ahead := kv_passes_ahead.take(kv_case):
        return sent_ahead
    _reset_if_salts_are_ignored(kv_case, kv_server)
    # Some releases evict from the CPU tier in the order of its hashes, so two runs agree only under one salt.
    return send_in_turn(kv_server, kv_requests, kv_case.id if kv_server.layout.offloads else None)


def _reset_if_salts_are_ignored(case: Case, target: Target) -> None:
    if case.api == "messages" and not has_reached(target.version, MESSAGES_TAKE_A_SALT):
        needs.require(target, Capability.RESET)
        target.reset(with_tiers=target.layout.offloads)


@pytest.fixture(scope="session")
def kv_requests(kv_case: Case, kv_folder: CaseFolder, kv_workload: Workload) -> list[Document]:
    return live_requests(kv_case, kv_workload, kv_folder)


@pytest.fixture(scope="session")
def kv_published(kv_case: Case, kv_requests: list[Document], kv_server: Target) -> Published:
    needs.require(kv_server, Capability.EVENTS, Capability.PREFIX_CACHING)
    _reset_if_salts_are_ignored(kv_case, kv_server)
    return send_and_listen(kv_server, kv_requests)


@pytest.fixture(scope="session")
def kv_rendering(
    kv_workload: Workload, kv_tokenizer: Tokenizer, kv_server: Target, kv_pass: Observation
) -> Rendering:
    served = [reply.prompt_ids for reply in kv_pass.replies if reply.prompt_ids]
    if len(served) < len(kv_pass.replies):
        raise needs.out_of_reach(
            kv_server, "its replies do not hold their prompts' tokens", "Gate the release with --vllm."
        )
    return rendering_of(kv_workload.texts or [], served, kv_tokenizer)


@pytest.fixture
def kv_observed(
    kv_trace: Trace, kv_server: Target, kv_pass: Observation, kv_estimate: Estimate | Unsupported
) -> Observation:
    """The hits that this engine gave, for the case sent one request at a time."""
    needs.require_hits(kv_server, kv_pass)
    is_as_expected = (
        isinstance(kv_estimate, Estimate)
        and kv_pass.per_request == kv_estimate.per_request
        and (
            not kv_pass.reports_tiers
            or (kv_pass.local, kv_pass.external) == (kv_estimate.local, kv_estimate.external)
        )
    )
    # Other traffic can evict our blocks, but under our salt it can never add a hit.
    if (
        kv_pass.had_other_traffic
        and not is_as_expected
        and (kv_pass.per_request <= ideal_hits(kv_trace, 1)).all()
    ):
        raise Inconclusive("other traffic may have evicted some of its hits. Run against an idle server.")
    return kv_pass


@pytest.fixture(scope="session")
def kv_crowd(kv_case: Case, kv_bodies: list[Document], kv_server: Target) -> Observation:
    assert kv_case.concurrency
    observed = send_together(kv_server, kv_bodies, kv_case.concurrency)
    needs.require_quiet(kv_server, observed)
    if not (observed.counters.get("preemptions") or observed.log.preempted):
        raise CannotJudge("no request was preempted. Give the case a smaller cache or longer outputs.")
    return observed


@pytest.fixture(scope="session")
def kv_replay(
    kv_case: Case,
    kv_trace: Trace,
    kv_bodies: list[Document],
    kv_server: Target,
    kv_suite: Suite,
    kv_servers: Servers,
) -> Replay:
    assert kv_case.latency
    speedup, elapsed = (
        kv_suite.options.replay_speedup or kv_case.latency.speedup,
        kv_trace.arrivals - kv_trace.arrivals.min(),
    )
    if elapsed.max() > limits.SECONDS * speedup:
        raise InputError(
            f"{kv_case.path}: at a speed-up of {speedup:g}, "
            f"its replay is over the limit of {limits.SECONDS:,} s"
        )
    with kv_servers.ahead.paused():
        observed, timings = send_on_time(kv_server, kv_bodies, (elapsed / speedup).tolist())
    return Replay(observed, latency_figures(timings, speedup, kv_server.weightless))


@pytest.fixture
def kv_lookups(kv_server: Target, kv_pass: Observation, tmp_path: Path) -> Trace:
    needs.require(kv_server, Capability.LOOKUP_LOG)
    try:
        return lmcache_behind(kv_server).lookups(kv_pass.name, tmp_path)
    except InputError as error:
        raise needs.out_of_reach(
            kv_server, f"its lookup log cannot be read as a trace: {error}", ""
        ) from None


@pytest.fixture(scope="session")
def kv_shrink_budget(kv_suite: Suite, kv_servers: Servers) -> ShrinkBudget:
    return ShrinkBudget(kv_suite, kv_servers)


@pytest.fixture
def kv_shrink(
    request: pytest.FixtureRequest,
    kv_case: Case,
    kv_server: Target,
    kv_assumed_rules: str | None,
    kv_shrink_budget: ShrinkBudget,
) -> Callable[[], str]:
    def shrink() -> str:
        is_expected = request.node.get_closest_marker("xfail")
        return "" if is_expected else kv_shrink_budget.shrink(kv_case, kv_server, kv_assumed_rules)

    return shrink
