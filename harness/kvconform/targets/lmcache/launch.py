"""An LMCache server of ours."""

from pathlib import Path

from kvconform.cases.deployment import Lmcache
from kvconform.estimates.lmcache import LmcacheLayout
from kvconform.estimates.releases import CHUNK_SIZE
from kvconform.estimates.tiers import chunks_in
from kvconform.models.profiles import Profile
from kvconform.support.documents import compact_json
from kvconform.targets.http import Client
from kvconform.targets.lmcache.tier import LmcacheTier
from kvconform.targets.processes.server import LOOPBACK, SupervisedProcess, free_ports
from kvconform.targets.runtime import Runtime

_AMPLE_CHUNKS = 16_384
_CHUNK_BYTES = 64 * CHUNK_SIZE  # weightless/kv.py holds 64 bytes a token
_HASH_SEED = 1  # unlike any vLLM's, as in a real deployment


class LmcacheServer:
    def __init__(
        self, runtime: Runtime, request: Lmcache, profile: Profile, folder: Path, plugin: Path
    ) -> None:
        assert runtime.lmcache
        chunks = request.num_chunks or _AMPLE_CHUNKS
        if request.gib:
            chunks = chunks_in(request.gib, profile.kv_bytes_per_token, CHUNK_SIZE)
        self._port, http_port, metrics_port = free_ports(3)
        command = [
            *(str(runtime.python), "-c", "from lmcache.cli.main import main; main()", "server"),
            *("--host", LOOPBACK, "--port", str(self._port)),
            *("--http-host", LOOPBACK, "--http-port", str(http_port), "--prometheus-port", str(metrics_port)),
            *("--l1-size-gb", repr(chunks * _CHUNK_BYTES / 2**30), "--no-l1-use-lazy"),
            *("--eviction-policy", "LRU", "--supported-transfer-mode", "auto"),
            *("--lookup-hash-log-dir", str(folder / "lookups")),
        ]
        environment = runtime.environment(_HASH_SEED, plugin)
        self.process = SupervisedProcess(
            f"LMCache {runtime.lmcache}", command, environment, folder / "lmcache.log", runtime.owner_pid
        )
        self._client = Client(
            f"http://{LOOPBACK}:{http_port}", runtime.timeout_s, log_end=self.process.log_end
        )
        layout = LmcacheLayout(runtime.lmcache, CHUNK_SIZE, chunks)
        self._tier = LmcacheTier(layout, self._client, is_ours=True, lookup_logs=folder / "lookups")

    @property
    def serve_flags(self) -> list[str]:
        """What connects vLLM to it."""
        connector = {
            "kv_connector": "LMCacheMPConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {
                "lmcache.mp.host": f"tcp://{LOOPBACK}",
                "lmcache.mp.port": self._port,
            },
        }
        return ["--no-async-scheduling", "--kv-transfer-config", compact_json(connector)]

    def ready(self) -> LmcacheTier:
        self.process.wait_ready(lambda: self._client.is_up("/healthcheck"), self._client.timeout_s)
        return self._tier
