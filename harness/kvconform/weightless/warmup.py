"""Does a server's startup work once in the parent process, so that each forked server starts faster.

None of this changes a result. It relies on names that differ between releases. If a name is missing, the
server does that work itself.
"""

import functools
import importlib
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

from . import releases, tokenizer_copies
from .hooks import hook, require

_MODULES = (
    "vllm.entrypoints.cli.main",
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.entrypoints.cli.collect_env",
    "vllm.entrypoints.cli.launch",
    "vllm.entrypoints.cli.openai",
    "vllm.entrypoints.cli.run_batch",
    "vllm.entrypoints.cli.serve",
    "vllm.entrypoints.anthropic.api_router",
    "vllm.entrypoints.openai.responses.api_router",
    "vllm.v1.engine.async_llm",
    "vllm.v1.engine.core",
    "vllm.v1.executor.uniproc_executor",
    "vllm.model_executor.model_loader.utils",
    "vllm.v1.attention.backends.triton_attn",
    "vllm.v1.worker.gpu.attn_utils",
    f"{__package__}.worker",
)
# An API server imports these only as it starts. A simulator never does.
_API_SERVER_MODULES = (
    "anyio._backends._asyncio",
    "model_hosting_container_standards.sagemaker",
    "uvicorn.protocols.http.auto",
    "uvicorn.protocols.websockets.auto",
    "vllm.entrypoints.generate.generative_scoring.api_router",
    "vllm.entrypoints.generate.structured_decisions.api_router",
    "vllm.entrypoints.launchers.run_batch",
    "vllm.entrypoints.openai.chat_completion.api_router",
    "vllm.entrypoints.openai.completion.api_router",
    "vllm.entrypoints.openai.run_batch",
    "vllm.entrypoints.rl.online.api_router",
    "vllm.entrypoints.scale_out.derender.api_router",
    "vllm.entrypoints.scale_out.render.api_router",
    "vllm.entrypoints.scale_out.token_in_token_out.api_router",
    "vllm.entrypoints.serve.tokenize.api_router",
)


def _import_all(names: Iterable[str]) -> None:
    """Import the modules, and ignore any that fail.

    A module that fails here is either not in this release, or fails again in the server, which records the
    error.
    """
    for name in names:
        with suppress(Exception):
            importlib.import_module(name)


@functools.cache
def import_api_server() -> None:
    _import_all(_API_SERVER_MODULES)


def import_vllm() -> None:
    """Import the vLLM modules that every engine needs."""
    _import_all(_MODULES)
    with suppress(Exception):
        from vllm.model_executor.layers.quantization import get_quantization_config

        # This imports every quantization method, as each server does at startup.
        get_quantization_config("fp8")
    # vLLM inspects each architecture in a subprocess, only to keep CUDA out of the main process.
    with hook("models are inspected in process"):
        registry = importlib.import_module("vllm.model_executor.models.registry")
        require(registry, "_run_in_subprocess")
        vars(registry)["_run_in_subprocess"] = lambda function: function()


@functools.cache
def load_model_files(folder: str, trust_remote_code: bool) -> None:
    """Import the model's classes and load its tokenizer, so that forked servers inherit both."""
    with suppress(Exception):  # This only imports modules ahead of time.
        from vllm.model_executor.models.registry import ModelRegistry

        for architecture in json.loads(Path(folder, "config.json").read_text())["architectures"]:
            ModelRegistry.models[architecture].load_model_cls()
    if not (releases.has("tokenizer registry") and any(Path(folder).glob("tokenizer*"))):
        return
    with hook("the tokenizer is loaded ahead"):
        from vllm.tokenizers.registry import cached_get_tokenizer

        # These arguments must match the server's exactly, because they are the cache key.
        tokenizer = cached_get_tokenizer(
            folder,
            runner_type="generate",
            tokenizer_mode="auto",
            revision=None,
            trust_remote_code=trust_remote_code,
        )
        tokenizer_copies.share_vocabulary(tokenizer)
        _find_template_ahead(tokenizer, trust_remote_code)


def _find_template_ahead(tokenizer: Any, trust_remote_code: bool) -> None:
    """Look up the processor's chat template now, so that vLLM caches the result.

    The server would otherwise load the tokenizer again, only to find that it is not a processor.
    """
    find_template = importlib.import_module("vllm.renderers.hf")._try_get_processor_chat_template
    revisions = releases.empty_revision_arguments(find_template)
    with mock.patch("transformers.AutoTokenizer.from_pretrained", return_value=tokenizer):
        find_template(tokenizer, trust_remote_code=trust_remote_code, **revisions)
