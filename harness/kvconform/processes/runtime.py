"""The Python environment and the environment variables of the servers that kvconform starts."""

import os
from dataclasses import dataclass
from pathlib import Path

from kvconform.flags.variables import is_engine_variable
from kvconform.processes.process import LOOPBACK
from kvconform.support.directories import cache_dir

PLUGIN = "kvconform_weightless"
"""The package name under which weightless/ is imported in vLLM's environment."""
_QUIET_AND_LOCAL = {
    "CUDA_VISIBLE_DEVICES": "",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LMCACHE_TRACK_USAGE": "false",
    "PYTHONUNBUFFERED": "1",
    "VLLM_HOST_IP": LOOPBACK,  # Without this, vLLM probes an outside address to find its own.
    "VLLM_LOGGING_LEVEL": "INFO",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_SERVER_DEV_MODE": "1",  # This enables /reset_prefix_cache.
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
}
# These are not inherited, because a start without cached bytecode takes several times as long.
_NOT_INHERITED = ("PYTHONDONTWRITEBYTECODE", "PYTHONPYCACHEPREFIX")


@dataclass(frozen=True)
class Runtime:
    """An installed vLLM, with the working folder and the timeout for the servers started from it."""

    python: Path
    vllm: str
    lmcache: str | None
    workspace: Path
    timeout_s: float
    owner_pid: int | None = None
    """The process whose death stops the servers. None means the current process."""

    def environment(self, hash_seed: int, *import_paths: Path) -> dict[str, str]:
        """Return a server's environment variables.

        vLLM's and LMCache's variables are not inherited, since only a deployment may set them.
        """
        variables = {
            name: value
            for name, value in os.environ.items()
            if name not in _NOT_INHERITED and not is_engine_variable(name)
        }
        if not self.python.is_relative_to(cache_dir()):
            variables["PYTHONPYCACHEPREFIX"] = str(cache_dir("bytecode"))
        inherited = [
            Path(path).absolute() for path in variables.get("PYTHONPATH", "").split(os.pathsep) if path
        ]
        return {
            **variables,
            **_QUIET_AND_LOCAL,
            "PYTHONHASHSEED": str(hash_seed),
            "PYTHONPATH": os.pathsep.join(map(str, [*import_paths, *inherited])),
            # Each release gets a folder, since releases would overwrite each other's cached model info.
            "VLLM_CACHE_ROOT": str(cache_dir("vllm", self.vllm)),
            "VLLM_CONFIG_ROOT": str(cache_dir("vllm", self.vllm)),
        }
