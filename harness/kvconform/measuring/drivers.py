"""Starts the right driver for a case: served over HTTP, or simulated on a virtual clock."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kvconform.cases.case import CaseResource
from kvconform.cases.prepared import PreparedCase
from kvconform.flags.parsing import Flag
from kvconform.measuring.evidence import Evidence, Pace
from kvconform.measuring.served import ServedEvidence
from kvconform.measuring.servers import ServerManager
from kvconform.measuring.simulated import SimulatedEvidence


@contextmanager
def measure(
    prepared: PreparedCase, servers: ServerManager, last_flags: Sequence[Flag] = (), pace: Pace = list
) -> Iterator[Evidence]:
    """Start an engine for this case alone, yield the case's `Evidence`, and stop the engine afterwards.

    `last_flags` override all other serve flags.
    """
    if CaseResource.SIMULATION in prepared.case.resources:
        with servers.start_simulator(prepared.case, last_flags) as simulator:
            yield SimulatedEvidence(prepared, simulator, pace)
    else:
        with servers.start(prepared.case.deployment, last_flags) as wait_for_target:
            yield ServedEvidence(prepared, wait_for_target(), pace=pace)
