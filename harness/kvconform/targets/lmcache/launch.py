"""An LMCache server of ours."""

from contextlib import ExitStack
from pathlib import Path

from kvconform.cases.deployment import Deployment
from kvconform.estimates.lmcache import LmcacheLayout
from kvconform.estimates.releases import CHUNK_SIZE, LMCACHE_DRIVES_WITHOUT_A_GPU, has_reached
from kvconform.estimates.tiers import chunks_in
from kvconform.support.documents import compact_json
from kvconform.targets.held_kv import held_bytes_per_token
from kvconform.targets.http import Client
from kvconform.targets.lmcache.tier import LmcacheTier
from kvconform.targets.processes.server import LOOPBACK, SupervisedProcess, reserved_port
from kvconform.targets.runtime import Runtime
from kvconform.targets.vllm.setup import PLUGIN

_AMPLE_CHUNKS = 16_384
_AMPLE_BYTES = 2**30
_HASH_SEED = 1  # unlike any vLLM's, as in a real deployment


class LmcacheServer:
    def __init__(
        self, runtime: Runtime, deployment: Deployment, real_bytes_per_token: int, folder: Path, plugin: Path
    ) -> None:
        request, chunk_bytes = deployment.lmcache, held_bytes_per_token(deployment) * CHUNK_SIZE
        assert request
        assert runtime.lmcache
        chunks = request.num_chunks or min(_AMPLE_CHUNKS, _AMPLE_BYTES // chunk_bytes)
        if request.gib:
            chunks = chunks_in(request.gib, real_bytes_per_token, CHUNK_SIZE)
        has_modes = has_reached(runtime.lmcache, LMCACHE_DRIVES_WITHOUT_A_GPU)
        self._mode = (request.transfer_mode or "lmcache_driven") if has_modes else None
        self._reserved = ExitStack()
        self._port, http_port, metrics_port = (
            self._reserved.enter_context(reserved_port()) for _ in range(3)
        )
        hold = folder / "hold-evictions"
        command = [
            *(str(runtime.python), "-m", f"{PLUGIN}.lmcache_server", str(hold), "server"),
            *("--host", LOOPBACK, "--port", str(self._port)),
            *("--http-host", LOOPBACK, "--http-port", str(http_port), "--prometheus-port", str(metrics_port)),
            *("--l1-size-gb", repr(chunks * chunk_bytes / 2**30), "--no-l1-use-lazy"),
            *("--eviction-policy", "LRU", "--supported-transfer-mode", self._mode or "auto"),
            *("--lookup-hash-log-dir", str(folder / "lookups")),
        ]
        environment, name = runtime.environment(_HASH_SEED, plugin), f"LMCache {runtime.lmcache}"
        (own_folder := folder / "lmcache").mkdir()  # its failures are noted there
        self._process = SupervisedProcess(name, command, environment, own_folder / "log", runtime.owner_pid)
        self._http = f"{LOOPBACK}:{http_port}"
        self._client = Client(f"http://{self._http}", runtime.timeout_s, log_end=self._process.log_end)
        layout = LmcacheLayout(runtime.lmcache, CHUNK_SIZE, chunks)
        self._tier = LmcacheTier(
            layout, self._client, is_ours=True, lookup_logs=folder / "lookups", hold=hold
        )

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
        return ["--kv-transfer-config", compact_json(connector)]

    @property
    def variables(self) -> dict[str, str]:
        # Left to itself, a worker without a GPU would take the other mode.
        mode = {"LMCACHE_MP_TRANSFER_MODE": self._mode} if self._mode else {}
        return mode | {"KVCONFORM_LMCACHE_HTTP": self._http}

    def wait(self) -> None:
        self._process.wait_ready(lambda: self._client.is_up("/healthcheck"), self._client.timeout_s)

    def tier(self, block_size: int) -> LmcacheTier:
        return self._tier

    def stop(self) -> None:
        self._process.stop()
        self._reserved.close()
