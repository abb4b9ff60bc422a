"""Fixtures that talk to an engine. Each kind of run happens once for a case, and all its checks share it."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import asdict
from pathlib import Path

import pytest

from kvconform.cases.case import Case
from kvconform.cases.folder import CaseFolder
from kvconform.checks.helpers import cannot, require_quiet
from kvconform.engines import lmcache
from kvconform.engines.engine import Engine
from kvconform.engines.latency import latency_figures
from kvconform.engines.launch import Servers
from kvconform.engines.pool import EnginePool, Starter
from kvconform.engines.probes import observe_behaviours
from kvconform.engines.runs import Run, expected_hits, run_in_turn, run_on_time, run_together
from kvconform.engines.setup import Runtime, ServerSpec, refuse_misrepresented
from kvconform.engines.target import connect
from kvconform.errors import EngineError, InputError, Unsupported
from kvconform.estimates.tiers import Estimate
from kvconform.estimates.vllm import blocks_held
from kvconform.models.profiles import Profile
from kvconform.plugin.case_fixtures import Memo
from kvconform.plugin.outcomes import Notes
from kvconform.plugin.selection import subject_of
from kvconform.plugin.suite import Suite
from kvconform.support.documents import Document
from kvconform.traces.trace import Trace


@pytest.fixture(scope="session")
def start_engine(suite: Suite, workspace: Path, pytestconfig: pytest.Config) -> Starter:
    target, options = suite.target, suite.options
    assert target

    @functools.cache
    def runtime() -> Runtime | EngineError:
        capture = pytestconfig.pluginmanager.getplugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else nullcontext():  # an install shows progress
            try:
                python = target.interpreter()
            except EngineError as error:
                return error
        arguments = tuple(options.vllm_arg)
        return Runtime(
            python, target.vllm, target.lmcache, workspace, options.engine_timeout, arguments, suite.owner_pid
        )

    def start(spec: ServerSpec) -> AbstractContextManager[Callable[[], Engine]]:
        if target.url:
            log = suite.path(options.vllm_log) if options.vllm_log else None
            settings = options.vllm_model, log, options.allow_reset, options.engine_timeout
            return nullcontext(lambda: connect(target, spec.profile, *settings))
        refuse_misrepresented(spec.profile)  # before an install of minutes
        if isinstance(installed := runtime(), EngineError):
            raise installed
        return Servers(installed, spec, suite.tokenizer(spec.profile))

    return start


@pytest.fixture(scope="session")
def engines(request: pytest.FixtureRequest, suite: Suite, start_engine: Starter) -> Iterator[EnginePool]:
    subjects = (subject_of(item) for item in request.session.items if item.get_closest_marker("live"))
    planned = list(dict.fromkeys(suite.server_for(subject) for subject in subjects if subject))
    # An xdist worker does not know which of the servers will fall to it.
    starts_ahead = not (suite.options.vllm_url or hasattr(request.config, "workerinput"))
    with closing(EnginePool(start_engine, planned if starts_ahead else ())) as pool:
        yield pool


@pytest.fixture
def engine(case: Case, trace: Trace, suite: Suite, engines: EnginePool, notes: Notes) -> Engine:
    running = engines.engine(suite.server_for(case))
    notes.case["geometry"] = asdict(running.geometry)
    _require_geometry(case, trace, running)
    return running


def _require_geometry(case: Case, trace: Trace, engine: Engine) -> None:
    geometry, fix = engine.geometry, "Start the server with the case's settings, or change the case's."
    wanted: Document = {"block_size": case.engine.block_size, "num_blocks": case.engine.num_blocks}
    # A fixed case shares nothing, so it can run with caching on or off.
    wanted["prefix_caching"] = None if case.is_fixed and not engine.ours else case.engine.prefix_caching
    for name, value in wanted.items():
        if value not in (None, found := getattr(geometry, name)):
            cannot(
                engine, f"the server has another geometry: {name} is {found}, and the case needs {value}", fix
            )
    longest = int((trace.input_lengths + trace.output_lengths).max())
    if (
        longest > geometry.max_model_len
        or blocks_held(trace, geometry.block_size).max() >= geometry.num_blocks
    ):
        cannot(engine, f"the server has another geometry: a request of {longest} tokens does not fit", fix)
    if case.spec.get("lmcache") and not engine.ours:
        cannot(
            engine,
            "the case sets LMCache's capacity, and a running server has its own",
            "Gate the pair with --vllm and --lmcache.",
        )


@pytest.fixture
def probe_engine(model: Profile, suite: Suite, engines: EnginePool, notes: Notes) -> Engine:
    tokenizer = suite.tokenizer(model)
    notes.model.update(fingerprint=tokenizer.fingerprint, origin=tokenizer.origin)
    return engines.engine(suite.server_for(model))


@pytest.fixture
def behaviours(probe_engine: Engine, notes: Notes) -> Document:
    notes.model["behaviours"] = observed = observe_behaviours(probe_engine)
    return observed


@pytest.fixture
def bodies(folder: CaseFolder) -> list[Document]:
    return [row.body for row in folder.rows]


@pytest.fixture
def expected(case: Case, trace: Trace, engine: Engine, assumed_rules: str | None, memo: Memo) -> Estimate:
    return memo.once(case.id, "expected", lambda: expected_hits(trace, engine, assumed_rules))


@pytest.fixture
def run(
    case: Case, bodies: list[Document], engine: Engine, expected: Estimate, memo: Memo, notes: Notes
) -> Run:
    def first_run() -> Run:
        made = run_in_turn(engine, bodies)
        if made.reports_hits:
            notes.case["hits"] = {"expected": expected.per_request, "observed": made.hits}
        if engine.lmcache and all(reply.external_hit is not None for reply in made.replies):
            local, external = (
                [reply.local_hit for reply in made.replies],
                [reply.external_hit for reply in made.replies],
            )
            notes.case["local_hits"] = {"expected": expected.local, "observed": local}
            notes.case["external_hits"] = {"expected": expected.external, "observed": external}
        return made

    return memo.once(case.id, "run", first_run)


@pytest.fixture
def crowded_run(case: Case, bodies: list[Document], engine: Engine, memo: Memo) -> Run:
    made = memo.once(case.id, "crowded", lambda: run_together(engine, bodies, case.spec["concurrency"]))
    require_quiet(engine, made)
    if not (made.counters.get("preemptions") or (made.log and made.log.preempted)):
        raise Unsupported("no request was preempted. Give the case a smaller cache or longer outputs.")
    return made


@pytest.fixture
def replayed(
    case: Case, trace: Trace, bodies: list[Document], engine: Engine, suite: Suite, memo: Memo, notes: Notes
) -> tuple[Run, Document]:
    def replay() -> tuple[Run, Document]:
        speedup = suite.options.replay_speedup or case.spec.get("latency", {}).get("speedup", 1)
        made, timings = run_on_time(
            engine, bodies, ((trace.arrivals - trace.arrivals.min()) / speedup).tolist()
        )
        notes.case["latency"] = figures = latency_figures(timings, speedup, engine.weightless)
        return made, figures

    return memo.once(case.id, "replayed", replay)


@pytest.fixture
def looked_up(engine: Engine, run: Run, tmp_path: Path) -> Trace:
    """What LMCache logged of this run."""
    assert engine.lmcache
    if not engine.lmcache.lookup_logs:
        cannot(
            engine, "LMCache's lookup log is out of reach", "Gate the same pair with --vllm and --lmcache."
        )
    try:
        return lmcache.logged_lookups(engine.lmcache.lookup_logs, run.name, tmp_path)
    except InputError as error:
        cannot(
            engine, f"its lookup log cannot be read as a trace: {str(error).removeprefix(str(tmp_path))}", ""
        )
