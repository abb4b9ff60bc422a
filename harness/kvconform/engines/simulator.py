"""Runs simulated load on a release's engine cores. weightless/simulation is the code in the engine."""

import itertools
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from msgspec import structs

from kvconform.deployments.deployment import Deployment
from kvconform.engines import skip_trial
from kvconform.engines.plan import plan_arrays
from kvconform.engines.vllm import setup
from kvconform.engines.vllm.description import EngineDescription, describe_engine
from kvconform.engines.vllm.job import Launch
from kvconform.engines.vllm.launch import Launcher
from kvconform.errors import HarnessFailure, ReleaseFailure, Unsupported
from kvconform.flags.parsing import EVENTS_FLAG
from kvconform.layout import Layout, full_attention_groups
from kvconform.load import Load
from kvconform.models.tokenizer import Tokenizer
from kvconform.processes.failures import FailureNotes
from kvconform.processes.listeners import require_loopback_only
from kvconform.processes.process import Process
from kvconform.processes.runtime import PLUGIN
from kvconform.traces.trace import Trace
from kvconform.weightless import protocol
from kvconform.weightless.protocol import CacheGeometry, DecodePoolJob, RunRequest, RunResult, Simulate

_POLL_S = 0.05
_EVENTS_WITHOUT_A_SOCKET = (EVENTS_FLAG, '{"enable_kv_cache_events": true, "publisher": "null"}')


@dataclass(frozen=True)
class SimulatedRun:
    """One simulated run: its request and its result."""

    request: RunRequest
    result: RunResult
    crash: str | None = None
    has_hung: bool = False

    @property
    def fault(self) -> str | None:
        """The reason why the run did not finish, or None if it did."""
        if self.crash:
            return self.crash
        return f"vLLM stalled: {self.result.stall}" if self.result.stall else None


@dataclass
class _Skipping:
    """What a simulator has found out about skipping decode steps."""

    has_been_tried: bool = False
    why_not: str | None = None


@dataclass(frozen=True)
class Simulator:
    """A release's started engine cores, which run traces on a virtual clock."""

    version: str
    started_as: Deployment
    replicas: int
    description: EngineDescription
    process: Process
    timeout_s: float
    decode_layout: Layout | None = field(default=None, kw_only=True)
    """The layout of a decode engine, if the decode pool has flags of its own."""
    _run_numbers: Iterator[int] = field(default_factory=itertools.count)
    _skipping: _Skipping = field(default_factory=_Skipping)

    @property
    def name(self) -> str:
        return f"vLLM {self.version}"

    @property
    def layout(self) -> Layout:
        return self.description.layout

    @property
    def notes(self) -> list[str]:
        """The note for the user that every step had to be run, if that is so."""
        if not (reason := self._skipping.why_not):
            return []
        return [
            f"kvconform ran every decode step of {self.name}, which takes several times as long, "
            f"because {reason}. The results are not affected."
        ]

    def run(self, trace: Trace, request: RunRequest, on_progress: Callable[[int], None]) -> SimulatedRun:
        """Run a trace on cold caches, and skip decode steps if that gives the same results.

        `on_progress` is called with the number of finished requests, and may raise to stop the run.
        """
        if not _has_uniform_steps(request, self.layout) or not self._may_skip(trace, request, on_progress):
            return self.run_as_given(trace, request, on_progress)
        skipped = self._finished_run(trace, structs.replace(request, skips_steps=True), on_progress)
        if skipped and not any(outcome.wrong_kv for outcome in skipped.result.requests):
            return skipped
        # vLLM is blamed for a crash, a stall or wrong KV only in a run of every step.
        stepped = self.run_as_given(trace, request, on_progress)
        if not stepped.fault and not any(outcome.wrong_kv for outcome in stepped.result.requests):
            self._skipping.why_not = "a run failed only when decode steps were skipped"
        return stepped

    def _may_skip(self, trace: Trace, request: RunRequest, on_progress: Callable[[int], None]) -> bool:
        """Return whether decode steps may be skipped. The first long load runs a trial to find out."""
        skipping = self._skipping
        if not skipping.has_been_tried and skip_trial.is_worth_a_trial(trace, request):
            engines = request.replicas * max(self.replicas - request.replicas, 1) * self.started_as.dp
            engines *= self.started_as.decode.dp if self.started_as.decode else 1
            part, trial = skip_trial.trial_load(trace, request, self.layout, engines)

            def run_trial(skips: bool) -> RunResult | None:
                run = self._finished_run(
                    part, structs.replace(trial, skips_steps=skips), lambda _: on_progress(0)
                )
                return run.result if run else None

            skipping.why_not = skip_trial.why_not_to_skip(run_trial)
            skipping.has_been_tried = True
        return skipping.has_been_tried and not skipping.why_not

    def _finished_run(
        self, trace: Trace, request: RunRequest, on_progress: Callable[[int], None]
    ) -> SimulatedRun | None:
        """Return a run if it finishes, and None after any failure, which a plain run will then report."""
        with suppress(HarnessFailure):
            run = self.run_as_given(trace, request, on_progress)
            return None if run.fault else run
        return None

    def run_as_given(
        self, trace: Trace, request: RunRequest, on_progress: Callable[[int], None]
    ) -> SimulatedRun:
        """Run a trace once on cold caches, exactly as `request` says."""
        folder = protocol.run_folder(self.process.log.parent, next(self._run_numbers))
        folder.mkdir()
        np.savez(folder / protocol.PLAN_FILE, **plan_arrays(trace))
        protocol.write(folder / protocol.RUN_REQUEST_FILE, request)
        try:
            self._wait(folder, on_progress)
        finally:
            (folder / protocol.WITHDRAWN_FILE).touch()
        if (stack := folder / protocol.STACK_FILE).exists() and stack.stat().st_size:
            return SimulatedRun(
                request, RunResult(stall=self._describe_hang(stack.read_text())), has_hung=True
            )
        path = folder / protocol.RUN_RESULT_FILE
        result = protocol.read(path, RunResult) if path.exists() else None
        crash = None if result and not result.has_crashed else self._describe_crash(folder)
        assert result
        path.unlink()
        (folder / protocol.PLAN_FILE).unlink()
        return SimulatedRun(request, result, crash)

    def _wait(self, folder: Path, watch: Callable[[int], None]) -> None:
        progress = folder / protocol.PROGRESS_FILE
        while not (folder / protocol.STATUS_FILE).exists():
            if self.process.status() is not None:
                raise self.process.death_error("under load")
            watch(protocol.read(progress, int) if progress.exists() else 0)
            time.sleep(_POLL_S)

    def _describe_hang(self, stack: str) -> str:
        """Describe a hang in vLLM's code, from the dumped stack.

        Raise a `HarnessFailure` instead, unless vLLM's innermost frame is deeper than any of kvconform's.
        """
        cause = f"one step took over {self.timeout_s:g} s (--engine-timeout sets this)"
        owners = re.findall(rf"/({PLUGIN}|site-packages/vllm|vllm/v1)/", stack.rpartition("\nThread ")[2])
        if not owners or owners[0] == PLUGIN:
            raise HarnessFailure(f"the simulation hung in kvconform's own code, where {cause}\n{stack}")
        return cause

    def _describe_crash(self, folder: Path) -> str:
        """Describe a crash in vLLM's code, which is a result of the run.

        A run that ended in any other way says nothing about the release, so its error is raised.
        """
        details = self.process.log_end()
        failure = FailureNotes(self.name, folder, self.started_as.flags).serving_error(details)
        if isinstance(failure, ReleaseFailure) and (folder / protocol.RUN_RESULT_FILE).exists():
            return str(failure).partition("\n")[0]
        status = protocol.read(folder / protocol.STATUS_FILE, int)
        raise failure or self.process.death_error("under load", status)


