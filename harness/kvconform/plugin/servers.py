"""The servers of one pytest process."""

import functools
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

import pytest

from kvconform.cases.case import Case
from kvconform.cases.deployment import Deployment
from kvconform.errors import EngineError, InputError
from kvconform.plugin.subjects import Subject
from kvconform.plugin.suite import SUITE
from kvconform.support.progress import detail
from kvconform.targets.ahead import PassesAhead, is_worth_a_server
from kvconform.targets.pool import TargetPool
from kvconform.targets.processes.environments import versions_in
from kvconform.targets.target import Target
from kvconform.targets.vllm.connect import connect
from kvconform.targets.vllm.flags import serve_flags
from kvconform.targets.vllm.launch import Launcher
from kvconform.targets.vllm.setup import refuse_misrepresented


class Servers:
    def __init__(self, config: pytest.Config, workspace: Path, subjects: Sequence[Subject]) -> None:
        """`subjects` are those of the live checks, in the order in which they will run."""
        self._config, self._workspace, self._suite = config, workspace, config.stash[SUITE]
        self._launcher: Launcher | EngineError | None = None
        choice, planned = self._suite.choice, []
        if choice and subjects and not choice.url:
            for subject in subjects:
                self._refuse_unservable(subject)  # before an install or a start
            if not hasattr(config, "workerinput"):  # an xdist worker does not know which will fall to it
                planned = list(dict.fromkeys(map(self._suite.server_for, subjects)))
        self._pool = TargetPool(self.start, planned)
        self._has_spare_core = bool(planned) and (os.cpu_count() or 1) > 1
        self.ahead = PassesAhead(self.start)
        if choice and choice.is_installed:
            self._pool.start_ahead()

    def target_for(self, subject: Subject) -> Target:
        with detail("starting its server"):
            return self._pool.target(self._suite.server_for(subject))

    def send_ahead(self, cases: Sequence[Case]) -> None:
        """From the last case backwards, to meet the checks coming from the first."""
        for case in reversed(cases) if self._has_spare_core else ():
            with suppress(InputError):  # the case's own checks report this
                # The checks of a tier read its server's own log.
                if not case.deployment.tiers and is_worth_a_server(self._suite.workload(case).trace):
                    self.ahead.add(case, self._suite.requests(case, self._workspace))

    def start(self, deployment: Deployment) -> AbstractContextManager[Callable[[], Target]]:
        suite, choice, options = self._suite, self._suite.choice, self._suite.options
        assert choice
        if choice.url:
            log = suite.path(options.vllm_log) if options.vllm_log else None
            settings = (
                options.engine_timeout,
                options.vllm_model,
                log,
                options.allow_reset,
                suite.known_layout,
            )
            return nullcontext(lambda: connect(choice, deployment.profile, *settings))
        self._launcher = self._launcher or self._new_launcher()
        if isinstance(self._launcher, EngineError):
            raise self._launcher
        return self._launcher.start(deployment, suite.tokenizer(deployment.profile))

    @functools.cached_property
    def packages(self) -> dict[str, str]:
        """Those of the engine's environment, once a server has started from it."""
        choice = self._suite.choice
        return versions_in(choice.interpreter()) if choice and not choice.url else {}

    def close(self) -> None:
        self.ahead.stop()
        self._pool.close()
        if isinstance(self._launcher, Launcher):
            self._launcher.close()

    def _refuse_unservable(self, subject: Subject) -> None:
        try:
            refuse_misrepresented(self._suite.server_for(subject))
            serve_flags(self._suite.server_for(subject), self._suite.extra_flags)
        except InputError as error:
            raise InputError(
                f"{subject.path}: {error}" if isinstance(subject, Case) else str(error)
            ) from None

    def _new_launcher(self) -> Launcher | EngineError:
        suite, choice = self._suite, self._suite.choice
        assert choice
        capture = self._config.pluginmanager.getplugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else nullcontext():  # an install shows progress
            try:
                runtime = choice.runtime(self._workspace, suite.options.engine_timeout, suite.owner_pid)
            except EngineError as error:
                return error
        return Launcher(runtime, suite.extra_flags)
