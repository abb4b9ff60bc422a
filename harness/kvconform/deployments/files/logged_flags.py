"""Parsing of the flags and LMCache settings that a vLLM server logs as Python values when it starts."""

import ast
import re
from contextlib import suppress
from pathlib import Path

from kvconform.flags.parsing import Flag, parse_serve_config
from kvconform.flags.variables import Variables, as_variables, lmcache_variables

_LONGEST_LINE = 2**16
_ENUM_MEMBER = re.compile(r"<\w+\.\w+: ([^<>]{1,80})>")
# vLLM prints these objects with every field, and only some of those are the user's to set.
_FIELDS = {
    "KVTransferConfig": (
        "kv_connector kv_role kv_connector_extra_config kv_connector_module_path kv_load_failure_policy"
    ),
    "KVEventsConfig": "enable_kv_cache_events",
}
_NOT_NEEDED = ("config", "structured_outputs_config")  # The flags of a --config file are logged one by one.
# The engine's config line has these settings. Each is paired with its default, which needs no flag.
_ENGINE_DEFAULTS = {
    "model": None,
    "max_seq_len": None,
    "speculative_config": "None",
    "tensor_parallel_size": "1",
    "pipeline_parallel_size": "1",
    "data_parallel_size": "1",
    "decode_context_parallel_size": "1",
    "kv_cache_dtype": "auto",
    "enable_prefix_caching": "True",
}
_LMCACHE_SETTINGS = """
chunk_size local_cpu max_local_cpu_size max_local_disk_size cache_policy save_unfull_chunk save_decode_cache
"""
_UNSUPPORTED_LMCACHE_FEATURES = ("remote_url", "enable_p2p", "enable_pd", "enable_blending")

LoggedFlags = tuple[tuple[Flag, ...], tuple[str, ...]]
"""The flags that were read from a log, and the names of the flags whose values could not be read."""


def flags_in_arguments(logged_text: str, path: Path) -> LoggedFlags | None:
    """Return the flags in vLLM's `non-default args` log line, or None if it is missing or truncated."""
    if (nodes := _parse_dict(logged_text)) is None:
        return None
    values = {}
    unread = []
    for name, node in nodes.items():
        try:
            values["model" if name == "model_tag" else name] = _evaluate(node)
        except (ValueError, TypeError):
            unread.append(name)
    flags = parse_serve_config(
        {name: value for name, value in values.items() if name not in _NOT_NEEDED}, path
    )
    return flags, tuple(f"--{name.replace('_', '-')}" for name in unread if name not in _NOT_NEEDED)


def flags_in_engine_config(logged_text: str, path: Path) -> LoggedFlags:
    """Return the flags in vLLM's `Initializing a V1 LLM engine` log line, which has only some of them.

    An engine that is embedded in another program logs no other line with flags.
    """
    found = {name: re.search(rf"(?:^| ){name}='?([^,']+)", logged_text) for name in _ENGINE_DEFAULTS}
    values = {name: match[1] for name, match in found.items() if match and match[1] != _ENGINE_DEFAULTS[name]}
    unread = ("--speculative-config",) if values.pop("speculative_config", None) else ()
    length = values.pop("max_seq_len", None)
    caching = values.pop("enable_prefix_caching", None)
    flags = parse_serve_config(values | {"max_model_len": length}, path)
    if caching == "False":
        flags += (Flag("--no-enable-prefix-caching"),)
    return flags, unread


def lmcache_settings(logged_text: str) -> Variables:
    """Return the settings in LMCache's logged config as the equivalent LMCACHE_* variables."""
    settings = {}
    for name, node in (_parse_dict(logged_text) or {}).items():
        with suppress(ValueError, TypeError):
            value = ast.literal_eval(node)
            if name in _LMCACHE_SETTINGS.split() and re.fullmatch(r"[\w.]{1,32}", str(value)):
                settings[name] = value
            elif name in _UNSUPPORTED_LMCACHE_FEATURES and value:
                settings[name] = 1
    return as_variables(lmcache_variables(settings))


def _parse_dict(logged_text: str) -> dict[str, ast.expr] | None:
    """Parse a logged Python dict into the syntax node of each value, or return None if it is not a dict."""
    try:
        node = ast.parse(_ENUM_MEMBER.sub(r"\1", logged_text[:_LONGEST_LINE]), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    if not isinstance(node, ast.Dict):
        return None
    pairs = zip(node.keys, node.values, strict=True)
    return {str(key.value): value for key, value in pairs if isinstance(key, ast.Constant)}


def _evaluate(node: ast.expr) -> object:
    """Return the value of a Python literal, or the user's fields of a config object that vLLM logged."""
    if isinstance(node, ast.Call) and (fields := _FIELDS.get(ast.unparse(node.func))):
        keywords = {
            keyword.arg: ast.literal_eval(keyword.value)
            for keyword in node.keywords
            if keyword.arg in fields.split()
        }
        return {name: value for name, value in keywords.items() if value}
    return ast.literal_eval(node)