def _has_uniform_steps(request: RunRequest, layout: Layout) -> bool:
    """Return whether each decode step repeats the one before, as the steps that are skipped must."""
    accepted = (request.draft_acceptance or 0) * layout.speculative_tokens
    pools = request.pool, request.decode_pool or request.pool
    return not request.faults and accepted == int(accepted) and all(pool.stages == 1 for pool in pools)


@contextmanager
def launch_simulator(
    launcher: Launcher, deployment: Deployment, tokenizer: Tokenizer, load: Load
) -> Iterator[Simulator]:
    """Start a simulator with the replicas of `load`, for a deployment that `resolve_deployment` returned."""
    runtime, replicas = launcher.runtime, load.replicas + load.prefill_replicas
    with ExitStack() as stack:

        def prepare(pool: Deployment) -> Launch:
            job = launcher.prepare_launch(pool, tokenizer, stack, is_simulated=True)
            events = _EVENTS_WITHOUT_A_SOCKET if load.needs_kv_events else ()
            return replace(job, arguments=[*job.arguments, *events, setup.ONE_PROCESS])

        job = prepare(deployment)
        decode = prepare(deployment.decode) if deployment.decode and load.prefill_replicas else None
        lmcache_server = job.connector.replica_server_args if job.connector else None
        task = Simulate(
            replicas=replicas,
            ranks=deployment.dp,
            timeout_s=runtime.timeout_s,
            has_threads=deployment.needs_lmcache or bool(decode and decode.deployment.needs_lmcache),
            lmcache_server=list(lmcache_server) if lmcache_server else None,
            has_outer_tier=bool(deployment.connector and deployment.connector.can_be_shared),
            shares_tier=load.shared_tier,
            decode_pool=DecodePoolJob(load.replicas, decode.deployment.dp, decode.arguments, decode.variables)
            if decode
            else None,
        )
        process = launcher.fork(job, task)
        stack.callback(process.stop)
        geometry_file = job.folder / protocol.GEOMETRY_FILE
        failures = FailureNotes(process.name, job.folder, deployment.flags)
        engines = replicas * max(deployment.dp, decode.deployment.dp if decode else 1)
        process.wait_ready(geometry_file.exists, runtime.timeout_s * engines, failures)
        require_loopback_only(process.name, job.folder)
        first_cache, last_cache = protocol.read(geometry_file, tuple[CacheGeometry, CacheGeometry])
        description = _describe(last_cache, job)
        decode_layout = _describe(first_cache, decode).layout if decode else None
        if decode_layout:
            _require_equal_blocks(description.layout, decode_layout)
        yield Simulator(
            runtime.vllm,
            replace(job.deployment, decode=decode.deployment if decode else None),
            replicas,
            description,
            process,
            runtime.timeout_s,
            decode_layout=decode_layout,
        )


def _describe(cache: CacheGeometry, job: Launch) -> EngineDescription:
    groups = full_attention_groups(cache.block_size)
    description = describe_engine(
        Layout(groups=groups, ranks=job.deployment.dp, **structs.asdict(cache)), job
    )
    if job.connector:
        job.connector.require_fit(description.layout)
    return description


def _require_equal_blocks(prefill: Layout, decode: Layout) -> None:
    """Raise `Unsupported` unless each block of a decode engine can be copied from one of a prefill engine."""
    sizes = [[group.block_size for group in layout.groups] for layout in (prefill, decode)]
    if sizes[0] != sizes[1]:
        raise Unsupported(
            f"kvconform copies KV only between equal blocks, but the prefill pool has the block sizes "
            f"{sizes[0]} and the decode pool {sizes[1]}. Give both the same --block-size in engine.args."
        )
