"""Starting the driver that a case asks for."""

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
    """Start an engine for this case alone, and stop it afterwards. `last_flags` win over all others."""
    if CaseResource.SIMULATION in prepared.case.resources:
        with servers.clocked(prepared.case, last_flags) as cores:
            yield SimulatedEvidence(prepared, cores, pace)
    else:
        with servers.start(prepared.case.deployment, last_flags) as ready:
            yield ServedEvidence(prepared, ready(), pace=pace)
