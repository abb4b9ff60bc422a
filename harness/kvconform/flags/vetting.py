"""The rules for which values in a deployment file are safe to pass on to vLLM.

vLLM imports modules and opens files that its settings name, and a deployment file may come from any pull
request. So a value is passed on only if it is known to name neither.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from kvconform.flags.masking import NUMBER_OR_CONSTANT, WORD
from kvconform.flags.parsing import SPECULATION_FLAG, Flag

# A setting whose name ends in one of these words chooses among implementations that are built into vLLM.
_CHOICE = re.compile(
    r"(^|_)(act|algo|algorithm|architectures|backends?|connector|convert|device|dtype|effort|format|impl|layers"
    r"|layout|level|locality|medium|method|mode|parser|policy|quantization|role|runner|serde|spec_name|strategy|task|types?"
    r"|lora_target_modules|generation_config|offload_params)$"
)
_TEMPLATE_INPUTS = ("default_chat_template_kwargs", "reasoning_effort_map")
_PLAIN_TEXT = ("reasoning_start_str", "reasoning_end_str")
_REPLACED_BY_KVCONFORM = ("disk_path", "engine_id", "lmcache_local_disk", "root_dir")
_LMCACHE_CONNECTOR = re.compile(r"lmcache\.integration\.vllm\.\w+")
_KEY = re.compile(r"[\w.+-]{1,64}")
_WITHHELD = object()

Keys = tuple[str, ...]
"""The path to a value: the name of a flag, followed by the JSON keys that lead to the value."""


@dataclass(frozen=True)
class VettedFlag:
    """A `VettedFlag` is the safe part of a flag, with the names of the settings that were withheld."""

    flag: Flag | None
    """The part of the flag that may be passed on, or None if the whole flag is withheld."""
    withheld: tuple[str, ...] = ()
    """The settings that were removed, written as --flag or --flag.key."""
    needs_choices: bool = False
    """True if the value is a single word that is safe only if vLLM's parser lists choices for the flag."""


def vet_flag(flag: Flag) -> VettedFlag:
    """Remove from a flag each value that could name code or a file."""
    keys = tuple(flag.name.split("."))
    documents = [_parse_if_json(value) for value in flag.values]
    if len(documents) == 1 and isinstance(documents[0], dict):
        document, withheld = vet_document(keys, documents[0])
        return VettedFlag(replace(flag, values=(json.dumps(document),)), withheld)
    if _remove_unsafe(keys, documents, []) == documents:
        return VettedFlag(flag)
    is_one_word = len(flag.values) == 1 and WORD.fullmatch(flag.values[0])
    if is_one_word and len(keys) == 1 and flag.name.startswith("--"):
        return VettedFlag(flag, needs_choices=True)
    return VettedFlag(None, (_display_name(keys),))


def vet_document(keys: Keys, document: dict[str, Any]) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Return a JSON object without its unsafe values, and the names of the settings that were removed."""
    withheld: list[str] = []
    return _remove_unsafe(keys, document, withheld), tuple(dict.fromkeys(withheld))


def is_safe_variable(name: str, value: str) -> bool:
    return _is_safe((name,), value)


def _parse_if_json(text: str) -> Any:
    """Return the JSON object or list that the text holds, or else the text itself."""
    with suppress(ValueError, RecursionError):
        if isinstance(document := json.loads(text), dict | list):
            return document
    return text


def _remove_unsafe(keys: Keys, value: Any, withheld: list[str]) -> Any:
    """Return a JSON value without its unsafe parts, or `_WITHHELD` if the whole value is unsafe.

    The name of each key that is removed is added to `withheld`.
    """
    if isinstance(value, dict):
        items = {
            key: _remove_unsafe((*keys, key), item, withheld) if _KEY.fullmatch(key) else _WITHHELD
            for key, item in value.items()
        }
        withheld += [_display_name((*keys, key)) for key, item in items.items() if item is _WITHHELD]
        return {key: item for key, item in items.items() if item is not _WITHHELD}
    if isinstance(value, list):
        kept = [_remove_unsafe(keys, item, withheld) for item in value]
        return _WITHHELD if any(item is _WITHHELD for item in kept) else kept
    return value if not isinstance(value, str) or _is_safe(keys, value) else _WITHHELD


def _is_safe(keys: Keys, text: str) -> bool:
    """Return whether the text at the path `keys` is known to name neither code nor a file."""
    flag, name = (key.lstrip("-").rstrip("+").replace("-", "_").lower() for key in (keys[0], keys[-1]))
    if not text or NUMBER_OR_CONSTANT.fullmatch(text):
        return True
    if flag in _TEMPLATE_INPUTS:
        return len(keys) > 1 and name != "chat_template" and not text.startswith("-")
    if name == "spec_model" or keys == (SPECULATION_FLAG, "model"):
        # kvconform replaces a name with a slash by a folder with the draft model's config.json, or fails.
        return bool(WORD.fullmatch(text)) or ("/" in text and not text.startswith("-"))
    if name == "kv_connector_module_path":
        return bool(_LMCACHE_CONNECTOR.fullmatch(text))
    if name in _REPLACED_BY_KVCONFORM:
        return flag in ("kv_transfer_config", name)
    if name in _PLAIN_TEXT:
        return not text.startswith("-")
    return bool(_CHOICE.search(name) and WORD.fullmatch(text))


def _display_name(keys: Keys) -> str:
    """Return a path as --flag.key for a message, without any key that is not a plain word.

    Such a key may be private.
    """
    return ".".join([keys[0], *(key for key in keys[1:] if WORD.fullmatch(key.lstrip("_")))])
