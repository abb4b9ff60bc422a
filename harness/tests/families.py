"""Tokenizers of the model families on which exact prompts are tested, built from their makers' files."""

import importlib.util
import json
import shutil
from pathlib import Path

from kvconform.support.directories import build_once, cache_dir

NAMES = ("qwen3", "llama3", "mistral", "gpt2", "smollm2")


def _package_file(package, name):
    return Path(importlib.util.find_spec(package).origin).parent / name


def _llama3(folder):
    from tokenizers import processors
    from transformers.convert_slow_tokenizer import TikTokenConverter

    bos, eos = "<|begin_of_text|>", "<|end_of_text|>"
    ranks = _package_file("llama_models", "llama3/tokenizer.model")
    tokenizer = TikTokenConverter(str(ranks), extra_special_tokens=[bos, eos]).converted()
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, 128000)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": bos, "eos_token": eos}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _mistral(folder):
    shutil.copy(_package_file("mistral_common", "data/tokenizer.model.v1"), folder / "tokenizer.model")
    config = {
        "tokenizer_class": "LlamaTokenizer",
        "add_bos_token": True,
        "bos_token": "<s>",
        "eos_token": "</s>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def source(name):
    """Return the name or folder to give to kvconform as this family's tokenizer."""
    if build := {"llama3": _llama3, "mistral": _mistral}.get(name):
        return str(build_once(cache_dir("test-tokenizers", name), build))
    return {"qwen3": "qwen30", "gpt2": "openai-community/gpt2", "smollm2": "smollm2"}[name]
