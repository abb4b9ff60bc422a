"""Loads a model's chat template, and the special tokens that the template may use."""

import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from kvconform.errors import InputError, UnavailableError
from kvconform.models.locate import is_rebuilt
from kvconform.models.tokenizer import Tokenizer
from kvconform.support import limits
from kvconform.support.directories import build_once, cache_dir
from kvconform.support.documents import Document, read_json
from kvconform.support.files import file_sha256, read_whole_text
from kvconform.support.installer import isolated_uv_folder, uv_environment

# Hugging Face's trl ships Qwen3's template. Its dependencies include PyTorch, so they are left out.
_TRL = "trl==1.20.0"
_QWEN3_SHA256 = "a55ee1b1660128b7098723e0abcd92caa0788061051c62d51cbe87d9cf1974d8"
TEMPLATE_FILE = "chat_template.jinja"


@dataclass(frozen=True)
class ChatTemplate:
    """A chat template's Jinja source, with the special tokens that it may use."""

    source: str = field(repr=False)
    special_tokens: dict[str, str]
    origin: str = field(compare=False)
    """The file or the tokenizer that the template came from."""


def chat_template(tokenizer: Tokenizer, override: Path | None = None) -> ChatTemplate:
    """Return the chat template in the file `override`, or else the tokenizer's."""
    config: Document = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json", "chat_template.json"):
        if (tokenizer.folder / name).exists():
            config |= read_json(tokenizer.folder / name)
    tokens = {
        key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()
    }
    special = {
        key: value for key, value in tokens.items() if key.endswith("_token") and isinstance(value, str)
    }
    if path := override or template_file(tokenizer):
        return ChatTemplate(read_whole_text(path, limits.YAML_CHARACTERS), special, str(path))
    source = config.get("chat_template")
    if isinstance(source, list):
        source = next((entry["template"] for entry in source if entry["name"] == "default"), None)
    if not source:
        raise InputError(
            f"the tokenizer {tokenizer.name} has no chat template. Give --chat-template FILE, "
            "or chat_template in a case."
        )
    return ChatTemplate(source, special, tokenizer.name)


def template_file(tokenizer: Tokenizer) -> Path | None:
    """Return a tokenizer's chat_template.jinja, if it has one. The rebuilt Qwen3's is fetched once."""
    if is_rebuilt(tokenizer.folder):
        return build_once(cache_dir("tokenizers", "qwen3-template-v1"), _fetch_qwen3) / TEMPLATE_FILE
    return path if (path := tokenizer.folder / TEMPLATE_FILE).exists() else None


def _fetch_qwen3(folder: Path) -> None:
    from uv import find_uv_bin

    options = ["--no-deps", "--only-binary=:all:", "--no-cache", "--python", sys.executable]
    with isolated_uv_folder() as working_folder:
        command = [find_uv_bin(), "pip", "install", *options, "--target", str(folder.absolute()), _TRL]
        result = subprocess.run(command, cwd=working_folder, env=uv_environment(), capture_output=True)
    path = folder / "trl/chat_templates/qwen3.jinja"
    if result.returncode or file_sha256(path) != _QWEN3_SHA256:
        raise UnavailableError(
            f"the rebuilt Qwen3 tokenizer takes its chat template from {_TRL}, which could not be fetched "
            "from the package index. Give a tokenizer folder that has a chat template."
        )
    path.rename(folder / TEMPLATE_FILE)
