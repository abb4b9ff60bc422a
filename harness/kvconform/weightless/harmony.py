"""Keeps gpt-oss from downloading its chat vocabulary at start. Completions do not use it."""

import os
from importlib.util import find_spec
from typing import Any

from .hooks import hook, require


class _NoVocabulary:
    def stop_tokens_for_assistant_actions(self) -> list[int]:
        return []

    def __getattr__(self, name: str) -> Any:
        raise RuntimeError(
            "a weightless server downloads nothing. Set TIKTOKEN_ENCODINGS_BASE for gpt-oss's chat."
        )


def stay_offline() -> None:
    """Call this before vLLM is imported."""
    if find_spec("openai_harmony") and not os.environ.get("TIKTOKEN_ENCODINGS_BASE"):
        with hook("no download for gpt-oss"):
            import openai_harmony

            require(openai_harmony, "load_harmony_encoding")
            openai_harmony.load_harmony_encoding = lambda _: _NoVocabulary()
