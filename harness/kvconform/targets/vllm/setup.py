"""What a weightless server is started with: its files and its command line."""

import shutil
from pathlib import Path

from kvconform.cases.flags import last_of
from kvconform.errors import InputError
from kvconform.estimates.releases import vllm_rules
from kvconform.models.profiles import Profile
from kvconform.models.tokenizer import Tokenizer
from kvconform.support.documents import json_text
from kvconform.targets.processes.server import LOOPBACK
from kvconform.targets.vllm.api import WEIGHTLESS_ALIAS
from kvconform.targets.vllm.flags import ServeFlags

PLUGIN = "kvconform_weightless"
_DEFAULT_KV_TOKENS = 2**20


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


def write_model(folder: Path, profile: Profile, tokenizer: Tokenizer) -> None:
    for path in tokenizer.files:
        if path.name != "config.json":
            (folder / path.name).symlink_to(path.resolve())
    (folder / "config.json").write_text(json_text(profile.config))


def write_plugin(folder: Path) -> Path:
    """A folder for PYTHONPATH in which vLLM finds our platform, so that its environment stays as it is."""
    shutil.copytree(Path(__file__).parents[2] / "weightless", folder / PLUGIN)
    metadata = folder / f"{PLUGIN}-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {PLUGIN}\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[vllm.platform_plugins]\n{PLUGIN} = {PLUGIN}:register\n")
    return folder


def worker_variables(profile: Profile, tokenizer: Tokenizer, report: Path) -> dict[str, str]:
    return {
        "KVCONFORM_KV_TOKENS": str(max(_DEFAULT_KV_TOKENS, 2 * profile.max_model_len)),
        # Never a prompt's word, so that no later prompt can match a block of output.
        "KVCONFORM_OUTPUT_TOKEN": str(tokenizer.encode(["0"])[0][-1]),
        "KVCONFORM_REPORT": str(report),
    }


def default_arguments(vllm: str, profile: Profile, tokenizer: Tokenizer, stated: ServeFlags) -> list[str]:
    """These come first, so that --vllm-arg can override them."""
    length = profile.max_model_len
    if num_blocks := stated.size("num_blocks"):
        # vLLM refuses to start unless its cache holds one request of the model's length.
        length = min(
            length, (num_blocks - 1) * (stated.size("block_size") or vllm_rules(vllm).default_block_size)
        )
    return [
        *("--enforce-eager", "--enable-prompt-tokens-details"),
        *([] if last_of(stated.flags, "--max-model-len") else [f"--max-model-len={length}"]),
        f"--scheduler-cls={PLUGIN}.scheduler.LoggingScheduler",
        *(["--trust-remote-code"] if tokenizer.trust_remote_code else []),
    ]


def stated_arguments(stated: ServeFlags, folder: Path) -> list[str]:
    words = [word for flag in stated.flags if not flag.is_false for word in flag.words]
    # Releases differ in what a config file's `false` means, so each gets to read it from one.
    if falses := [flag for flag in stated.flags if flag.is_false]:
        (config := folder / "config.yaml").write_text("".join(f"{flag.name[2:]}: false\n" for flag in falses))
        words += ["--config", str(config)]
    return words


def owned_arguments(profile: Profile, port: int) -> list[str]:
    return [
        *("--served-model-name", profile.name, WEIGHTLESS_ALIAS),
        *(f"--host={LOOPBACK}", f"--port={port}", "--distributed-executor-backend=uni"),
    ]
