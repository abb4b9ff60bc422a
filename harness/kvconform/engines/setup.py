"""What a weightless server is started with: its files, environment and command line."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from kvconform.cases.case import EngineSettings, LmcacheSettings
from kvconform.engines.client import API_KEY_VARIABLE
from kvconform.engines.engine import WEIGHTLESS_ALIAS
from kvconform.engines.process import LOOPBACK
from kvconform.errors import InputError
from kvconform.estimates.releases import CHUNK_SIZE, vllm_rules
from kvconform.estimates.tiers import chunks_in
from kvconform.models.profiles import Profile
from kvconform.models.tokenizer import Tokenizer
from kvconform.support.documents import compact_json, json_text
from kvconform.support.places import cache_dir

DEFAULT_KV_TOKENS = 2**20
_AMPLE_CHUNKS = 16_384
_CHUNK_BYTES = 64 * CHUNK_SIZE  # weightless/kv.py holds 64 bytes a token
_PLUGIN = "kvconform_weightless"
_QUIET_AND_LOCAL = {
    "CUDA_VISIBLE_DEVICES": "",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LMCACHE_TRACK_USAGE": "false",
    "PYTHONUNBUFFERED": "1",
    "VLLM_HOST_IP": LOOPBACK,  # else vLLM probes an outside address to learn its own
    "VLLM_LOGGING_LEVEL": "INFO",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_SERVER_DEV_MODE": "1",  # for /reset_prefix_cache
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
}


@dataclass(frozen=True)
class ServerSpec:
    """Cases with equal specs share a server."""

    profile: Profile
    engine: EngineSettings
    lmcache: LmcacheSettings | None = None


@dataclass(frozen=True)
class Runtime:
    python: Path
    vllm: str
    lmcache: str | None
    workspace: Path
    timeout_s: float
    extra_arguments: tuple[str, ...] = ()
    owner_pid: int | None = None


def refuse_misrepresented(profile: Profile) -> None:
    """The worker declares full attention in every layer, and other models are cached by other rules."""
    config = profile.config | profile.config.get("text_config", {})
    layer_kinds = {kind for key in ("layer_types", "layers_block_type") for kind in config.get(key) or ()}
    windowed = config.get("sliding_window") and config.get("use_sliding_window", True)
    hybrid_keys = (
        "mamba",
        "linear_",
        "hybrid",
        "attn_layer",
        "ssm_",
        "state_size",
        "full_attention_interval",
    )
    if config.get("kv_lora_rank"):
        kind = "multi-head latent attention (MLA)"
    elif windowed or config.get("attention_chunk_size") or "sliding_attention" in layer_kinds:
        kind = "sliding-window attention"
    elif layer_kinds - {"full_attention"} or any(
        key.startswith(hybrid_keys) and config[key] for key in config
    ):
        kind = "hybrid layers"
    else:
        return
    raise InputError(
        f"{profile.name} has {kind}, which the weightless worker would misrepresent. "
        "Gate a real server with --vllm-url."
    )


def lmcache_chunks(settings: LmcacheSettings, profile: Profile) -> int:
    if settings.gib:
        return chunks_in(settings.gib, profile.kv_bytes_per_token, CHUNK_SIZE)
    return settings.num_chunks or _AMPLE_CHUNKS


def write_model(folder: Path, profile: Profile, tokenizer: Tokenizer) -> None:
    folder.mkdir()
    for path in tokenizer.files:
        if path.name != "config.json":
            (folder / path.name).symlink_to(path.resolve())
    (folder / "config.json").write_text(json_text(profile.config))


def write_plugin(folder: Path) -> Path:
    """A folder for PYTHONPATH in which vLLM finds our platform, so that its environment stays as it is."""
    shutil.copytree(Path(__file__).parents[1] / "weightless", folder / _PLUGIN)
    metadata = folder / f"{_PLUGIN}-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {_PLUGIN}\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[vllm.platform_plugins]\n{_PLUGIN} = {_PLUGIN}:register\n")
    return folder


def environment(runtime: Runtime, spec: ServerSpec, tokenizer: Tokenizer, plugin: Path) -> dict[str, str]:
    # A start without bytecode takes several times as long.
    dropped = (
        API_KEY_VARIABLE,
        "PYTHONDONTWRITEBYTECODE",
        "PYTHONPYCACHEPREFIX",
        "VLLM_PLUGINS",
        "VLLM_PORT",
    )
    variables = {name: value for name, value in os.environ.items() if name not in dropped} | _QUIET_AND_LOCAL
    if not runtime.python.is_relative_to(cache_dir()):
        variables["PYTHONPYCACHEPREFIX"] = str(cache_dir("bytecode"))
    inherited = [
        str(Path(path).absolute()) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path
    ]
    return variables | {
        "PYTHONPATH": os.pathsep.join([str(plugin), *inherited]),
        # By release: they would overwrite each other's model facts, which take 15 s to work out again.
        "VLLM_CACHE_ROOT": str(cache_dir("vllm", runtime.vllm)),
        "VLLM_CONFIG_ROOT": str(cache_dir("vllm", runtime.vllm)),
        "KVCONFORM_KV_TOKENS": str(max(DEFAULT_KV_TOKENS, 2 * spec.profile.max_model_len)),
        # Never a prompt's word, so that no later prompt can match a block of output.
        "KVCONFORM_OUTPUT_TOKEN": str(tokenizer.encode(["0"])[0][-1]),
    }


def _longest_request(runtime: Runtime, spec: ServerSpec) -> int:
    """vLLM refuses to start unless its cache holds one request of the model's length."""
    settings, length = spec.engine, spec.profile.max_model_len
    block_size = settings.block_size or vllm_rules(runtime.vllm).default_block_size
    return min(length, (settings.num_blocks - 1) * block_size) if settings.num_blocks else length


