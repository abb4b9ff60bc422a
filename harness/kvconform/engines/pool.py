"""The target for each deployment. Checks come sorted by their server, so one that is left is done with."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress

from kvconform.deployments.deployment import Deployment
from kvconform.engines.target import Target
from kvconform.errors import EngineError, InputError

Starter = Callable[[Deployment], AbstractContextManager[Callable[[], Target]]]
"""Entering starts the server, and gives a function that waits for it."""

_MOST_AT_ONCE = min(os.cpu_count() or 1, 4)


class TargetPool:
    def __init__(self, start: Starter, planned: Sequence[Deployment] = ()) -> None:
        self._start = start
        self._planned = list(planned)
        self._stacks: dict[Deployment, ExitStack] = {}
        self._targets: dict[Deployment, Target | EngineError] = {}
        self._starting: dict[Deployment, Callable[[], Target]] = {}
        self._current: Deployment | None = None

    def start_ahead(self) -> None:
        """Start the first servers, without waiting for them."""
        if self._planned:
            with suppress(InputError):  # raised again when its turn comes
                self._start_with_the_next(self._planned[0])

    def target(self, deployment: Deployment) -> Target:
        if self._current not in (None, deployment):
            self._stop(self._current)
        self._current = deployment
        if deployment not in self._targets | self._starting:
            self._start_with_the_next(deployment)
        # All are waited for, so that no start overlaps a measurement.
        while self._starting:
            one, wait = self._starting.popitem()
            try:
                self._targets[one] = wait()
            except EngineError as error:
                self._stop(one)
                self._targets[one] = error
        found = self._targets[deployment]
        if isinstance(found, EngineError):
            raise found
        return found

    def _start_with_the_next(self, deployment: Deployment) -> None:
        """A start keeps one core busy, so use the others."""
        self.close()
        later = self._planned[self._planned.index(deployment) + 1 :] if deployment in self._planned else []
        self._starting[deployment] = self._begin(deployment)
        for one in later[: _MOST_AT_ONCE - 1]:
            with suppress(InputError):
                self._starting[one] = self._begin(one)

    def _begin(self, deployment: Deployment) -> Callable[[], Target]:
        return self._stacks.setdefault(deployment, ExitStack()).enter_context(self._start(deployment))

    def _stop(self, deployment: Deployment | None) -> None:
        if deployment in self._stacks:
            self._targets.pop(deployment, None)
            self._starting.pop(deployment, None)
            self._stacks.pop(deployment).close()

    def close(self) -> None:
        for deployment in list(self._stacks):
            self._stop(deployment)
