"""Starting weightless vLLM, with an LMCache server behind it if asked."""

import functools
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from kvconform.engines import setup
from kvconform.engines.client import Client
from kvconform.engines.engine import Engine, Lmcache, read_geometry, served_model
from kvconform.engines.process import LOOPBACK, ServerProcess, free_ports
from kvconform.engines.setup import Runtime, ServerSpec
from kvconform.errors import EngineError, Unsupported
from kvconform.estimates.releases import CHUNK_SIZE
from kvconform.models.tokenizer import Tokenizer


class Servers:
    """The processes behind one engine. They start on entry, so that several engines can start at once."""

    def __init__(
        self, runtime: Runtime, spec: ServerSpec, tokenizer: Tokenizer, port: int | None = None
    ) -> None:
        setup.refuse_misrepresented(spec.profile)
        self._runtime, self._spec = runtime, spec
        self._folder = folder = Path(tempfile.mkdtemp(dir=runtime.workspace, prefix="server-"))
        setup.write_model(folder / "model", spec.profile, tokenizer)
        self._environment = setup.environment(runtime, spec, tokenizer, setup.write_plugin(folder / "plugin"))
        free_port, *self._lmcache_ports = free_ports(4)
        self._command = setup.vllm_command(
            runtime, spec, tokenizer, folder / "model", port or free_port, self._lmcache_ports[0]
        )
        self._chunks = setup.lmcache_chunks(spec.lmcache, spec.profile) if spec.lmcache else None
        self._stack = ExitStack()
        self._starts = 0
        self._client = self._connect(port or free_port, lambda: self._vllm.log_end())

    def __enter__(self) -> Callable[[], Engine]:
        """Gives the function that waits until the engine is ready."""
        with self._stack:
            if self._chunks:
                command = setup.lmcache_command(
                    self._runtime, self._chunks, self._folder / "lookups", self._lmcache_ports
                )
                self._lmcache = self._start(f"LMCache {self._runtime.lmcache}", command, "lmcache.log")
            # vLLM's connector waits for the LMCache server, which is the quicker of the two.
            self._start_vllm()
            self._stack = self._stack.pop_all()
        return functools.cache(self._ready)

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _connect(self, port: int, log_end: Callable[[], str]) -> Client:
        client = Client(f"http://{LOOPBACK}:{port}", self._runtime.timeout_s, log_end=log_end)
        return self._stack.enter_context(closing(client))

    def _start(self, name: str, command: list[str], log: str) -> ServerProcess:
        self._starts += 1
        environment = self._environment | {"PYTHONHASHSEED": str(self._starts)}
        process = ServerProcess(name, command, environment, self._folder / log, self._runtime.owner_pid)
        self._stack.callback(process.stop)
        return process

    def _start_vllm(self) -> None:
        self._vllm = self._start(f"vLLM {self._runtime.vllm}", self._command, "vllm.log")

    def _wait_for_vllm(self) -> None:
        self._vllm.wait_ready(lambda: self._client.is_up("/health"), self._runtime.timeout_s)

    def _restart_vllm(self) -> None:
        self._vllm.stop()
        self._start_vllm()
        self._wait_for_vllm()

    def _ready(self) -> Engine:
        runtime, lmcache = self._runtime, None
        if self._chunks:
            assert runtime.lmcache
            status = self._connect(self._lmcache_ports[1], self._lmcache.log_end)
            self._lmcache.wait_ready(lambda: status.is_up("/healthcheck"), runtime.timeout_s)
            lmcache = Lmcache(runtime.lmcache, status, self._folder / "lookups")
        self._wait_for_vllm()
        model = served_model(self._client, self._spec.profile)
        try:
            geometry = read_geometry(self._client, model)
        except Unsupported as problem:
            raise EngineError(str(problem)) from None
        return Engine(
            runtime.vllm,
            self._client,
            model["id"],
            replace(geometry, num_chunks=self._chunks, chunk_size=CHUNK_SIZE if lmcache else None),
            weightless=True,
            log=self._vllm.log,
            ours=True,
            may_reset=True,
            lmcache=lmcache,
            restart_vllm=self._restart_vllm,
        )
