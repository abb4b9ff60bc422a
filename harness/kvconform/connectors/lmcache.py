"""Starts or connects to an LMCache server, and keeps it in the state that the hit estimate assumes."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec

from kvconform.clients.http import HttpClient
from kvconform.clients.metrics import Metrics
from kvconform.connectors.base import Connector, ConnectorSite, HitsBySource, RemoteServer
from kvconform.connectors.in_engine import CUSTOM_OPTIONS_MODE, EXTRA_CONFIG_KEY, TRANSFER_FLAG
from kvconform.connectors.lmcache_api import LmcacheStatus, TransferParams
from kvconform.errors import EngineError, Unsupported
from kvconform.estimates.estimate import LMCACHE
from kvconform.estimates.lmcache import lmcache_layout
from kvconform.layout import Layout, TierLayout
from kvconform.processes.process import LOOPBACK, Process, SupervisedProcess, reserved_port
from kvconform.processes.runtime import PLUGIN
from kvconform.releases import CHUNK_SIZE, GPU_FREE_LMCACHE_DRIVEN_SINCE, has_reached
from kvconform.support.documents import Document, compact_json
from kvconform.support.files import text_lines
from kvconform.support.scratch import scratch_folder
from kvconform.support.waiting import wait_until
from kvconform.tokenization.sources import load_trace
from kvconform.traces.readers.folders import trace_files
from kvconform.traces.trace import Trace

CHUNK_FLAG = "--chunk-size"
# The server's PYTHONHASHSEED differs from every vLLM's, as it would in a real deployment.
_HASH_SEED = 1
_GPU_TRANSFER_MODE = "lmcache_driven"
_SETTLE_S = 30
_UNLOCKED_WITHIN_S = 5
# LMCache has renamed this endpoint twice. The newest name comes first.
_CLEAR_PATHS = ("/cache/clear", "/clear-cache", "/api/clear-cache")
# The user's server may never be idle, so kvconform only waits this long for a store to finish there.
_BLIND_WAIT_S = 0.2


@dataclass
class LmcacheServer(Connector):
    """A separate LMCache server, which vLLM reaches through `LMCacheMPConnector`."""

    key = package = "lmcache"
    rules = LMCACHE
    chunk_tokens = CHUNK_SIZE
    has_own_server = True
    transfer_params = {"cached_token_stats": True}

    tier_layout: TierLayout
    client: HttpClient | None = None
    is_managed: bool = False
    """True if kvconform started this server. The fields below are set only in that case."""
    process: Process | None = None
    transfer_mode: str | None = None
    hold_file: Path | None = None
    """A file that suspends the server's evictions for as long as it exists."""

    @classmethod
    @contextmanager
    def start(cls, site: ConnectorSite) -> Iterator[Self]:
        runtime = site.runtime
        requested = site.config
        assert runtime.lmcache
        has_modes = has_reached(runtime.lmcache, GPU_FREE_LMCACHE_DRIVEN_SINCE)
        mode = (requested.transfer_mode or _GPU_TRANSFER_MODE) if has_modes else None
        options = dict(argument.partition("=")[::2] for argument in requested.args)
        chunk_size = int(options.pop(CHUNK_FLAG, 0)) or None
        # These sizes are placeholders. The worker reports the real ones once it has started.
        tier_layout = lmcache_layout(
            runtime.lmcache,
            CHUNK_SIZE,
            None,
            CUSTOM_OPTIONS_MODE if options or requested.transfer_config else "server",
        )
        server = cls(tier_layout, is_managed=True, transfer_mode=mode)
        folder = site.folder / "lmcache"
        folder.mkdir()  # The server records its failures in this folder.
        server_settings = {
            "folder": str(folder),
            "bytes": site.bytes if requested.gib else None,
            "tokens": requested.num_tokens,
            "chunks": requested.num_chunks,
            "chunk_size": chunk_size,
        }
        variables = {"KVCONFORM_LMCACHE_SERVER": compact_json(server_settings)}
        if mode:
            # Without this variable, a worker that has no GPU would choose the engine-driven mode.
            variables["LMCACHE_MP_TRANSFER_MODE"] = mode
        server.variables = variables
        server_args = [
            *("--host", LOOPBACK, "--supported-transfer-mode", mode or "auto", "--eviction-policy", "LRU"),
            *("--no-l1-use-lazy", "--l1-align-bytes", "16"),
            *requested.args,
        ]
        with ExitStack() as stack:
            port = stack.enter_context(reserved_port())
            server.serve_flags = [
                TRANSFER_FLAG,
                compact_json(_transfer_config(requested.transfer_config, port)),
            ]
            if site.is_simulated:
                server.replica_server_args = [*server_args, "--disable-observability"]
            else:
                server._start_process(site, port, server_args, stack)
            yield server

    def _start_process(
        self, site: ConnectorSite, port: int, server_args: list[str], stack: ExitStack
    ) -> None:
        runtime = site.runtime
        log = site.folder / "lmcache" / "log"
        self.hold_file = site.folder / "hold-evictions"
        self.lookup_logs = site.folder / "lookups"
        http_port, metrics_port = (stack.enter_context(reserved_port()) for _ in range(2))
        command = [
            *(str(runtime.python), "-m", f"{PLUGIN}.lmcache_server"),
            *(str(self.hold_file), str(port), "server"),
            *("--port", str(port), "--prometheus-port", str(metrics_port)),
            *("--http-host", LOOPBACK, "--http-port", str(http_port)),
            *("--lookup-hash-log-dir", str(self.lookup_logs), *server_args),
        ]
        variables = dict(site.env) | runtime.environment(_HASH_SEED, site.plugin) | dict(self.variables)
        self.process = SupervisedProcess(self.name, command, variables, log, runtime.owner_pid)
        stack.callback(self.process.stop)
        self.client = HttpClient(
            f"http://{LOOPBACK}:{http_port}", runtime.timeout_s, log_end=self.process.log_end
        )

    @classmethod
    def find(cls, remote: RemoteServer) -> Self | None:
        """Return the user's LMCache server if --lmcache was given. It is assumed to be unbounded."""
        client = HttpClient(remote.lmcache_url, remote.client.timeout_s) if remote.lmcache_url else None
        chunk_size = client.json("/status", LmcacheStatus).chunk_size if client else CHUNK_SIZE
        return cls(lmcache_layout(remote.lmcache, chunk_size, None), client) if remote.lmcache else None

    @property
    def name(self) -> str:
        return f"LMCache {self.tier_layout.version}"

    def layout(self, block_size: int) -> TierLayout:
        return self.tier_layout

    def wait_until_ready(self, has_engine_failed: Callable[[], bool]) -> None:
        if self.process and (client := self.client):
            self.process.wait_ready(
                lambda: has_engine_failed() or client.is_up("/healthcheck"), client.timeout_s
            )

    def require_fit(self, layout: Layout) -> None:
        """Raise `Unsupported` for a model with several KV cache groups, unless LMCache drives the copies.

        In the engine-driven mode, LMCache would crash the engine at its first store.
        """
        if self.is_managed and len(layout.groups) > 1 and self.transfer_mode != _GPU_TRANSFER_MODE:
            raise Unsupported(
                f"LMCache copies the KV of sliding-window attention only in the mode {_GPU_TRANSFER_MODE}. "
                f"Use that mode, which runs without a GPU from LMCache {GPU_FREE_LMCACHE_DRIVEN_SINCE}."
            )

    def hits_in(self, answer: Document) -> HitsBySource | None:
        try:
            hits = msgspec.convert(answer.get("kv_transfer_params") or {}, TransferParams).cached_token_stats
        except msgspec.ValidationError as error:
            raise EngineError(
                f"the cached_token_stats in a completion are not token counts, so kvconform cannot read "
                f"LMCache's hits\n{error}"
            ) from None
        if hits is None or hits.num_lmcache_cached_tokens is None:
            return None
        return HitsBySource(hits.num_vllm_cached_tokens or 0, hits.num_lmcache_cached_tokens)

    def metrics(self) -> Metrics:
        return self.client.metrics().starting_with("lmcache") if self.client else Metrics(())

    @contextmanager
    def sequential_request(self) -> Iterator[None]:
        with ExitStack() as held:
            if self.hold_file:
                self.hold_file.touch()
                held.callback(self.hold_file.unlink)
            yield
            self._wait_until(self._has_stored)
        self._settle()

    def _settle(self) -> None:
        """Wait until LMCache has finished storing and evicting. Its eviction runs only once a second."""
        if not self.is_managed:
            time.sleep(_BLIND_WAIT_S)
        self._wait_until(lambda status: self._has_stored(status) and not status.storage_manager.will_evict)

    def _has_stored(self, status: LmcacheStatus) -> bool:
        is_storing = status.active_sessions or status.storage_manager.l1_manager.write_locked_count
        return not (self.is_managed and is_storing)

    def _wait_until(self, condition: Callable[[LmcacheStatus], bool]) -> None:
        client = self.client
        if client and not wait_until(lambda: condition(client.json("/status", LmcacheStatus)), _SETTLE_S):
            raise client.error(
                f"LMCache did not finish storing and evicting within {_SETTLE_S} s. "
                "Run again on a less busy machine."
            )

    def empty(self) -> None:
        """Clear the cache of a server that kvconform started.

        Salts keep the hits of passes apart, but old chunks would still count towards the eviction watermark.
        """
        if self.is_managed and (client := self.client):
            self._settle()
            cleared = any(client.call(path, {"force": True}).status == 200 for path in _CLEAR_PATHS)
            if (
                not cleared
                or client.json("/status", LmcacheStatus).storage_manager.l1_manager.memory_used_bytes
            ):
                raise client.error(
                    "LMCache could not be emptied between passes of requests, so leftover chunks would "
                    "distort the hits. This release may have changed its endpoint for clearing the cache."
                )

    def locked_chunks(self) -> int:
        assert self.client
        client = self.client

        def count() -> int:
            memory = client.json("/status", LmcacheStatus).storage_manager.l1_manager
            return memory.read_locked_count + memory.write_locked_count

        return 0 if wait_until(lambda: not count(), _UNLOCKED_WITHIN_S, 0.1) else count()

    def lookups(self, pass_name: str) -> Trace:
        assert self.lookup_logs
        files = trace_files([self.lookup_logs])
        lines = [line for path in files for line in text_lines(path) if pass_name in line]
        with scratch_folder() as scratch:
            extract = Path(scratch, "lookup_hashes_run.jsonl")
            extract.write_text("".join(lines))
            return load_trace(extract)


def _transfer_config(user_config: str | None, port: int) -> Document:
    """Return the user's --kv-transfer-config, or a default one, pointed at the LMCache server on `port`."""
    config: Document = (
        json.loads(user_config)
        if user_config
        else {"kv_connector": "LMCacheMPConnector", "kv_role": "kv_both"}
    )
    address = {"lmcache.mp.host": f"tcp://{LOOPBACK}", "lmcache.mp.port": port}
    return config | {EXTRA_CONFIG_KEY: config.get(EXTRA_CONFIG_KEY, {}) | address}
