"""An LMCache server, kept in the state that its estimate assumes."""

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
from kvconform.connectors.in_engine import EXTRA, OWN_OPTIONS, TRANSFER_FLAG
from kvconform.connectors.lmcache_api import LmcacheStatus, TransferParams
from kvconform.errors import EngineError, Unsupported
from kvconform.estimates.estimate import LMCACHE
from kvconform.estimates.lmcache import lmcache_layout
from kvconform.layout import Layout, TierLayout
from kvconform.processes.process import LOOPBACK, Process, SupervisedProcess, reserved_port
from kvconform.processes.runtime import PLUGIN
from kvconform.releases import CHUNK_SIZE, LMCACHE_DRIVES_WITHOUT_A_GPU, has_reached
from kvconform.support.documents import Document, compact_json
from kvconform.support.files import text_lines
from kvconform.support.scratch import scratch_folder
from kvconform.support.waiting import wait_until
from kvconform.tokenization.sources import load_trace
from kvconform.traces.readers.folders import trace_files
from kvconform.traces.trace import Trace

CHUNK_FLAG = "--chunk-size"
_HASH_SEED = 1  # unlike any vLLM's, as in a real deployment
_AS_ON_A_GPU = "lmcache_driven"
_SETTLE_S = 30
_UNLOCKED_WITHIN_S = 5
_CLEAR_PATHS = ("/cache/clear", "/clear-cache", "/api/clear-cache")  # newest first
# Another's server may never be idle, so there is only a store to allow time for.
_BLIND_WAIT_S = 0.2


