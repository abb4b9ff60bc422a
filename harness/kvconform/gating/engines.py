"""The engines that a gate starts after its first pass, for further seeds and for reruns."""

import warnings
from contextlib import ExitStack, closing

from kvconform.cases.case import Case
from kvconform.cases.prepared import PreparedCase
from kvconform.errors import InputWarning
from kvconform.gating.runs import SideRunner
from kvconform.gating.sides import EngineSide, Side
from kvconform.measuring.servers import ServerManager


def as_startable(side: Side) -> EngineSide | None:
    """Return the side if kvconform can start it, which it cannot do with a URL or a record."""
    return side if isinstance(side, EngineSide) and not side.url else None


class SideEngines:
    """The cases and servers of each side of a gate. A side's release is imported once, on first use."""

    def __init__(self, runner: SideRunner) -> None:
        self._runner = runner
        self._stack = ExitStack()
        self._servers: dict[EngineSide, ServerManager] = {}

    def close(self) -> None:
        self._stack.close()

    def case(self, engine: EngineSide, name: str) -> Case:
        return next(case for case in self._runner.suite(engine).cases if case.id == name)

    def prepared(self, engine: EngineSide, case: Case) -> PreparedCase:
        # The first pass has already read this case and given its warnings.
        with warnings.catch_warnings(action="ignore", category=InputWarning):
            return self._runner.suite(engine).prepared(case, self._runner.scratch)

    def servers(self, engine: EngineSide) -> ServerManager:
        if engine not in self._servers:
            servers = ServerManager(self._runner.suite(engine), self._runner.scratch)
            self._servers[engine] = self._stack.enter_context(closing(servers))
        return self._servers[engine]
