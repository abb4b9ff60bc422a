"""Fixtures that run cases on a real vLLM release."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from kvconform.cases.loading import load_cases
from kvconform.flags.parsing import parse_flags
from kvconform.load import Load, StatedStepTimes
from kvconform.measuring.served import ServedEvidence
from kvconform.measuring.servers import ServerManager
from kvconform.measuring.simulated import SimulatedEvidence
from kvconform.measuring.suite import Suite
from kvconform.options import Options


@pytest.fixture(scope="module")
def engine(request, tmp_path_factory):
    """Yield an `Engine` for the release "VLLM[,LMCACHE]". Its servers fork from one preloaded process."""
    folder, (vllm, _, lmcache) = tmp_path_factory.mktemp("engine"), request.param.partition(",")
    options = Options(vllm=vllm, lmcache=lmcache or None, engine_timeout=120)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).with_name("faults")))
        suite = Suite(options, folder)
        with closing(ServerManager(suite, folder)) as servers:
            yield Engine(suite, servers, folder)


class Engine:
    """Runs cases on one release, either on an HTTP server or in the simulator."""

    def __init__(self, suite, servers, folder):
        self.suite, self.servers, self.folder = suite, servers, folder

    def prepared(self, path, **changes):
        case = replace(load_cases([path])[0], id=f"case-{len(list(self.folder.iterdir()))}", **changes)
        return self.suite.prepared(case, self.folder)

    def simulate(self, prepared, *flags, seeds=1):
        with self.servers.start_simulator(prepared.case, parse_flags(flags, None)) as target:
            evidence = SimulatedEvidence(prepared, target)
            evidence.observe(seeds)
        return evidence

    def alone(self, prepared, *flags):
        """Simulate one request at a time, in the order that a server gets them, with instant KV copies."""
        step_times = StatedStepTimes(tier_gb_s=1e9)
        # A simulated user sends one session at a time, but a server gets the requests in trace order.
        # Putting all requests into one session makes the two orders equal.
        load, trace = Load(users=1, think_s=1, speed=step_times), prepared.trace
        if prepared.case.deployment.dp > 1:
            # Sessions choose the ranks and must stay, so widely spaced arrivals keep the order instead.
            load, trace = Load(speed=step_times), replace(trace, arrivals=1000.0 * np.arange(len(trace)))
        else:
            trace = replace(trace, sessions=np.zeros_like(trace.sessions))
        case, workload = replace(prepared.case, load=load), replace(prepared.workload, trace=trace)
        return self.simulate(replace(prepared, case=case, workload=workload), *flags)

    def served(self, prepared):
        with self.servers.start(prepared.case.deployment) as ready:
            return ServedEvidence(prepared, ready()).observed().per_request


@pytest.fixture
def tau_bench(public_file):
    return public_file("airline.jsonl", "tau-bench's")
