"""The servers of one process: the only place where a run starts or reaches one."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from kvconform.cases.case import Case, Subject
from kvconform.deployments.deployment import Deployment
from kvconform.deployments.serving import as_served
from kvconform.engines.pool import TargetPool
from kvconform.engines.simulator import Simulator, start_clocked
from kvconform.engines.target import Target
from kvconform.engines.vllm.connect import connect
from kvconform.engines.vllm.launch import Launcher
from kvconform.engines.vllm.weight_counting import with_weights
from kvconform.errors import EngineError, InputError
from kvconform.flags.parsing import Flag, merged
from kvconform.installation.environments import versions_in
from kvconform.measuring.background_passes import BackgroundPasses, is_worth_a_server
from kvconform.measuring.suite import Suite
from kvconform.support.progress import detail


class ServerManager:
    def __init__(
        self,
        suite: Suite,
        workspace: Path,
        subjects: Sequence[Subject] = (),
        served_in_order: Sequence[Subject] = (),
        while_installing: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """`subjects` will be asked for. The servers of those in `served_in_order` start ahead."""
        self._suite, self._workspace, self._while_installing = suite, workspace, while_installing
        self._launcher: Launcher | EngineError | None = None
        choice, planned = suite.choice, []
        if choice and subjects and not choice.url:
            for subject in subjects:
                self._refuse_unservable(subject)  # before an install or a start
            planned = list(dict.fromkeys(map(suite.server_for, served_in_order)))
        self._pool = TargetPool(self.start, planned)
        self._has_spare_core = bool(planned) and (os.cpu_count() or 1) > 1
        self.ahead = BackgroundPasses(self.start)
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
                if not case.deployment.tier and is_worth_a_server(self._suite.workload(case).trace):
                    self.ahead.add(self._suite.prepared(case, self._workspace))

    def start(
        self, deployment: Deployment, last_flags: Sequence[Flag] = ()
    ) -> AbstractContextManager[Callable[[], Target]]:
        suite, choice, options = self._suite, self._suite.choice, self._suite.options
        assert choice
        if choice.url:
            log = suite.path(options.vllm_log) if options.vllm_log else None
            given = options.engine_timeout, options.vllm_model, log, options.allow_reset, suite.known_layout
            return nullcontext(lambda: connect(choice, deployment.profile, *given))
        served = self._as_served(
            self._with_weights(deployment) if deployment.cache else deployment, last_flags
        )
        return self._ready_launcher().start(served, suite.tokenizer(deployment.profile))

    @contextmanager
    def clocked(self, case: Case, last_flags: Sequence[Flag] = ()) -> Iterator[Simulator]:
        """The cores that a case's load runs on."""
        assert case.load
        served = self._as_served(self._with_weights(case.deployment), last_flags, case.varied_flags)
        with ExitStack() as stack:
            with detail("starting its engines"):
                launcher, tokenizer = self._ready_launcher(), self._suite.tokenizer(case.profile)
                target = stack.enter_context(
                    start_clocked(
                        launcher, served, tokenizer, case.load.replicas + case.load.prefill_replicas
                    )
                )
            yield target

    def _as_served(
        self, deployment: Deployment, last: Sequence[Flag], varied: Sequence[str] = ()
    ) -> Deployment:
        extra = self._suite.extra_flags
        direct = [flag for flag in extra.direct if flag.setting not in varied]
        return as_served(deployment, replace(extra, direct=merged(direct, last)), self._suite.releases[0])

    def _with_weights(self, deployment: Deployment) -> Deployment:
        profile = deployment.profile
        if profile.weights:
            return deployment
        with detail("counting the model's weights"):
            counted = with_weights(profile, self._suite.tokenizer(profile), self._ready_launcher())
        return replace(deployment, profile=counted)

    def _ready_launcher(self) -> Launcher:
        self._launcher = self._launcher or self._new_launcher()
        if isinstance(self._launcher, EngineError):
            raise self._launcher
        return self._launcher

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
        deployment = self._suite.server_for(subject)
        if not deployment.profile.weights:  # its cache is sized once an engine has counted them
            deployment = replace(deployment, cache=None)
        try:
            self._as_served(deployment, ())
        except InputError as error:
            raise InputError(
                f"{subject.path}: {error}" if isinstance(subject, Case) else str(error)
            ) from None

    def _new_launcher(self) -> Launcher | EngineError:
        suite, choice = self._suite, self._suite.choice
        assert choice
        with self._while_installing():
            try:
                runtime = choice.runtime(self._workspace, suite.options.engine_timeout, suite.owner_pid)
            except EngineError as error:
                return error
        return Launcher(runtime)
