"""Masking of flags, settings and server messages, so that they can be stored without private values.

Free text is kept only where it is known to be safe.
"""

import hashlib
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from kvconform.flags.parsing import Flag
from kvconform.flags.reserved import cannot_affect_the_cache
from kvconform.flags.variables import Variables
from kvconform.support.documents import Scalar, compact_json
from kvconform.support.secrets import redact_api_key

MASK = "[masked]"
# These flags, settings and JSON keys take a value from a fixed set of words that vLLM defines.
_CHOICES = """
all2all_backend attention_backend backend cache_policy kv_connector
 chat_template_content_format compilation_mode convert
cudagraph_mode device dtype cache_dtype kv_cache_dtype kv_cache_layout kv_offloading_backend kv_role
load_format logprobs_mode mamba_backend mamba_cache_dtype mamba_cache_mode mamba_ssm_cache_dtype method
mm_encoder_tp_mode mm_processor_cache_type model_impl moe_backend performance_mode policy
prefix_caching_hash_algo publisher quantization reasoning_effort reasoning_parser rope_type runner
runner_type scheduling_policy tokenizer_mode tool_call_parser uvicorn_log_level
"""
_CHOICE_NAMES = frozenset(_CHOICES.split())
WORD = re.compile(r"[A-Za-z][\w-]{0,47}")
NUMBER_OR_CONSTANT = re.compile(
    r"-?\d{1,18}(\.\d{1,18})?(e[+-]?\d{1,3}|[kmgKMG])?|[Tt]rue|[Ff]alse|None|null|auto"
)
# Under these names, even a number may be private.
_PRIVATE_NAME = re.compile(r"(^|_)(keys?|token|secret|password|passwd|pin|credentials?|id|account)$", re.I)
_PATH_ADDRESS_OR_TOKEN_IDS = re.compile(
    r"""[^\s'"(]*[/\\@][^\s'",)]+|\b\d+(\.\d+){3}\b(:\d+)?|\[(\d+, ){3,}[^]]*]?"""
)
_MAX_MESSAGE_LENGTH = 300


def mask_value(name: str, value: Any, choices: Collection[str] = ()) -> Any:
    """Return the value of the setting `name`, with each part that may be private replaced by `MASK`.

    `choices` are further words that are safe to keep, because the engine itself defines them.
    """
    if isinstance(value, dict):
        return {key if WORD.fullmatch(key) else MASK: mask_value(key, item) for key, item in value.items()}
    if isinstance(value, list):
        return [mask_value(name, item) for item in value]
    if value is None or isinstance(value, bool):
        return value
    return value if _is_safe(name, str(value), choices) else MASK


def mask_settings(settings: Mapping[str, Scalar], choices: Collection[str] = ()) -> dict[str, Scalar]:
    return {name: mask_value(name, value, choices) for name, value in settings.items()}


def mask_variables(variables: Variables) -> dict[str, str]:
    return {name: mask_value(name.partition("_")[2].lower(), value) for name, value in variables}


def _is_safe(name: str, text: str, choices: Collection[str]) -> bool:
    """Return whether a setting's value may be stored: a number, a boolean or one of vLLM's fixed words."""
    key = name.rpartition(".")[2].lstrip("-").replace("-", "_")
    if _PRIVATE_NAME.search(key) or redact_api_key(text) != text:
        return False
    return bool(
        NUMBER_OR_CONSTANT.fullmatch(text)
        or text in choices
        or (key in _CHOICE_NAMES and WORD.fullmatch(text))
    )


def mask_flag(flag: Flag) -> Flag:
    """Return the flag with each value that may be private masked, including those inside JSON."""

    def mask_text(text: str) -> str:
        document = _parse_if_json(text)
        is_json = isinstance(document, dict | list)
        return compact_json(mask_value(flag.name, document)) if is_json else mask_value(flag.name, text)

    return replace(flag, values=tuple(map(mask_text, flag.values)))


def is_shareable(flag: Flag) -> bool:
    """Return whether a flag can be stored in full, because none of its values needs masking."""
    return MASK not in "".join(mask_flag(flag).values)


def short_hash(text: str) -> str:
    """Return a hash that is long enough to show that a value changed, but too short to confirm a guess."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:4]


def flag_hashes(flags: Iterable[Flag]) -> dict[str, str]:
    """Return a short hash for each setting among these flags that could affect the cache."""
    joined_hashes: dict[str, str] = {}
    for flag in flags:
        if not cannot_affect_the_cache(flag.setting):
            flag_hash = flag.original_hash or short_hash(" ".join(flag.words))
            joined_hashes[flag.setting] = joined_hashes.get(flag.setting, "") + flag_hash
    return {setting: short_hash(joined) for setting, joined in joined_hashes.items()}


def mask_server_message(message: str, flags: Iterable[Flag]) -> str:
    """Return the first line of a server's message, shortened and masked so that it is safe to store.

    The private values of `flags` are masked wherever the message repeats them. So are secrets, paths,
    addresses and lists of token ids.
    """
    private = {
        text
        for flag in flags
        for value in flag.values
        for text in _private_values(flag.name, _parse_if_json(value))
    }
    for text in sorted(filter(None, private), key=len, reverse=True):
        message = re.sub(rf"(?<!\w){re.escape(text)}(?!\w)", MASK, message)
    message = _PATH_ADDRESS_OR_TOKEN_IDS.sub(
        MASK, redact_api_key(message.partition("\n")[0][: 10 * _MAX_MESSAGE_LENGTH])
    )
    return (
        message
        if len(message) <= _MAX_MESSAGE_LENGTH
        else f"{message[:_MAX_MESSAGE_LENGTH].rpartition(' ')[0]} ..."
    )


def _parse_if_json(text: str) -> Any:
    """Return the JSON object or list that the text holds, or else the text itself."""
    with suppress(ValueError, RecursionError):
        if isinstance(document := json.loads(text), dict | list):
            return document
    return text


def _private_values(name: str, value: Any) -> Iterator[str]:
    """Yield the keys and values within a flag's value that must not be stored."""
    if isinstance(value, dict):
        for key, item in value.items():
            if not WORD.fullmatch(key):
                yield key
            yield from _private_values(key, item)
    elif isinstance(value, list):
        for item in value:
            yield from _private_values(name, item)
    elif mask_value(name, value) == MASK:
        yield str(value)
