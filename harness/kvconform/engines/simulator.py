"""Runs simulated load on a release's engine cores. weightless/simulation is the code in the engine."""

import itertools
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from msgspec.structs import asdict

from kvconform.deployments.deployment import Deployment
from kvconform.engines.vllm import setup
from kvconform.engines.vllm.description import EngineDescription, describe_engine
from kvconform.engines.vllm.launch import Launcher
from kvconform.errors import HarnessFailure, ReleaseFailure
from kvconform.layout import Layout, full_attention_groups
from kvconform.models.tokenizer import Tokenizer
from kvconform.processes.failures import FailureNotes
from kvconform.processes.listeners import require_loopback_only
from kvconform.processes.process import Process
from kvconform.processes.runtime import PLUGIN
from kvconform.traces.trace import Trace
from kvconform.weightless import protocol
from kvconform.weightless.protocol import CacheGeometry, RunRequest, RunResult, Simulate

_POLL_S = 0.05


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


@dataclass(frozen=True)
class Simulator:
    """A release's started engine cores, which run traces on a virtual clock."""

    version: str
    started_as: Deployment
    replicas: int
    description: EngineDescription
    process: Process
    timeout_s: float
    _run_numbers: Iterator[int] = field(default_factory=itertools.count)

    @property
    def name(self) -> str:
        return f"vLLM {self.version}"

    @property
    def layout(self) -> Layout:
        return self.description.layout

    def run(self, trace: Trace, request: RunRequest, on_progress: Callable[[int], None]) -> SimulatedRun:
        """Run a trace on cold caches.

        `on_progress` is called with the number of finished requests, and may raise to stop the run.
        """
        folder = protocol.run_folder(self.process.log.parent, next(self._run_numbers))
        folder.mkdir()
        write_plan(folder / protocol.PLAN_FILE, trace)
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


def write_plan(path: Path, trace: Trace) -> None:
    """Save a trace as the NumPy arrays that a simulated run reads."""
    assert trace.tokens
    paths = trace.tokens.paths
    np.savez(
        path,
        runs=np.concatenate([token_path.runs for token_path in paths]),
        ends=np.concatenate([token_path.ends for token_path in paths]),
        offsets=np.cumsum([0, *(len(token_path.runs) for token_path in paths)]),
        arrivals=trace.arrivals,
        prompts=trace.input_lengths,
        outputs=trace.output_lengths,
        replies=np.minimum(trace.tokens.replies, trace.output_lengths),
        sessions=trace.sessions,
    )


@contextmanager
def launch_simulator(
    launcher: Launcher, deployment: Deployment, tokenizer: Tokenizer, replicas: int
) -> Iterator[Simulator]:
    """Start a simulator with `replicas` replicas, for a deployment that `resolve_deployment` returned."""
    runtime = launcher.runtime
    with ExitStack() as stack:
        job = launcher.prepare_launch(deployment, tokenizer, stack, is_simulated=True)
        job = replace(job, arguments=[*job.arguments, setup.ONE_PROCESS])
        lmcache_server = job.connector.replica_server_args if job.connector else None
        task = Simulate(
            replicas=replicas,
            ranks=deployment.dp,
            timeout_s=runtime.timeout_s,
            has_threads=deployment.needs_lmcache,
            lmcache_server=list(lmcache_server) if lmcache_server else None,
        )
        process = launcher.fork(job, task)
        stack.callback(process.stop)
        geometry_file = job.folder / protocol.GEOMETRY_FILE
        failures = FailureNotes(process.name, job.folder, deployment.flags)
        process.wait_ready(geometry_file.exists, runtime.timeout_s * replicas * deployment.dp, failures)
        require_loopback_only(process.name, job.folder)
        cache = protocol.read(geometry_file, CacheGeometry)
        layout = Layout(groups=full_attention_groups(cache.block_size), ranks=deployment.dp, **asdict(cache))
        description = describe_engine(layout, job)
        if job.connector:
            job.connector.require_fit(description.layout)
        yield Simulator(runtime.vllm, job.deployment, replicas, description, process, runtime.timeout_s)
