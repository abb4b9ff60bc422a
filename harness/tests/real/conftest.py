"""A real release for the tests of this folder."""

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
    """One warm parent of a release. It gives a function from a case to its evidence."""
    folder, (vllm, _, lmcache) = tmp_path_factory.mktemp("engine"), request.param.partition(",")
    options = Options(vllm=vllm, lmcache=lmcache or None, engine_timeout=120)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).with_name("faults")))
        suite = Suite(options, folder)
        with closing(ServerManager(suite, folder)) as servers:
            yield Engine(suite, servers, folder)


class Engine:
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
        """One user, in the order of a server's pass, with copies that take no time."""
        speed = StatedStepTimes(tier_gb_s=1e9)
        # A user sends a session at a time, and a server's pass goes by the trace. One session does both.
        load, trace = Load(users=1, think_s=1, speed=speed), prepared.trace
        if prepared.case.deployment.dp > 1:  # the sessions choose the ranks, so the times keep the order
            load, trace = Load(speed=speed), replace(trace, arrivals=1000.0 * np.arange(len(trace)))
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
