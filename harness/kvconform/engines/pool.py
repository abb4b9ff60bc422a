"""The engine for each case. Checks come sorted by their server, so one that is left is done with."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress

from kvconform.engines.engine import Engine
from kvconform.engines.setup import ServerSpec
from kvconform.errors import EngineError, InputError

Starter = Callable[[ServerSpec], AbstractContextManager[Callable[[], Engine]]]
"""Entering starts the server, and gives a function that waits for it."""

_MOST_AT_ONCE = min(os.cpu_count() or 1, 4)


class EnginePool:
    def __init__(self, start: Starter, planned: Sequence[ServerSpec] = ()) -> None:
        self._start = start
        self._planned = list(planned)
        self._stacks: dict[ServerSpec, ExitStack] = {}
        self._engines: dict[ServerSpec, Engine | EngineError] = {}
        self._current: ServerSpec | None = None

    def engine(self, spec: ServerSpec) -> Engine:
        if self._current not in (None, spec):
            self._stop(self._current)
        self._current = spec
        if spec not in self._engines:
            self._start_with_the_next(spec)
        found = self._engines[spec]
        if isinstance(found, EngineError):
            self._engines[spec] = EngineError(str(found).partition("\n")[0])  # the log's end is shown once
            raise found
        return found

    def _start_with_the_next(self, spec: ServerSpec) -> None:
        """A start keeps one core busy for half a minute, so use the others. None overlaps a measurement."""
        self.close()
        later = self._planned[self._planned.index(spec) + 1 :] if spec in self._planned else []
        waits = {spec: self._begin(spec)}
        for one in later[: _MOST_AT_ONCE - 1]:
            with suppress(InputError):  # raised again when its turn comes
                waits[one] = self._begin(one)
        for one, wait in waits.items():
            try:
                self._engines[one] = wait()
            except EngineError as error:
                self._stop(one)
                self._engines[one] = error

    def _begin(self, spec: ServerSpec) -> Callable[[], Engine]:
        return self._stacks.setdefault(spec, ExitStack()).enter_context(self._start(spec))

    def _stop(self, spec: ServerSpec | None) -> None:
        if spec in self._stacks:
            self._engines.pop(spec, None)
            self._stacks.pop(spec).close()

    def close(self) -> None:
        for spec in list(self._stacks):
            self._stop(spec)
