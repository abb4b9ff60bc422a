"""Writes the files and builds the command line that a weightless server starts with."""

import shutil
from pathlib import Path

from kvconform.deployments.deployment import Deployment
from kvconform.deployments.features import RANKS_FLAG
from kvconform.engines.vllm.api import WEIGHTLESS_ALIAS
from kvconform.errors import InputError
from kvconform.flags.parsing import last_flag, resolve_draft_model, with_original_spelling
from kvconform.models.hub import explain_hub_error
from kvconform.models.profiles import IMAGE_PROCESSOR_FILE, Profile
from kvconform.models.shape import is_plain_attention
from kvconform.models.templates import TEMPLATE_FILE, template_file
from kvconform.models.tokenizer import Tokenizer
from kvconform.processes.process import LOOPBACK
from kvconform.processes.runtime import PLUGIN
from kvconform.support.documents import json_text
from kvconform.weightless.protocol import WORKER_CONFIG_VARIABLE, WorkerConfig, encode

ONE_PROCESS = "--distributed-executor-backend=uni"


def write_model(folder: Path, profile: Profile, tokenizer: Tokenizer | None, chats: bool = False) -> None:
    """Write a model folder without weights: the profile's config, and links to the tokenizer's files."""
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
    """Return a local folder for a draft model, fetching its config.json from the Hub if necessary.

    A weightless server runs offline, so it cannot fetch the config itself.
    """
    if "/" not in name or Path(name).is_dir():  # A name without a slash is a method, such as ngram.
        return name
    from huggingface_hub import hf_hub_download

    try:
        return str(Path(hf_hub_download(name, "config.json")).parent)
    except Exception as error:  # huggingface_hub's errors have no common base class.
        failure = explain_hub_error(error)
        raise InputError(
            f"--speculative-config: the draft model {name} is not a folder, and its config.json cannot be "
            f"fetched from the Hugging Face Hub, because {failure.reason}. {failure.fix} To work without the "
            "Hub, name a folder that holds its config.json."
        ) from None


def write_plugin(folder: Path) -> Path:
    """Copy weightless/ into `folder` as a vLLM platform plugin, and return the folder.

    The folder goes on PYTHONPATH, so that nothing is installed into vLLM's environment.
    """
    shutil.copytree(Path(__file__).parents[2] / "weightless", folder / PLUGIN)
    metadata = folder / f"{PLUGIN}-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {PLUGIN}\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[vllm.platform_plugins]\n{PLUGIN} = {PLUGIN}:register\n")
    return folder


def engine_variables(deployment: Deployment, tokenizer: Tokenizer | None, folder: Path) -> dict[str, str]:
    """Return the environment variables that configure a deployment's weightless worker."""
    gpu, shards = deployment.gpu, deployment.context_shards
    config = WorkerConfig(
        # With context parallelism, one GPU holds only its share of the tokens.
        kv_tokens=deployment.cache_tokens // shards,
        # No generated prompt has this token, so no later prompt can match a block of output.
        output_token=tokenizer.encode(["0"])[0][-1] if tokenizer else 0,
        folder=str(folder),
        may_use_placeholder=is_plain_attention(deployment.profile.config),
        token_bytes=deployment.bytes_per_token_per_gpu * shards,
        device_name=gpu.name,
        memory_gib=gpu.memory_gib,
        compute_capability=round(10 * gpu.compute_capability) if gpu.compute_capability else None,
        attention_backend=gpu.attention_backend,
    )
    return {
        WORKER_CONFIG_VARIABLE: encode(config).decode(),
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": str(int(deployment.takes_adapters)),
    }


def default_arguments(vllm: str, deployment: Deployment, tokenizer: Tokenizer | None) -> list[str]:
    """Return kvconform's default serve arguments. They come first, so that --vllm-arg can override them."""
    words = ["--enforce-eager", "--enable-prompt-tokens-details"]
    if not last_flag(deployment.flags, "--max-model-len"):
        words.append(f"--max-model-len={deployment.length_that_fits(vllm)}")
    if deployment.uses_chat and deployment.chat_template:
        words.append(f"--chat-template={deployment.chat_template}")
    if tokenizer is None:
        words.append("--skip-tokenizer-init")
    elif tokenizer.trust_remote_code:
        words.append("--trust-remote-code")
    return words


def deployment_arguments(deployment: Deployment, folder: Path) -> list[str]:
    """Return the serve arguments for the deployment's flags."""
    flags = list(map(with_original_spelling, resolve_draft_model(deployment.flags, local_draft_model)))
    words = [word for flag in flags if not flag.is_false for word in flag.words]
    # Releases differ in what `false` means in a config file, so such flags are passed in a config file.
    if false_flags := [flag for flag in flags if flag.is_false]:
        config = folder / "config.yaml"
        config.write_text("".join(f"{flag.name[2:]}: false\n" for flag in false_flags))
        words += ["--config", str(config)]
    return words


def controlled_arguments(deployment: Deployment, port: int) -> list[str]:
    """Return the serve arguments that kvconform controls, such as the address. They come last."""
    return [
        *("--served-model-name", deployment.profile.name, WEIGHTLESS_ALIAS),
        *(f"--host={LOOPBACK}", f"--port={port}", ONE_PROCESS),
        *([f"{RANKS_FLAG}={deployment.dp}", "--api-server-count=1"] if deployment.dp > 1 else []),
    ]
