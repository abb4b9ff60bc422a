"""Rebuilds the Qwen3 tokenizer from the vocabulary that its makers ship in the package `dashscope`."""

import importlib.util
from pathlib import Path

from kvconform.errors import InputError
from kvconform.support.documents import json_text
from kvconform.support.files import file_sha256

_RANKS_SHA256 = "b2b1b8dfb5cc5f024bafc373121c6aba3f66f9a5a0269e243470a1de16a33186"
_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPECIAL = (
    "<|endoftext|> <|im_start|> <|im_end|> <|object_ref_start|> <|object_ref_end|> <|box_start|> <|box_end|> "
    "<|quad_start|> <|quad_end|> <|vision_start|> <|vision_end|> <|vision_pad|> <|image_pad|> <|video_pad|>"
)
_ADDED = (
    "<tool_call> </tool_call> <|fim_prefix|> <|fim_middle|> <|fim_suffix|> <|fim_pad|> <|repo_name|> "
    "<|file_sep|> <tool_response> </tool_response> <think> </think>"
)


def ranks_file() -> Path | None:
    """Return dashscope's tiktoken vocabulary file, or None unless the `offline` extra is installed.

    The package is only located, never imported.
    """
    package = importlib.util.find_spec("dashscope")
    if not (package and package.origin and importlib.util.find_spec("tiktoken")):
        return None
    return Path(package.origin).parent / "resources" / "qwen.tiktoken"


def rebuild(ranks: Path, folder: Path) -> None:
    """Write the Qwen3 tokenizer's files into `folder`, from the tiktoken vocabulary file `ranks`."""
    if file_sha256(ranks) != _RANKS_SHA256:
        raise InputError(
            f"{ranks}: not the Qwen vocabulary (SHA-256 {_RANKS_SHA256}). Install dashscope 2.0.2."
        )
    from tokenizers import AddedToken, normalizers
    from transformers.convert_slow_tokenizer import TikTokenConverter

    tokenizer = TikTokenConverter(
        str(ranks), pattern=_SPLIT, extra_special_tokens=_SPECIAL.split()
    ).converted()
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in _ADDED.split()])
    tokenizer.save(str(folder / "tokenizer.json"))
    # The config is written directly, because older vLLM releases cannot read what a new transformers saves.
    config = {
        "tokenizer_class": "Qwen2Tokenizer",  # Their image processors accept no other class.
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "model_max_length": 131072,
        "clean_up_tokenization_spaces": False,
    }
    (folder / "tokenizer_config.json").write_text(json_text(config))
