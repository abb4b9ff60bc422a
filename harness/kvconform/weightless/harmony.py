"""Keeps gpt-oss from downloading its chat vocabulary at startup. Completion requests do not use it."""

import os
from importlib.util import find_spec
from typing import Any

from .hooks import hook, require


class _NoVocabulary:
    """A stub for the Harmony encoding, which lets the server start and raises an error if chat uses it."""

    def stop_tokens_for_assistant_actions(self) -> list[int]:
        return []

    def __getattr__(self, name: str) -> Any:
        raise RuntimeError(
            "chat with gpt-oss needs its vocabulary, which a weightless server does not download. "
            "Set TIKTOKEN_ENCODINGS_BASE to a folder that has the vocabulary."
        )


def stay_offline() -> None:
    """Replace the vocabulary with a stub unless a local copy is set. Call this before vLLM is imported."""
    if find_spec("openai_harmony") and not os.environ.get("TIKTOKEN_ENCODINGS_BASE"):
        with hook("no download for gpt-oss"):
            import openai_harmony

            require(openai_harmony, "load_harmony_encoding")
            openai_harmony.load_harmony_encoding = lambda _: _NoVocabulary()
