"""The simulator runs a load on a release's engine cores. weightless/simulation is its other side."""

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
from kvconform.engines.vllm.description import EngineDescription, description_of
from kvconform.engines.vllm.launch import Launcher
from kvconform.errors import EngineError, HarnessFailure, ReleaseFailure
from kvconform.layout import Layout, full_attention
from kvconform.models.tokenizer import Tokenizer
from kvconform.processes.failures import FailureNotes
from kvconform.processes.listeners import refuse_open_ports
from kvconform.processes.process import Process
from kvconform.processes.runtime import PLUGIN
from kvconform.traces.trace import Trace
from kvconform.weightless import protocol
from kvconform.weightless.protocol import CacheGeometry, RunRequest, RunResult, Simulate

_POLL_S = 0.05


@dataclass(frozen=True)
class SimulatedRun:
    """One simulated run: what was asked for, and what came back."""

    request: RunRequest
    result: RunResult
    crash: str | None = None
    has_hung: bool = False

    @property
    def fault(self) -> str | None:
        """Why it did not come to its end."""
        return self.crash or (self.result.stall and f"vLLM stalled: {self.result.stall}")


@dataclass(frozen=True)
class Simulator:
    version: str
    started_as: Deployment
    replicas: int
    description: EngineDescription
    process: Process
    timeout_s: float
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    @property
    def name(self) -> str:
        return f"vLLM {self.version}"

    @property
    def layout(self) -> Layout:
        return self.description.layout

    def run(self, trace: Trace, request: RunRequest, watch: Callable[[int], None]) -> SimulatedRun:
        """Run a trace on cold caches. `watch` gets the count of ended requests, and may raise to stop."""
        (folder := protocol.run_folder(self.process.log.parent, next(self._numbers))).mkdir()
        write_plan(folder / protocol.PLAN_FILE, trace)
        protocol.write(folder / protocol.RUN_REQUEST_FILE, request)
        try:
            self._wait(folder, watch)
        finally:
            (folder / protocol.WITHDRAWN_FILE).touch()
        if (stack := folder / protocol.STACK_FILE).exists() and stack.stat().st_size:
            return SimulatedRun(request, RunResult(stall=self._hang(stack.read_text())), has_hung=True)
        path = folder / protocol.RUN_RESULT_FILE
        result = protocol.read(path, RunResult) if path.exists() else None
        crash = None if result and not result.has_crashed else self._crash(folder)
        assert result
        path.unlink()
        (folder / protocol.PLAN_FILE).unlink()
        return SimulatedRun(request, result, crash)

    def _wait(self, folder: Path, watch: Callable[[int], None]) -> None:
        progress = folder / protocol.PROGRESS_FILE
        while not (folder / protocol.STATUS_FILE).exists():
            if self.process.status() is not None:
                raise EngineError(f"{self.name} died under load.{self.process.log_end()}")
            watch(protocol.read(progress, int) if progress.exists() else 0)
            time.sleep(_POLL_S)

    def _hang(self, stack: str) -> str:
        """It is the release's only where the innermost code of either is vLLM's."""
        cause = f"one step took over {self.timeout_s:g} s (--engine-timeout sets this)"
        owners = re.findall(rf"/({PLUGIN}|site-packages/vllm|vllm/v1)/", stack.rpartition("\nThread ")[2])
        if not owners or owners[0] == PLUGIN:
            raise HarnessFailure(f"in our own code, {cause}\n{stack}")
        return cause

    def _crash(self, folder: Path) -> str:
        """The release's own is a finding. Any other end says nothing of it, and is raised."""
        details = self.process.log_end()
        failure = FailureNotes(self.name, folder, self.started_as.flags).while_serving(details)
        if isinstance(failure, ReleaseFailure) and (folder / protocol.RUN_RESULT_FILE).exists():
            return str(failure).partition("\n")[0]
        status = protocol.read(folder / protocol.STATUS_FILE, int)
        raise failure or EngineError(f"{self.name} died under load, with status {status}.{details}")


def write_plan(path: Path, trace: Trace) -> None:
    assert trace.tokens
    paths = trace.tokens.paths
    np.savez(
        path,
        runs=np.concatenate([one.runs for one in paths]),
        ends=np.concatenate([one.ends for one in paths]),
        offsets=np.cumsum([0, *(len(one.runs) for one in paths)]),
        arrivals=trace.arrivals,
        prompts=trace.input_lengths,
        outputs=trace.output_lengths,
        replies=np.minimum(trace.tokens.replies, trace.output_lengths),
        sessions=trace.sessions,
    )


@contextmanager
def start_clocked(
    launcher: Launcher, deployment: Deployment, tokenizer: Tokenizer, replicas: int
) -> Iterator[Simulator]:
    """Of a deployment `as_served`."""
    runtime = launcher.runtime
    with ExitStack() as stack:
        job = launcher.job(deployment, tokenizer, stack, is_clocked=True)
        job = replace(job, arguments=[*job.arguments, setup.ONE_PROCESS])
        lmcache_server = job.tier.beside_each_replica if job.tier else None
        task = Simulate(
            replicas=replicas,
            ranks=deployment.dp,
            timeout_s=runtime.timeout_s,
            has_threads=deployment.needs_lmcache,
            lmcache_server=list(lmcache_server) if lmcache_server else None,
        )
        process = launcher.fork(job, task)
        stack.callback(process.stop)
        geometry = job.folder / protocol.GEOMETRY_FILE
        failures = FailureNotes(process.name, job.folder, deployment.flags)
        process.wait_ready(geometry.exists, runtime.timeout_s * replicas * deployment.dp, failures)
        refuse_open_ports(process.name, job.folder)
        stated = protocol.read(geometry, CacheGeometry)
        layout = Layout(groups=full_attention(stated.block_size), ranks=deployment.dp, **asdict(stated))
        description = description_of(layout, job)
        if job.tier:
            job.tier.require_fit(description.layout)
        yield Simulator(runtime.vllm, job.deployment, replicas, description, process, runtime.timeout_s)