@dataclass
class LmcacheServer(Connector):
    key = package = "lmcache"
    rules, chunk_tokens = LMCACHE, CHUNK_SIZE
    has_own_server = True
    request_fields = {"kv_transfer_params": {"cached_token_stats": True}}

    stated: TierLayout
    client: HttpClient | None = None
    is_ours: bool = False
    """The rest is only for a server of ours."""
    process: Process | None = None
    transfer_mode: str | None = None
    hold: Path | None = None
    """While this file exists, it does not evict."""

    @classmethod
    @contextmanager
    def start(cls, site: ConnectorSite) -> Iterator[Self]:
        runtime, request = site.runtime, site.request
        assert runtime.lmcache
        has_modes = has_reached(runtime.lmcache, LMCACHE_DRIVES_WITHOUT_A_GPU)
        mode = (request.transfer_mode or _AS_ON_A_GPU) if has_modes else None
        options = dict(word.partition("=")[::2] for word in request.args)
        chunk_size = int(options.pop(CHUNK_FLAG, 0)) or None
        # The worker's report has its true size.
        stated = lmcache_layout(
            runtime.lmcache, CHUNK_SIZE, None, OWN_OPTIONS if options or request.config else "server"
        )
        tier = cls(stated, is_ours=True, transfer_mode=mode)
        (folder := site.folder / "lmcache").mkdir()  # its failures are noted there
        asked = {
            "folder": str(folder),
            "bytes": site.bytes if request.gib else None,
            "tokens": request.num_tokens,
            "chunks": request.num_chunks,
            "chunk_size": chunk_size,
        }
        # Left to itself, a worker without a GPU would take the other mode.
        tier.variables = {"KVCONFORM_LMCACHE_SERVER": compact_json(asked)} | (
            {"LMCACHE_MP_TRANSFER_MODE": mode} if mode else {}
        )
        words = [
            *("--host", LOOPBACK, "--supported-transfer-mode", mode or "auto", "--eviction-policy", "LRU"),
            *("--no-l1-use-lazy", "--l1-align-bytes", "16"),
            *request.args,
        ]
        with ExitStack() as stack:
            port = stack.enter_context(reserved_port())
            tier.serve_flags = [TRANSFER_FLAG, compact_json(_connector(request.config, port))]
            if site.is_clocked:
                tier.beside_each_replica = [*words, "--disable-observability"]
            else:
                tier._start_its_server(site, port, words, stack)
            yield tier

    def _start_its_server(self, site: ConnectorSite, port: int, words: list[str], stack: ExitStack) -> None:
        runtime, log = site.runtime, site.folder / "lmcache" / "log"
        self.hold, self.lookup_logs = site.folder / "hold-evictions", site.folder / "lookups"
        http_port, metrics_port = (stack.enter_context(reserved_port()) for _ in range(2))
        command = [
            *(str(runtime.python), "-m", f"{PLUGIN}.lmcache_server", str(self.hold), str(port), "server"),
            *("--port", str(port), "--prometheus-port", str(metrics_port)),
            *("--http-host", LOOPBACK, "--http-port", str(http_port)),
            *("--lookup-hash-log-dir", str(self.lookup_logs), *words),
        ]
        variables = dict(site.env) | runtime.environment(_HASH_SEED, site.plugin) | dict(self.variables)
        self.process = SupervisedProcess(self.name, command, variables, log, runtime.owner_pid)
        stack.callback(self.process.stop)
        self.client = HttpClient(
            f"http://{LOOPBACK}:{http_port}", runtime.timeout_s, log_end=self.process.log_end
        )

    @classmethod
    def find(cls, remote: RemoteServer) -> Self | None:
        """Someone else's is taken to have ample room."""
        client = HttpClient(remote.lmcache_url, remote.client.timeout_s) if remote.lmcache_url else None
        chunk_size = client.json("/status", LmcacheStatus).chunk_size if client else CHUNK_SIZE
        return cls(lmcache_layout(remote.lmcache, chunk_size, None), client) if remote.lmcache else None

    @property
    def name(self) -> str:
        return f"LMCache {self.stated.version}"

    def layout(self, block_size: int) -> TierLayout:
        return self.stated

    def wait(self, has_engine_failed: Callable[[], bool]) -> None:
        if self.process and (client := self.client):
            self.process.wait_ready(
                lambda: has_engine_failed() or client.is_up("/healthcheck"), client.timeout_s
            )

    def require_fit(self, layout: Layout) -> None:
        """In the engine-driven mode, it would end the engine at its first store."""
        if self.is_ours and len(layout.groups) > 1 and self.transfer_mode != _AS_ON_A_GPU:
            raise Unsupported(
                f"LMCache copies the KV of windows only in the mode {_AS_ON_A_GPU}. "
                f"Use that mode, which runs without a GPU from LMCache {LMCACHE_DRIVES_WITHOUT_A_GPU}."
            )

    def hits_in(self, answer: Document) -> HitsBySource | None:
        try:
            hits = msgspec.convert(answer.get("kv_transfer_params") or {}, TransferParams).cached_token_stats
        except msgspec.ValidationError as error:
            raise EngineError(f"a completion's cached_token_stats are not token counts\n{error}") from None
        if hits is None or hits.num_lmcache_cached_tokens is None:
            return None
        return HitsBySource(hits.num_vllm_cached_tokens or 0, hits.num_lmcache_cached_tokens)

    def metrics(self) -> Metrics:
        return self.client.metrics().starting_with("lmcache") if self.client else Metrics(())

    @contextmanager
    def lone_request(self) -> Iterator[None]:
        with ExitStack() as held:
            if self.hold:
                self.hold.touch()
                held.callback(self.hold.unlink)
            yield
            self._wait_until(self._has_stored)
        self._settle()

    def _settle(self) -> None:
        """Eviction runs once a second."""
        if not self.is_ours:
            time.sleep(_BLIND_WAIT_S)
        self._wait_until(lambda status: self._has_stored(status) and not status.storage_manager.will_evict)

    def _has_stored(self, status: LmcacheStatus) -> bool:
        is_storing = status.active_sessions or status.storage_manager.l1_manager.write_locked_count
        return not (self.is_ours and is_storing)

    def _wait_until(self, holds: Callable[[LmcacheStatus], bool]) -> None:
        client = self.client
        if client and not wait_until(lambda: holds(client.json("/status", LmcacheStatus)), _SETTLE_S):
            raise client.error(f"LMCache did not finish storing and evicting within {_SETTLE_S} s")

    def empty(self) -> None:
        """Salts keep hits apart, but an earlier pass's chunks would still count towards the watermark."""
        if self.is_ours and (client := self.client):
            self._settle()
            cleared = any(client.call(path, {"force": True}).status == 200 for path in _CLEAR_PATHS)
            if (
                not cleared
                or client.json("/status", LmcacheStatus).storage_manager.l1_manager.memory_used_bytes
            ):
                raise client.error("LMCache could not be emptied between passes")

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
            (extract := Path(scratch, "lookup_hashes_run.jsonl")).write_text("".join(lines))
            return load_trace(extract)


def _connector(own: str | None, port: int) -> Document:
    config: Document = (
        json.loads(own) if own else {"kv_connector": "LMCacheMPConnector", "kv_role": "kv_both"}
    )
    address = {"lmcache.mp.host": f"tcp://{LOOPBACK}", "lmcache.mp.port": port}
    return config | {EXTRA: config.get(EXTRA, {}) | address}
