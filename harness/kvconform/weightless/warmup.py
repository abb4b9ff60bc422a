"""Does a server's startup work once in the parent process, so that each forked server starts faster.

None of this changes a result. It relies on names that differ between releases. If a name is missing, the
server does that work itself.
"""

import copy
import functools
import importlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

from . import releases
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
RENDERERS = 2
_spare_copies: dict[int, list[Any]] = {}


def import_vllm() -> None:
    """Import the vLLM modules that a server needs, and ignore any that fail.

    A module that fails here is either not in this release, or fails again in the server, which records the
    error.
    """
    for name in _MODULES:
        with suppress(Exception):
            importlib.import_module(name)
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
        _copy_ahead(tokenizer.backend_tokenizer)
        _list_vocabulary_ahead(tokenizer)
        for name in ("_vocab", "_merges"):
            if table := vars(tokenizer).get(name):
                _share_between_copies(table)
        _find_template_ahead(tokenizer, trust_remote_code)


def _find_template_ahead(tokenizer: Any, trust_remote_code: bool) -> None:
    """Look up the processor's chat template now, so that vLLM caches the result.

    The server would otherwise load the tokenizer again, only to find that it is not a processor.
    """
    find_template = importlib.import_module("vllm.renderers.hf")._try_get_processor_chat_template
    revisions = releases.empty_revision_arguments(find_template)
    with mock.patch("transformers.AutoTokenizer.from_pretrained", return_value=tokenizer):
        find_template(tokenizer, trust_remote_code=trust_remote_code, **revisions)


def _copy_ahead(backend: Any) -> None:
    """Prepare deep copies of the tokenizer, because each takes a second and a fork inherits them for free."""
    _spare_copies[id(backend)] = [copy.deepcopy(backend) for _ in range(RENDERERS + 1)]
    vars(copy)["_deepcopy_dispatch"][type(backend)] = _spare_or_new_copy


def _spare_or_new_copy(backend: Any, memo: object) -> Any:
    spares = _spare_copies.get(id(backend))
    return spares.pop() if spares else copy.copy(backend)


def _share_between_copies(table: Any) -> None:
    """Make deep copies of the tokenizer share `table`.

    Many tokenizers keep the tables that they were built from, which never change and are slow to copy.
    """
    copiers = vars(copy)["_deepcopy_dispatch"]
    original_copier = copiers[type(table)]
    copiers[type(table)] = lambda value, memo: value if value is table else original_copier(value, memo)


def _list_vocabulary_ahead(tokenizer: Any) -> None:
    """Cache the vocabulary, which vLLM lists for each copy of the tokenizer only to find the largest id."""
    backend, vocabulary = tokenizer.backend_tokenizer, tokenizer.get_vocab()
    same_backends = [backend, *_spare_copies[id(backend)]]
    owner: Any = next(kind for kind in type(tokenizer).__mro__[1:] if "get_vocab" in vars(kind))
    original_get_vocab = owner.get_vocab

    def get_vocab(self: Any) -> Any:
        is_cached = any(self.backend_tokenizer is known for known in same_backends)
        return vocabulary if is_cached else original_get_vocab(self)

    owner.get_vocab = get_vocab