def vllm_command(
    runtime: Runtime, spec: ServerSpec, tokenizer: Tokenizer, model: Path, port: int, lmcache_port: int
) -> list[str]:
    settings = spec.engine
    command = [
        *(str(runtime.python), "-m", "vllm.entrypoints.cli.main", "serve", str(model)),
        *(
            "--host",
            LOOPBACK,
            "--port",
            str(port),
            "--served-model-name",
            spec.profile.name,
            WEIGHTLESS_ALIAS,
        ),
        *("--enforce-eager", "--enable-prompt-tokens-details"),
        *("--scheduler-cls", f"{_PLUGIN}.scheduler.LoggingScheduler"),
        *("--max-model-len", str(settings.max_model_len or _longest_request(runtime, spec))),
    ]
    # Caching is asked for only by leaving it alone: a release that turned it off by default must fail.
    command += [] if settings.prefix_caching else ["--no-enable-prefix-caching"]
    command += ["--block-size", str(settings.block_size)] if settings.block_size else []
    command += ["--num-gpu-blocks-override", str(settings.num_blocks)] if settings.num_blocks else []
    command += ["--trust-remote-code"] if tokenizer.trust_remote_code else []
    if spec.lmcache:
        connector = {
            "kv_connector": "LMCacheMPConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {
                "lmcache.mp.host": f"tcp://{LOOPBACK}",
                "lmcache.mp.port": lmcache_port,
            },
        }
        command += ["--no-async-scheduling", "--kv-transfer-config", compact_json(connector)]
    return [*command, *runtime.extra_arguments]


def lmcache_command(runtime: Runtime, chunks: int, lookup_logs: Path, ports: list[int]) -> list[str]:
    return [
        *(str(runtime.python), "-c", "from lmcache.cli.main import main; main()", "server"),
        *("--host", LOOPBACK, "--port", str(ports[0])),
        *("--http-host", LOOPBACK, "--http-port", str(ports[1]), "--prometheus-port", str(ports[2])),
        *(
            "--l1-size-gb",
            repr(chunks * _CHUNK_BYTES / 2**30),
            "--no-l1-use-lazy",
            "--eviction-policy",
            "LRU",
        ),
        *("--supported-transfer-mode", "auto", "--lookup-hash-log-dir", str(lookup_logs)),
    ]
