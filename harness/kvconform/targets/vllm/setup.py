"""What a weightless server is started with: its files and its command line."""

import shutil
from dataclasses import asdict
from pathlib import Path

from kvconform.cases.deployment import Deployment, size_in
from kvconform.cases.features import RANKS_FLAG
from kvconform.cases.flags import last_of, with_draft_model
from kvconform.cases.kv_size import bytes_per_token_on_a_gpu
from kvconform.errors import InputError
from kvconform.estimates.releases import is_newer_than_our_rules, vllm_rules
from kvconform.models.hardware import DEFAULT_HARDWARE, HARDWARE
from kvconform.models.profiles import IMAGE_PROCESSOR_FILE, Profile
from kvconform.models.shape import has_only_windows, is_simple, unusual_layers
from kvconform.models.templates import TEMPLATE_FILE, template_file
from kvconform.models.tokenizer import Tokenizer
from kvconform.support import limits
from kvconform.support.documents import compact_json, json_text
from kvconform.targets.held_kv import head_size, held_bytes_per_token
from kvconform.targets.processes.server import LOOPBACK
from kvconform.targets.vllm.api import WEIGHTLESS_ALIAS
from kvconform.targets.vllm.flags import ServeFlags, way_out

PLUGIN = "kvconform_weightless"
_DEFAULT_KV_TOKENS = 2**20
_MOST_HELD_BYTES = 2**28
_SMALLEST_DEFAULT_BLOCK = 16


def refuse_misrepresented(deployment: Deployment) -> None:
    config = deployment.profile.config
    if deployment.tiers and not (is_simple(config) or (deployment.lmcache and has_only_windows(config))):
        kind = unusual_layers(config) or "multi-head latent attention (MLA)"
        tier, can_hold = (
            ("LMCache", "full and sliding-window") if deployment.lmcache else ("CPU offloading", "full")
        )
        raise InputError(
            f"{deployment.profile.name} has {kind}, and for {tier} a weightless server holds the KV of "
            f"{can_hold} attention only. {way_out('tier', deployment)}"
        )


def write_model(folder: Path, profile: Profile, tokenizer: Tokenizer | None, chats: bool = False) -> None:
    for path in tokenizer.files if tokenizer else ():
        if path.name != "config.json":
            (folder / path.name).symlink_to(path.resolve())
    if (
        chats
        and tokenizer
        and not (folder / TEMPLATE_FILE).exists()
        and (template := template_file(tokenizer))
    ):
        (folder / TEMPLATE_FILE).symlink_to(template)
    (folder / "config.json").write_text(json_text(profile.config))
    if profile.image_processor:
        (folder / IMAGE_PROCESSOR_FILE).write_text(json_text(profile.image_processor))


def local_draft_model(name: str) -> str:
    """A server of ours reaches no hub, so a draft model's config is fetched for it."""
    if "/" not in name or Path(name).is_dir():  # a method's name, or a folder
        return name
    from huggingface_hub import hf_hub_download

    try:
        return str(Path(hf_hub_download(name, "config.json")).parent)
    except Exception as error:  # the hub's errors have no common class
        raise InputError(
            f"--speculative-config: the draft model {name} is no folder, and the hub did not give its config "
            f"({type(error).__name__}). Name a folder with its config.json."
        ) from None


def write_plugin(folder: Path) -> Path:
    """A folder for PYTHONPATH in which vLLM finds our platform, so that its environment stays as it is."""
    shutil.copytree(Path(__file__).parents[2] / "weightless", folder / PLUGIN)
    metadata = folder / f"{PLUGIN}-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {PLUGIN}\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[vllm.platform_plugins]\n{PLUGIN} = {PLUGIN}:register\n")
    return folder


