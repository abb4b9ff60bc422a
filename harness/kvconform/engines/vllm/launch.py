"""Starts weightless vLLM servers, each with the KV connector that its deployment asks for."""

import functools
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

from kvconform.clients.loopback import LoopbackClient
from kvconform.connectors.base import Connector, ConnectorSite
from kvconform.deployments.capacity import depends_on_default_utilization, with_cache_size
from kvconform.deployments.deployment import MEMORY_FLAG, Deployment
from kvconform.deployments.serving import ExtraFlags, resolve_deployment
from kvconform.deployments.utilization import UTILIZATION_FLAG, extensible_cache_choice
from kvconform.engines.choice import EngineChoice
from kvconform.engines.events.stream import listen_for_events
from kvconform.engines.target import Target
from kvconform.engines.vllm import setup
from kvconform.engines.vllm.description import LOG_FILE, make_target
from kvconform.engines.vllm.job import Launch
from kvconform.errors import EngineError
from kvconform.flags.parsing import with_original_spelling
from kvconform.flags.variables import Variables
from kvconform.models.tokenizer import Tokenizer
from kvconform.processes.exits import describe_status
from kvconform.processes.failures import FailureNotes
from kvconform.processes.forks import WarmParent
from kvconform.processes.listeners import require_loopback_only
from kvconform.processes.process import LOOPBACK, Process, reserved_port
from kvconform.processes.runtime import PLUGIN, Runtime
from kvconform.support.directories import build_once
from kvconform.support.scratch import scratch_folder
from kvconform.support.waiting import wait_until
from kvconform.weightless import protocol
from kvconform.weightless.protocol import Answer, AskUtilization, Hook, Question, Serve, Task

# A fork inherits its parent's hash seed, so a restart, which must hash differently, needs another parent.
_FIRST_HASH_SEED, _RESTART_HASH_SEED = 2, 3
STANDALONE_TIMEOUT_S = 600
_UTILIZATION_HOOK = f"the release gives its default {UTILIZATION_FLAG}"
# A KV connector gets this long to disconnect from its server. Any other engine has nothing to save.
_GRACE_S = 3


