"""Work that each server would do at its start, done once in their parent. None of it changes a result.

It leans on names that differ between releases. Where one is missing, the server does that work itself.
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
    """A module that fails here is either not in this release, or fails again where its error is noted."""
    for name in _MODULES:
        with suppress(Exception):
            importlib.import_module(name)
    with suppress(Exception):
        from vllm.model_executor.layers.quantization import get_quantization_config

        get_quantization_config("fp8")  # imports them all, as each start does to see if one applies
    # vLLM asks a new interpreter about each architecture, to keep CUDA out of its own process.
    with hook("models are inspected in process"):
        registry = importlib.import_module("vllm.model_executor.models.registry")
        require(registry, "_run_in_subprocess")
        vars(registry)["_run_in_subprocess"] = lambda function: function()


@functools.cache
def load_model_files(folder: str, trust_remote_code: bool) -> None:
    with suppress(Exception):  # more imports
        from vllm.model_executor.models.registry import ModelRegistry

        for architecture in json.loads(Path(folder, "config.json").read_text())["architectures"]:
            ModelRegistry.models[architecture].load_model_cls()
    if not (releases.has("tokenizer registry") and any(Path(folder).glob("tokenizer*"))):
        return
    with hook("the tokenizer is loaded ahead"):
        from vllm.tokenizers.registry import cached_get_tokenizer

        # Just as the server will ask, since the arguments are the cache's key.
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
    """vLLM keeps the answer. It would load the tokenizer once more, only to see that it is no processor."""
    find_template = importlib.import_module("vllm.renderers.hf")._try_get_processor_chat_template
    revisions = releases.without_revisions(find_template)
    with mock.patch("transformers.AutoTokenizer.from_pretrained", return_value=tokenizer):
        find_template(tokenizer, trust_remote_code=trust_remote_code, **revisions)


def _copy_ahead(backend: Any) -> None:
    """A deep copy of a tokenizer takes a second, and a fork copies ready ones for nothing."""
    _spare_copies[id(backend)] = [copy.deepcopy(backend) for _ in range(RENDERERS + 1)]
    vars(copy)["_deepcopy_dispatch"][type(backend)] = _spare_or_new_copy


def _spare_or_new_copy(backend: Any, memo: object) -> Any:
    spares = _spare_copies.get(id(backend))
    return spares.pop() if spares else copy.copy(backend)


def _share_between_copies(table: Any) -> None:
    """Many tokenizers keep the tables that they were built from, which never change and copy slowly."""
    copiers = vars(copy)["_deepcopy_dispatch"]
    copy_anew = copiers[type(table)]
    copiers[type(table)] = lambda value, memo: value if value is table else copy_anew(value, memo)


def _list_vocabulary_ahead(tokenizer: Any) -> None:
    """vLLM lists it for each copy, only to find the largest id."""
    backend, vocabulary = tokenizer.backend_tokenizer, tokenizer.get_vocab()
    equal = [backend, *_spare_copies[id(backend)]]
    owner: Any = next(kind for kind in type(tokenizer).__mro__[1:] if "get_vocab" in vars(kind))
    list_anew = owner.get_vocab

    def get_vocab(self: Any) -> Any:
        return vocabulary if any(self.backend_tokenizer is one for one in equal) else list_anew(self)

    owner.get_vocab = get_vocab
