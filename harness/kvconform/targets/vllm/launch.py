"""Starting weightless vLLM, with the tiers that a deployment asks for."""

import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import msgspec

from kvconform.cases.deployment import SIZE_FLAGS, Deployment, Lmcache
from kvconform.cases.flags import Flag, last_of, merged
from kvconform.errors import EngineError, Unsupported
from kvconform.estimates.layout import full_attention
from kvconform.models.hardware import DEFAULT_HARDWARE
from kvconform.models.tokenizer import Tokenizer
from kvconform.support.places import build_once
from kvconform.targets.http import Client
from kvconform.targets.lmcache.launch import LmcacheServer
from kvconform.targets.masking import masked, masked_flag
from kvconform.targets.processes.forks import WarmParent
from kvconform.targets.processes.server import LOOPBACK, Process, reserved_port
from kvconform.targets.runtime import Runtime
from kvconform.targets.target import Capability, Tier
from kvconform.targets.vllm import api, setup
from kvconform.targets.vllm.flags import ExtraFlags, ServeFlags, serve_flags
from kvconform.targets.vllm.report import read_report
from kvconform.targets.vllm.server import VllmServer

_TIER_SERVERS = {Lmcache: LmcacheServer}
# A fork keeps its parent's hashes, so a restart that is to have others takes a parent of its own.
_FIRST_HASH_SEED, _RESTART_HASH_SEED = 2, 3
_GRACE_S = 3  # for a connector to take its leave. A server without one has nothing to save.


class Launcher:
    """Most of a start is imports, so it does them once, and forks each server."""

    def __init__(self, runtime: Runtime, extra_flags: ExtraFlags | None = None) -> None:
        self._runtime, self._extra_flags = runtime, extra_flags or ExtraFlags()
        self._folder = Path(tempfile.mkdtemp(dir=runtime.workspace, prefix="launcher-"))
        self._plugin = setup.write_plugin(self._folder / "plugin")
        # vLLM's sockets need a short path, and a killed server leaves them behind.
        self._sockets = tempfile.TemporaryDirectory(prefix="kvconform-", ignore_cleanup_errors=True)
        self._parents: dict[int, WarmParent] = {}
        self._parent(_FIRST_HASH_SEED)

    def close(self) -> None:
        for parent in self._parents.values():
            parent.stop()
        self._sockets.cleanup()

    def _parent(self, hash_seed: int) -> WarmParent:
        runtime = self._runtime
        if hash_seed not in self._parents:
            self._parents[hash_seed] = WarmParent(
                [str(runtime.python), "-m", f"{setup.PLUGIN}.parent"],
                runtime.environment(hash_seed, self._plugin) | {"VLLM_RPC_BASE_PATH": self._sockets.name},
                self._folder / f"parent-{hash_seed}.log",
                runtime.owner_pid,
            )
        return self._parents[hash_seed]

    @contextmanager
    def start(
        self,
        deployment: Deployment,
        tokenizer: Tokenizer | None,
        port: int | None = None,
        last_flags: Sequence[Flag] = (),
    ) -> Iterator[Callable[[], VllmServer]]:
        """Gives the function that waits for the server, so that several can start at once."""
        runtime, profile = self._runtime, deployment.profile
        stated = serve_flags(
            deployment, replace(self._extra_flags, direct=merged(self._extra_flags.direct, last_flags))
        )
        folder = Path(tempfile.mkdtemp(dir=runtime.workspace, prefix="server-"))
        chats = deployment.chats and not deployment.chat_template
        model = build_once(
            self._folder / f"{profile.name}-{chats}",
            lambda to: setup.write_model(to, profile, tokenizer, chats),
        )
        report = folder / "report.json"
        with ExitStack() as stack:
            tiers = []
            for request in deployment.tiers:
                tiers.append(_TIER_SERVERS[type(request)](runtime, request, profile, folder, self._plugin))
                stack.callback(tiers[-1].process.stop)
            port = port or stack.enter_context(reserved_port())
            job = {
                "arguments": [
                    str(model),
                    *setup.default_arguments(runtime.vllm, deployment, tokenizer, stated),
                    *(word for tier in tiers for word in tier.serve_flags),
                    *setup.stated_arguments(stated, folder),
                    *setup.owned_arguments(profile, port),
                ],
                "environment": setup.worker_variables(deployment, tokenizer, report),
                "is_multimodal": "vision_config" in profile.config,
                "grace_s": _GRACE_S if tiers else 0,
            }
            processes: list[Process] = []
            client = Client(
                f"http://{LOOPBACK}:{port}", runtime.timeout_s, log_end=lambda: processes[-1].log_end()
            )

            def fork(hash_seed: int) -> None:
                processes.append(
                    self._parent(hash_seed).fork(f"vLLM {runtime.vllm}", job, folder / "vllm.log")
                )
                stack.callback(processes[-1].stop)

            def wait() -> None:
                processes[-1].wait_ready(lambda: client.is_up("/health"), runtime.timeout_s)

            def restart() -> None:
                processes[-1].stop()
                fork(_RESTART_HASH_SEED)
                wait()

            def ready() -> VllmServer:
                running = [tier.ready() for tier in tiers]
                wait()
                return _described(runtime.vllm, client, deployment, stated, running, folder, restart)

            fork(_FIRST_HASH_SEED)  # its connector waits for the tiers
            yield functools.cache(ready)


def _described(
    version: str,
    client: Client,
    deployment: Deployment,
    stated: ServeFlags,
    tiers: Sequence[Tier],
    folder: Path,
    restart: Callable[[], None],
) -> VllmServer:
    model = api.served_model(client, deployment.profile)
    try:
        layout = api.stated_layout(api.cache_labels(client), model, tiers)
    except Unsupported as problem:
        raise EngineError(str(problem)) from None
    notes = list(stated.notes)
    if report := read_report(folder / "report.json"):
        layout = report.layout(layout, deployment.hardware or DEFAULT_HARDWARE, folder / "vllm.log")
        if report.build_error:
            cause = " ".join(masked("", report.build_error[:200].split()))
            notes.append(
                f"Two small layers of full attention stand in, as the model cannot be built: {cause}"
            )
        if report.build_error or tiers:  # their size is not the model's
            layout = msgspec.structs.replace(layout, groups=full_attention(layout.groups[0].block_size))
    is_default = not last_of(stated.flags, SIZE_FLAGS["block_size"]) and layout.block_size == max(
        group.block_size for group in layout.groups
    )
    return VllmServer(
        version=version,
        client=client,
        model=model.id,
        layout=layout,
        weightless=True,
        is_ours=True,
        granted=frozenset({Capability.RESET, *([Capability.DEFAULT_BLOCK_SIZE] if is_default else [])}),
        tiers=tiers,
        log=folder / "vllm.log",
        flags=[word for flag in stated.flags for word in masked_flag(flag).words],
        settings=masked("", report.settings) if report else {},
        notes=notes,
        start_anew=restart,
        playback=folder if report else None,
    )
