"""An LMCache server, kept in the state that its estimate assumes."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec

from kvconform.errors import EngineError, Unsupported
from kvconform.estimates.estimate import LMCACHE
from kvconform.estimates.lmcache import lmcache_layout
from kvconform.layout import Layout, TierLayout
from kvconform.releases import CHUNK_SIZE, LMCACHE_DRIVES_WITHOUT_A_GPU, has_reached
from kvconform.servers.http import Client
from kvconform.servers.metrics import Metrics
from kvconform.servers.process import LOOPBACK, Process, SupervisedProcess, reserved_port
from kvconform.servers.runtime import PLUGIN
from kvconform.support.documents import Document, compact_json
from kvconform.support.files import text_lines
from kvconform.support.waiting import wait_until
from kvconform.texts.sources import load_trace
from kvconform.tiers.lmcache_api import Status, Transfer
from kvconform.tiers.tier import Remote, Site, Tier, TierHits
from kvconform.traces.readers.folders import trace_files
from kvconform.traces.trace import Trace

_AMPLE_CHUNKS, _AMPLE_BYTES = 16_384, 2**30
_HASH_SEED = 1  # unlike any vLLM's, as in a real deployment
_AS_ON_A_GPU = "lmcache_driven"
_SETTLE_S = 30
_UNLOCKED_WITHIN_S = 5
_CLEAR_PATHS = ("/cache/clear", "/clear-cache", "/api/clear-cache")  # newest first
# Another's server may never be idle, so there is only a store to allow time for.
_BLIND_WAIT_S = 0.2


@dataclass
class Lmcache(Tier):
    key = package = "lmcache"
    rules, chunk_tokens = LMCACHE, CHUNK_SIZE
    has_own_server = True
    request_fields = {"kv_transfer_params": {"cached_token_stats": True}}

    stated: TierLayout
    client: Client | None = None
    is_ours: bool = False
    """The rest is only for a server of ours."""
    process: Process | None = None
    transfer_mode: str | None = None
    hold: Path | None = None
    """While this file exists, it does not evict."""

    @classmethod
    @contextmanager
    def start(cls, site: Site) -> Iterator[Self]:
        runtime, chunk_bytes = site.runtime, site.held_bytes_per_token * CHUNK_SIZE
        assert runtime.lmcache
        chunks = site.tokens // CHUNK_SIZE if site.tokens else min(_AMPLE_CHUNKS, _AMPLE_BYTES // chunk_bytes)
        has_modes = has_reached(runtime.lmcache, LMCACHE_DRIVES_WITHOUT_A_GPU)
        mode = (site.request.transfer_mode or _AS_ON_A_GPU) if has_modes else None
        tier = cls(lmcache_layout(runtime.lmcache, CHUNK_SIZE, chunks), is_ours=True, transfer_mode=mode)
        tier.hold, tier.lookup_logs = site.folder / "hold-evictions", site.folder / "lookups"
        (own_folder := site.folder / "lmcache").mkdir()  # its failures are noted there
        with ExitStack() as stack:
            port, http_port, metrics_port = (stack.enter_context(reserved_port()) for _ in range(3))
            command = [
                *(str(runtime.python), "-m", f"{PLUGIN}.lmcache_server", str(tier.hold), "server"),
                *("--host", LOOPBACK, "--port", str(port), "--prometheus-port", str(metrics_port)),
                *("--http-host", LOOPBACK, "--http-port", str(http_port)),
                *("--l1-size-gb", repr(chunks * chunk_bytes / 2**30), "--no-l1-use-lazy"),
                *("--eviction-policy", "LRU", "--supported-transfer-mode", mode or "auto"),
                *("--lookup-hash-log-dir", str(tier.lookup_logs)),
            ]
            variables = dict(site.env) | runtime.environment(_HASH_SEED, site.plugin)
            http = f"{LOOPBACK}:{http_port}"
            tier.process = SupervisedProcess(
                tier.name, command, variables, own_folder / "log", runtime.owner_pid
            )
            stack.callback(tier.process.stop)
            tier.client = Client(f"http://{http}", runtime.timeout_s, log_end=tier.process.log_end)
            tier.serve_flags = ["--kv-transfer-config", compact_json(_connector(port))]
            # Left to itself, a worker without a GPU would take the other mode.
            tier.variables = {"KVCONFORM_LMCACHE_HTTP": http} | (
                {"LMCACHE_MP_TRANSFER_MODE": mode} if mode else {}
            )
            yield tier

    @classmethod
    def find(cls, remote: Remote) -> Self | None:
        """Someone else's is taken to have ample room."""
        client = Client(remote.lmcache_url, remote.client.timeout_s) if remote.lmcache_url else None
        chunk_size = client.json("/status", Status).chunk_size if client else CHUNK_SIZE
        return cls(lmcache_layout(remote.lmcache, chunk_size, None), client) if remote.lmcache else None

    @property
    def name(self) -> str:
        return f"LMCache {self.stated.version}"

    def layout(self, block_size: int) -> TierLayout:
        return self.stated

    def wait(self) -> None:
        if self.process and (client := self.client):
            self.process.wait_ready(lambda: client.is_up("/healthcheck"), client.timeout_s)

    def require_fit(self, layout: Layout) -> None:
        """In the engine-driven mode, it would end the engine at its first store."""
        if self.is_ours and len(layout.groups) > 1 and self.transfer_mode != _AS_ON_A_GPU:
            raise Unsupported(
                f"LMCache copies the KV of windows only in the mode {_AS_ON_A_GPU}. "
                f"Use that mode, which runs without a GPU from LMCache {LMCACHE_DRIVES_WITHOUT_A_GPU}."
            )

    def hits_in(self, answer: Document) -> TierHits | None:
        try:
            hits = msgspec.convert(answer.get("kv_transfer_params") or {}, Transfer).cached_token_stats
        except msgspec.ValidationError as error:
            raise EngineError(f"a completion's cached_token_stats are not token counts\n{error}") from None
        if hits is None or hits.num_lmcache_cached_tokens is None:
            return None
        return TierHits(hits.num_vllm_cached_tokens or 0, hits.num_lmcache_cached_tokens)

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

    def _has_stored(self, status: Status) -> bool:
        is_storing = status.active_sessions or status.storage_manager.l1_manager.write_locked_count
        return not (self.is_ours and is_storing)

    def _wait_until(self, holds: Callable[[Status], bool]) -> None:
        client = self.client
        if client and not wait_until(lambda: holds(client.json("/status", Status)), _SETTLE_S):
            raise client.error(f"LMCache did not finish storing and evicting within {_SETTLE_S} s")

    def empty(self) -> None:
        """Salts keep hits apart, but an earlier pass's chunks would still count towards the watermark."""
        if self.is_ours and (client := self.client):
            self._settle()
            cleared = any(client.call(path, {"force": True}).status == 200 for path in _CLEAR_PATHS)
            if not cleared or client.json("/status", Status).storage_manager.l1_manager.memory_used_bytes:
                raise client.error("LMCache could not be emptied between passes")

    def locked_chunks(self) -> int:
        assert self.client
        client = self.client

        def count() -> int:
            memory = client.json("/status", Status).storage_manager.l1_manager
            return memory.read_locked_count + memory.write_locked_count

        return 0 if wait_until(lambda: not count(), _UNLOCKED_WITHIN_S, 0.1) else count()

    def lookups(self, pass_name: str) -> Trace:
        assert self.lookup_logs
        files = trace_files([self.lookup_logs])
        lines = [line for path in files for line in text_lines(path) if pass_name in line]
        with tempfile.TemporaryDirectory() as scratch:
            (extract := Path(scratch, "lookup_hashes_run.jsonl")).write_text("".join(lines))
            return load_trace(extract)


def _connector(port: int) -> Document:
    address = {"lmcache.mp.host": f"tcp://{LOOPBACK}", "lmcache.mp.port": port}
    return {"kv_connector": "LMCacheMPConnector", "kv_role": "kv_both", "kv_connector_extra_config": address}
