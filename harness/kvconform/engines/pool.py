"""The engine for each case. Checks come sorted by their server, so one at a time is enough."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

from kvconform.engines.engine import Engine
from kvconform.engines.launch import ServerSpec
from kvconform.errors import EngineError


class EnginePool:
    def __init__(self, start: Callable[[ServerSpec], AbstractContextManager[Engine]]) -> None:
        self._start = start
        self._stack = ExitStack()
        self._current: tuple[ServerSpec, Engine] | None = None
        self._failed: dict[ServerSpec, str] = {}

    def engine(self, spec: ServerSpec) -> Engine:
        if spec in self._failed:
            raise EngineError(self._failed[spec])
        if self._current is None or self._current[0] != spec:
            self.close()
            try:
                self._current = spec, self._stack.enter_context(self._start(spec))
            except EngineError as error:
                self._failed[spec] = str(error).partition("\n")[0]
                raise
        return self._current[1]

    def close(self) -> None:
        self._current = None
        self._stack.close()