class Launcher:
    """Starts the engines of one installed vLLM.

    Most of a start is spent on imports, so a parent process imports once and forks each engine.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._folder = Path(tempfile.mkdtemp(dir=runtime.workspace, prefix="launcher-"))
        self._plugin = setup.write_plugin(self._folder / "plugin")
        # vLLM's sockets need a short path, and a killed server leaves them behind.
        self._stack = ExitStack()
        self._sockets = self._stack.enter_context(scratch_folder())
        self._parents: dict[tuple[int, Variables], WarmParent] = {}
        self._parents_lock = threading.Lock()  # Background passes start servers from other threads.

    def close(self) -> None:
        for parent in self._parents.values():
            parent.stop()
        self._stack.close()

    def _parent(self, hash_seed: int, env: Variables) -> WarmParent:
        """Return the parent process for a hash seed and environment variables, starting it if needed.

        Each environment needs its own parent, because vLLM reads some variables when it is imported.
        """
        runtime = self.runtime
        with self._parents_lock:
            if (hash_seed, env) not in self._parents:
                variables = runtime.environment(hash_seed, self._plugin) | {
                    "VLLM_RPC_BASE_PATH": str(self._sockets)
                }
                self._parents[hash_seed, env] = WarmParent(
                    [str(runtime.python), "-m", f"{PLUGIN}.parent"],
                    dict(env) | variables,
                    self._folder / f"parent-{len(self._parents)}.log",
                    runtime.owner_pid,
                )
        return self._parents[hash_seed, env]

    def start_importing(self, deployment: Deployment) -> None:
        """Start the parent process of a deployment's engines now, so that it imports meanwhile."""
        self._parent(_FIRST_HASH_SEED, deployment.env)

    def prepare_launch(
        self,
        deployment: Deployment,
        tokenizer: Tokenizer | None,
        stack: ExitStack,
        is_simulated: bool = False,
    ) -> Launch:
        """Prepare the launch of a deployment that `resolve_deployment` returned.

        Its KV connector is started here, and is stopped when `stack` closes.
        """
        runtime = self.runtime
        self.start_importing(deployment)
        folder = Path(tempfile.mkdtemp(dir=runtime.workspace, prefix="server-"))
        connector = None
        if config := deployment.connector:
            sizes = deployment.tier_tokens, deployment.tier_bytes, deployment.engine_gpus
            site = ConnectorSite(config, *sizes, is_simulated, runtime, folder, self._plugin, deployment.env)
            connector = stack.enter_context(config.kind.start(site))
        if not depends_on_default_utilization(deployment):
            return self._build_launch(deployment, tokenizer, connector, folder)
        return self._build_launch_with_default_size(deployment, tokenizer, connector, folder)

    def _build_launch_with_default_size(
        self, deployment: Deployment, tokenizer: Tokenizer | None, connector: Connector | None, folder: Path
    ) -> Launch:
        """Prepare a launch whose cache is sized by the release's default --gpu-memory-utilization.

        If the release gives no default, the size stays as kvconform estimated it, and a failed hook makes the
        run inconclusive. If the cause is a flag that the release refuses, the start itself then reports that.
        """
        flags = tuple(
            flag for flag in deployment.flags if flag.setting not in (MEMORY_FLAG, UTILIZATION_FLAG)
        )
        question = AskUtilization(extensible_cache_choice(deployment))
        answer = self.ask(
            self._build_launch(replace(deployment, flags=flags), tokenizer, connector, folder), question
        )
        if answer.utilization is not None:
            note = f"For this deployment, the release's default {UTILIZATION_FLAG} is {answer.utilization:g}."
            deployment = replace(
                with_cache_size(deployment, answer.utilization), notes=(*deployment.notes, note)
            )
        hook = Hook(_UTILIZATION_HOOK, changes_hits=True, problem=answer.problem)
        return replace(self._build_launch(deployment, tokenizer, connector, folder), hooks=(hook,))

    def _build_launch(
        self, deployment: Deployment, tokenizer: Tokenizer | None, connector: Connector | None, folder: Path
    ) -> Launch:
        arguments = [
            str(self._model_folder(deployment, tokenizer)),
            *setup.default_arguments(self.runtime.vllm, deployment, tokenizer),
            *(connector.serve_flags if connector else ()),
            *setup.deployment_arguments(deployment, folder),
        ]
        variables = setup.engine_variables(deployment, tokenizer, folder)
        return Launch(
            deployment,
            folder,
            connector,
            arguments,
            variables | dict(connector.variables if connector else {}),
        )

    def ask(self, job: Launch, question: Question) -> Answer:
        """Ask the release a question of weightless/questions.py, in a process that starts no engine."""
        folder = Path(tempfile.mkdtemp(dir=job.folder, prefix="question-"))
        job = replace(job, folder=folder, arguments=[*job.arguments, setup.ONE_PROCESS])
        process = self.fork(job, question)
        timeout_s = self.runtime.timeout_s
        try:
            if not wait_until(lambda: process.status() is not None, timeout_s):
                raise process.timeout_error(timeout_s)
        finally:
            process.stop()
        if not (path := folder / protocol.ANSWER_FILE).exists():
            dead = process.first_to_die()
            return Answer(problem=f"{dead.name} ended with {describe_status(dead.status() or 0)}")
        return protocol.read(path, Answer)

    def fork(self, job: Launch, task: Task, hash_seed: int = _FIRST_HASH_SEED) -> Process:
        """Fork a process that runs `task` with the launch's command line."""
        deployment = job.deployment
        pools = [deployment, deployment.decode] if deployment.decode else [deployment]
        unvouched = [
            flag for pool in pools for flag in pool.flags if flag.setting in pool.flags_needing_choices
        ]
        message = protocol.Job(
            task=task,
            arguments=job.arguments,
            environment=job.variables,
            log=str(job.folder / LOG_FILE),
            grace_s=_GRACE_S if job.connector and job.connector.has_own_server else 0,
            is_multimodal="vision_config" in deployment.profile.config,
            takes_images=deployment.takes_images,
            abbreviations=deployment.abbreviations,
            unverified_arguments=[word for flag in unvouched for word in with_original_spelling(flag).words],
        )
        return self._parent(hash_seed, deployment.env).fork(f"vLLM {self.runtime.vllm}", message)

    @contextmanager
    def start(
        self, deployment: Deployment, tokenizer: Tokenizer | None, port: int | None = None
    ) -> Iterator[Callable[[], Target]]:
        """Start a server, and yield a function that waits for it, so that several can start at once."""
        runtime = self.runtime
        with ExitStack() as stack:
            job = self.prepare_launch(deployment, tokenizer, stack)
            events = (
                stack.enter_context(listen_for_events(deployment.dp)) if deployment.publishes_events else None
            )
            port = port or stack.enter_context(reserved_port())
            final_arguments = [
                *(events.serve_flags if events else ()),
                *setup.controlled_arguments(deployment, port),
            ]
            job = replace(job, arguments=[*job.arguments, *final_arguments])
            failures = FailureNotes(f"vLLM {runtime.vllm}", job.folder, deployment.flags)
            engine = _Engine(
                runtime,
                port,
                failures,
                functools.partial(self.fork, job, Serve(deployment.dp > 1)),
                stack.close,
            )
            stack.callback(engine.stop)

            def wait_until_ready() -> Target:
                if job.connector:
                    job.connector.wait_until_ready(engine.has_failed)
                engine.wait()
                server = make_target(runtime.vllm, engine.client, job)
                return replace(server, restart_engine=engine.restart, events=events)

            yield functools.cache(wait_until_ready)

    def _model_folder(self, deployment: Deployment, tokenizer: Tokenizer | None) -> Path:
        profile = deployment.profile
        chats = deployment.uses_chat and not deployment.chat_template
        return build_once(
            self._folder / f"{profile.name}-{chats}-{tokenizer is not None}",
            lambda folder: setup.write_model(folder, profile, tokenizer, chats),
        )


