"""Flags, settings and a server's words as they may be stored: free text only where it is known to be safe."""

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
from kvconform.support.secrets import without_secrets

MASK = "[masked]"
# Flags, settings and JSON keys whose value is one of vLLM's own words.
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
FIGURE = re.compile(r"-?\d{1,18}(\.\d{1,18})?(e[+-]?\d{1,3}|[kmgKMG])?|[Tt]rue|[Ff]alse|None|null|auto")
# Under these names even a figure may be private.
_PRIVATE_NAME = re.compile(r"(^|_)(keys?|token|secret|password|passwd|pin|credentials?|id|account)$", re.I)
_PLACE_OR_TOKENS = re.compile(r"""[^\s'"(]*[/\\@][^\s'",)]+|\b\d+(\.\d+){3}\b(:\d+)?|\[(\d+, ){3,}[^]]*]?""")
_LONGEST_QUOTE = 300


def masked(name: str, value: Any, choices: Collection[str] = ()) -> Any:
    """`choices` are more words that the engine has named as its own."""
    if isinstance(value, dict):
        return {key if WORD.fullmatch(key) else MASK: masked(key, item) for key, item in value.items()}
    if isinstance(value, list):
        return [masked(name, item) for item in value]
    if value is None or isinstance(value, bool):
        return value
    return value if _is_safe(name, str(value), choices) else MASK


def masked_settings(settings: Mapping[str, Scalar], choices: Collection[str] = ()) -> dict[str, Scalar]:
    return {name: masked(name, value, choices) for name, value in settings.items()}


def masked_variables(variables: Variables) -> dict[str, str]:
    return {name: masked(name.partition("_")[2].lower(), value) for name, value in variables}


def _is_safe(name: str, text: str, choices: Collection[str]) -> bool:
    key = name.rpartition(".")[2].lstrip("-").replace("-", "_")
    if _PRIVATE_NAME.search(key) or without_secrets(text) != text:
        return False
    return bool(FIGURE.fullmatch(text) or text in choices or (key in _CHOICE_NAMES and WORD.fullmatch(text)))


def masked_flag(flag: Flag) -> Flag:
    def masked_text(text: str) -> str:
        document = _parsed(text)
        is_json = isinstance(document, dict | list)
        return compact_json(masked(flag.name, document)) if is_json else masked(flag.name, text)

    return replace(flag, values=tuple(map(masked_text, flag.values)))


def is_shareable(flag: Flag) -> bool:
    return MASK not in "".join(masked_flag(flag).values)


def short_hash(text: str) -> str:
    """Return enough of a hash to tell that a value changed, and too little to confirm a guess at it."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:4]


def flag_hashes(flags: Iterable[Flag]) -> dict[str, str]:
    """Return a short hash for each setting among these flags that could affect the cache."""
    texts: dict[str, str] = {}
    for flag in flags:
        if not cannot_affect_the_cache(flag.setting):
            own = flag.hash_of_blanked or short_hash(" ".join(flag.words))
            texts[flag.setting] = texts.get(flag.setting, "") + own
    return {setting: short_hash(text) for setting, text in texts.items()}


def quoted(words: str, flags: Iterable[Flag]) -> str:
    """What a server said of itself, without whatever it repeats of these flags that may not be stored."""
    private = {
        text for flag in flags for value in flag.values for text in _private(flag.name, _parsed(value))
    }
    for text in sorted(filter(None, private), key=len, reverse=True):
        words = re.sub(rf"(?<!\w){re.escape(text)}(?!\w)", MASK, words)
    words = _PLACE_OR_TOKENS.sub(MASK, without_secrets(words.partition("\n")[0][: 10 * _LONGEST_QUOTE]))
    return words if len(words) <= _LONGEST_QUOTE else f"{words[:_LONGEST_QUOTE].rpartition(' ')[0]} ..."


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        if isinstance(document := json.loads(text), dict | list):
            return document
    return text


def _private(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from () if WORD.fullmatch(key) else [key]
            yield from _private(key, item)
    elif isinstance(value, list):
        for item in value:
            yield from _private(name, item)
    elif masked(name, value) == MASK:
        yield str(value)
