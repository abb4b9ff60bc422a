"""Starts and keeps the target of each deployment.

Checks are sorted by their server, so a server is stopped as soon as a check asks for another.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress

from kvconform.deployments.deployment import Deployment
from kvconform.engines.target import Target
from kvconform.errors import EngineError, InputError

Starter = Callable[[Deployment], AbstractContextManager[Callable[[], Target]]]
"""A context manager that starts a deployment's server, and yields a function that waits for it."""

_MOST_AT_ONCE = min(os.cpu_count() or 1, 4)


class TargetPool:
    """The running servers of a test run. `planned` lists the deployments in the order of their use."""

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
            with suppress(InputError):  # The error is raised again when a check asks for that server.
                self._start_batch(self._planned[0])

    def target(self, deployment: Deployment) -> Target:
        """Return a deployment's server, starting it if necessary, and stop the previous server."""
        if self._current not in (None, deployment):
            self._stop(self._current)
        self._current = deployment
        if deployment not in self._targets | self._starting:
            self._start_batch(deployment)
        # Wait for every starting server, so that no start overlaps a measurement.
        while self._starting:
            starting, wait = self._starting.popitem()
            try:
                self._targets[starting] = wait()
            except EngineError as error:
                self._stop(starting)
                self._targets[starting] = error
        result = self._targets[deployment]
        if isinstance(result, EngineError):
            raise result
        return result

    def _start_batch(self, deployment: Deployment) -> None:
        """Stop all servers, and start this one together with the next planned ones.

        A start keeps only one core busy, so several can run at once.
        """
        self.close()
        later = self._planned[self._planned.index(deployment) + 1 :] if deployment in self._planned else []
        self._starting[deployment] = self._start_server(deployment)
        for upcoming in later[: _MOST_AT_ONCE - 1]:
            with suppress(InputError):
                self._starting[upcoming] = self._start_server(upcoming)

    def _start_server(self, deployment: Deployment) -> Callable[[], Target]:
        return self._stacks.setdefault(deployment, ExitStack()).enter_context(self._start(deployment))

    def _stop(self, deployment: Deployment | None) -> None:
        if deployment in self._stacks:
            self._targets.pop(deployment, None)
            self._starting.pop(deployment, None)
            self._stacks.pop(deployment).close()

    def close(self) -> None:
        for deployment in list(self._stacks):
            self._stop(deployment)