def engine_variables(
    deployment: Deployment, tokenizer: Tokenizer | None, stated: ServeFlags, report: Path
) -> dict[str, str]:
    """`orders` has the fields of weightless/orders.py."""
    may_stand_in = is_simple(deployment.profile.config)
    orders = {
        "kv_tokens": _kv_tokens(deployment, stated),
        # Never a prompt's word, so that no later prompt can match a block of output.
        "output_token": tokenizer.encode(["0"])[0][-1] if tokenizer else 0,
        "report": str(report),
        "playback": str(report.parent),
        "builds_model": not (deployment.tiers and may_stand_in),
        "may_stand_in": may_stand_in,
        "holds_kv": bool(deployment.tiers),
        "head_size": head_size(deployment),
    }
    return {
        "KVCONFORM_ORDERS": compact_json(orders | asdict(HARDWARE[deployment.hardware or DEFAULT_HARDWARE])),
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": str(int(deployment.takes_adapters)),
    }


def _kv_tokens(deployment: Deployment, stated: ServeFlags) -> int:
    """The cache's size, unless the worker can take it from the flags."""
    memory = last_of(stated.flags, "--kv-cache-memory-bytes")
    if memory and (size := size_in(memory, limits.TIER_GIB * 2**30)):
        token_bytes = bytes_per_token_on_a_gpu(deployment.profile, stated.flags, deployment.tp)
        if token_bytes:  # a model without attention layers has none
            return size // token_bytes
    most = _MOST_HELD_BYTES // held_bytes_per_token(deployment) if deployment.tiers else _DEFAULT_KV_TOKENS
    return max(min(_DEFAULT_KV_TOKENS, most), 2 * deployment.profile.max_model_len)


def _longest_request(vllm: str, deployment: Deployment, stated: ServeFlags) -> int | str:
    """vLLM refuses to start unless its cache holds one request of the model's length."""
    length, num_blocks = deployment.profile.max_model_len, stated.size("num_blocks")
    if not num_blocks:
        return length
    is_unusual = unusual_layers(deployment.profile.config) or last_of(stated.flags, "--speculative-config")
    if is_unusual or is_newer_than_our_rules(vllm):
        return "auto"
    hardware = HARDWARE[deployment.hardware or DEFAULT_HARDWARE]
    has_usual_default = hardware.attention_backend == HARDWARE[DEFAULT_HARDWARE].attention_backend
    default = vllm_rules(vllm).default_block_size if has_usual_default else _SMALLEST_DEFAULT_BLOCK
    return min(length, (num_blocks - 1) * (stated.size("block_size") or default))


def default_arguments(
    vllm: str, deployment: Deployment, tokenizer: Tokenizer | None, stated: ServeFlags
) -> list[str]:
    """These come first, so that --vllm-arg can override them."""
    words = ["--enforce-eager", "--enable-prompt-tokens-details"]
    if not last_of(stated.flags, "--max-model-len"):
        words.append(f"--max-model-len={_longest_request(vllm, deployment, stated)}")
    if deployment.chats and deployment.chat_template:
        words.append(f"--chat-template={deployment.chat_template}")
    if tokenizer is None:
        words.append("--skip-tokenizer-init")
    elif tokenizer.trust_remote_code:
        words.append("--trust-remote-code")
    return words


def stated_arguments(stated: ServeFlags, folder: Path) -> list[str]:
    flags = with_draft_model(stated.flags, local_draft_model)
    words = [word for flag in flags if not flag.is_false for word in flag.words]
    # Releases differ in what a config file's `false` means, so each gets to read it from one.
    if falses := [flag for flag in stated.flags if flag.is_false]:
        (config := folder / "config.yaml").write_text("".join(f"{flag.name[2:]}: false\n" for flag in falses))
        words += ["--config", str(config)]
    return words


def owned_arguments(deployment: Deployment, port: int) -> list[str]:
    return [
        *("--served-model-name", deployment.profile.name, WEIGHTLESS_ALIAS),
        *(f"--host={LOOPBACK}", f"--port={port}", "--distributed-executor-backend=uni"),
        *([f"{RANKS_FLAG}={deployment.dp}", "--api-server-count=1"] if deployment.dp > 1 else []),
    ]
