"""Starts or connects to the engines of a run. No other module of a run does that."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from kvconform.cases.case import Case, Subject
from kvconform.cases.fault_injection import is_sized_from_layout, sized_for
from kvconform.deployments.deployment import Deployment
from kvconform.engines.pool import TargetPool
from kvconform.engines.simulator import Simulator, launch_simulator
from kvconform.engines.target import Target
from kvconform.engines.unfilled_runs import UnfilledRuns
from kvconform.engines.vllm.connect import connect
from kvconform.engines.vllm.launch import Launcher
from kvconform.engines.vllm.weight_counting import with_weights
from kvconform.errors import EngineError, InputError
from kvconform.flags.parsing import Flag
from kvconform.installation.environments import versions_in
from kvconform.load import Load
from kvconform.measuring.background_passes import BackgroundPasses, worth_a_separate_server
from kvconform.measuring.feasibility import as_served_before_start
from kvconform.measuring.suite import Suite
from kvconform.support.progress import report_detail


class ServerManager:
    """Starts, shares and stops the vLLM servers and simulators that one process needs."""

    def __init__(
        self,
        suite: Suite,
        workspace: Path,
        subjects: Sequence[Subject] = (),
        served_in_order: Sequence[Subject] = (),
        while_installing: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """Validate the deployments of `subjects`, the cases and models that the checks will ask for.

        The servers of `served_in_order` are started ahead of their checks, in that order.
        """
        self._suite = suite
        self._workspace = workspace
        self._while_installing = while_installing
        self._launcher: Launcher | EngineError | None = None
        self._unfilled_runs: dict[Deployment, UnfilledRuns] = {}
        choice = suite.choice
        planned = []
        if choice and subjects and not choice.url:
            # Report bad input now, before minutes are spent on installing or starting an engine.
            for subject in subjects:
                self._validate_deployment(subject)
            planned = list(dict.fromkeys(map(suite.server_for, served_in_order)))
        self._pool = TargetPool(self.start, planned)
        self._has_spare_core = bool(planned) and (os.cpu_count() or 1) > 1
        self.background_passes = BackgroundPasses(self.start)
        if choice and choice.is_installed:
            self._pool.start_ahead()

    def target_for(self, subject: Subject) -> Target:
        """Return the running server for a case or a model, starting it if needed."""
        with report_detail("starting its server"):
            return self._pool.target(self._suite.server_for(subject))

    def send_in_background(self, cases: Sequence[Case]) -> None:
        """Queue the long cases for background passes, if the machine has a spare CPU core.

        Give the cases in the order of their checks.
        """
        if not self._has_spare_core:
            return
        traces = {}
        for case in cases:
            with suppress(InputError):  # The case's checks report this error.
                traces[case] = self._suite.workload(case).trace
        for case in worth_a_separate_server(traces):
            with suppress(InputError):
                self.background_passes.add(self._suite.prepared(case, self._workspace))

    def start(
        self, deployment: Deployment, last_flags: Sequence[Flag] = ()
    ) -> AbstractContextManager[Callable[[], Target]]:
        """Start a server for the deployment, or connect to the user's running server.

        The context manager yields a function that waits until the server is ready, and returns it.
        """
        suite = self._suite
        choice, options = suite.choice, suite.options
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
        served = self._suite.as_served(
            self._with_weights(deployment) if deployment.cache else deployment, last_flags
        )
        return self._ready_launcher().start(served, suite.tokenizer(deployment.profile))

    def start_importing(self, case: Case) -> None:
        """Have the release import its modules in the background, for engines that will start later."""
        self._ready_launcher().start_importing(as_served_before_start(self._suite, case))

    @contextmanager
    def start_simulator(self, case: Case, last_flags: Sequence[Flag] = ()) -> Iterator[Simulator]:
        """Start the engine cores on which a case's load is simulated, and stop them afterwards."""
        assert case.load
        deployment = self._with_weights(case.deployment)
        if case.is_derived and is_sized_from_layout(deployment):
            with self._simulator(case, deployment, Load(), last_flags) as with_ample_room:
                deployment = deployment.for_each_pool(lambda pool: sized_for(pool, with_ample_room.layout))
        with self._simulator(case, deployment, case.load, last_flags) as simulator:
            yield simulator

    @contextmanager
    def _simulator(
        self, case: Case, deployment: Deployment, load: Load, last_flags: Sequence[Flag]
    ) -> Iterator[Simulator]:
        served = self._suite.as_served(deployment, last_flags, case.varied_flags)
        with ExitStack() as stack:
            with report_detail("starting its engines"):
                launcher = self._ready_launcher()
                tokenizer = self._suite.tokenizer(case.profile)
                target = stack.enter_context(launch_simulator(launcher, served, tokenizer, load))
            yield target

    def unfilled_runs(self, case: Case) -> UnfilledRuns | None:
        """Return the runs that both ends of a case's guessed cache size share, if they may share any."""
        deployment = case.deployment
        if not deployment.guess_end:
            return None
        return self._unfilled_runs.setdefault(replace(deployment, cache=None), UnfilledRuns())

    def _with_weights(self, deployment: Deployment) -> Deployment:
        """Return the deployment with the size of the model's weights, which an engine counts if needed."""
        profile = deployment.profile
        if profile.weights:
            return deployment
        with report_detail("counting the model's weights"):
            counted = with_weights(profile, self._suite.tokenizer(profile), self._ready_launcher())
        return deployment.for_each_pool(lambda pool: replace(pool, profile=counted))

    def _ready_launcher(self) -> Launcher:
        """Return the launcher, installing the engine on the first call. A failed install is never retried."""
        self._launcher = self._launcher or self._new_launcher()
        if isinstance(self._launcher, EngineError):
            raise self._launcher
        return self._launcher

    @functools.cached_property
    def packages(self) -> dict[str, str]:
        """The package versions in the engine's environment. Read this only after a server has started."""
        choice = self._suite.choice
        return versions_in(choice.interpreter()) if choice and not choice.url else {}

    def close(self) -> None:
        self.background_passes.stop()
        self._pool.close()
        if isinstance(self._launcher, Launcher):
            self._launcher.close()

    def _validate_deployment(self, subject: Subject) -> None:
        """Raise `InputError` if the flags of this case or model cannot be served."""
        deployment = self._suite.server_for(subject)
        # The cache size cannot be validated yet if an engine has still to count the model's weights.
        if not deployment.profile.weights:
            deployment = deployment.for_each_pool(lambda pool: replace(pool, cache=None))
        try:
            self._suite.as_served(deployment)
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