class _Engine:
    """The vLLM process that serves one port. A restart replaces the process and keeps the port."""

    def __init__(
        self,
        runtime: Runtime,
        port: int,
        failures: FailureNotes,
        fork: Callable[[int], Process],
        stop_deployment: Callable[[], None],
    ) -> None:
        self._failures, self._fork, self._stop_deployment = failures, fork, stop_deployment
        self._process = fork(_FIRST_HASH_SEED)
        self.client = LoopbackClient(
            f"http://{LOOPBACK}:{port}",
            runtime.timeout_s,
            log_end=lambda: self._process.log_end(),
            known_failure=failures.serving_error,
        )

    def wait(self) -> None:
        """Wait until the server is ready, and stop it if it listens on a non-loopback address."""
        self._process.wait_ready(lambda: self.client.is_up("/health"), self.client.timeout_s, self._failures)
        try:
            require_loopback_only(self._process.name, self._failures.folder)
        except EngineError:
            self._stop_deployment()
            raise

    def has_failed(self) -> bool:
        return self._process.has_failed()

    def restart(self) -> None:
        self._process.stop()
        self._process = self._fork(_RESTART_HASH_SEED)
        self.wait()

    def stop(self) -> None:
        self._process.stop()


@contextmanager
def standalone_server(
    choice: EngineChoice, deployment: Deployment, tokenizer: Tokenizer | None, port: int | None = None
) -> Iterator[Target]:
    """Start one weightless server outside a test run, in a temporary folder."""
    # This comes first, so that a bad deployment is refused before anything is installed.
    served = resolve_deployment(deployment, ExtraFlags.parse([], Path.cwd()), choice.vllm)
    with (
        scratch_folder() as workspace,
        closing(Launcher(choice.runtime(workspace, STANDALONE_TIMEOUT_S))) as launcher,
        launcher.start(served, tokenizer, port) as wait_until_ready,
    ):
        yield wait_until_ready()
