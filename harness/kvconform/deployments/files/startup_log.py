"""The reader for a vLLM server's start-up log, which gives its KV cache size, version and flags."""

import re
from dataclasses import dataclass
from pathlib import Path

from kvconform.deployments.files.logged_flags import (
    flags_in_arguments,
    flags_in_engine_config,
    lmcache_settings,
)
from kvconform.errors import InputError
from kvconform.flags.parsing import Flag
from kvconform.flags.variables import Variables
from kvconform.support.files import bounded_lines, open_text

_LINES = {
    "version": re.compile(r"Initializing a V1 LLM engine \(v([\w.+]+)\)"),
    "arguments": re.compile(r"non-default args: (\{.*\})"),
    "config": re.compile(r"Initializing a V1 LLM engine .* with config: (.*)"),
    "lmcache": re.compile(r"Creating LMCacheEngine with config: (\{.*\})"),
    "length": re.compile(r"Using max model len (\d{1,9})"),
    "gib": re.compile(r"Available KV cache memory: (\d{1,6}\.\d+) GiB"),
    "extended": re.compile(r"Extended KV cache to \d+ blocks \((\d{1,6}\.\d+) GiB\)"),
    "tokens": re.compile(r"KV cache size: (\d[\d,]{0,15}) tokens"),
}


@dataclass(frozen=True)
class LoggedCacheSize:
    """A `LoggedCacheSize` is the KV cache size that a vLLM server reported, with its version and flags."""

    tokens: int
    """The capacity of one engine's KV cache."""
    gib: float | None = None
    """The memory for the KV cache, on the GPU that has the least."""
    blocks: int | None = None
    block_size: int | None = None
    max_model_len: int | None = None
    version: str | None = None
    flags: tuple[Flag, ...] = ()
    unread_flags: tuple[str, ...] = ()
    """The names of the flags whose logged values could not be parsed."""
    is_extended: bool = False
    """True if `gib` is the size to which vLLM fitted its extensible KV cache after the warm-up."""
    has_all_flags: bool = False
    """True if `flags` come from the `non-default args` line, and not from the engine's shorter config line.
    """
    lmcache: Variables = ()


def is_startup_log(text: str) -> bool:
    return bool(_LINES["version"].search(text) or _LINES["arguments"].search(text))


def read_startup_log(path: Path) -> LoggedCacheSize:
    """Read a vLLM log, and describe the last server start in it that got as far as sizing its KV cache."""
    latest: dict[str, str] = {}
    available_gib: list[float] = []
    extended_gib: list[float] = []
    last_start = None
    has_restarted = False
    lmcache = ""
    with open_text(path, errors="replace") as file:
        for line in bounded_lines(file, path):
            matches = {name: found[1] for name, pattern in _LINES.items() if (found := pattern.search(line))}
            latest |= matches
            if "version" in matches:
                available_gib = []
                has_restarted = True
            elif "gib" in matches:
                available_gib.append(float(matches["gib"]))
            if "tokens" in matches:
                last_start = dict(latest), min(available_gib, default=None)
                if has_restarted:
                    extended_gib = []
                has_restarted = False
            if "extended" in matches and not has_restarted:
                extended_gib.append(float(matches["extended"]))
            # LMCache starts after the KV cache has been sized, so its line is not part of `last_start`.
            lmcache = matches.get("lmcache", lmcache)
    if not last_start:
        raise InputError(
            f"{path}: the log has no line with 'KV cache size: N tokens'. Give vLLM's log from the server's "
            "start, at the INFO level."
        )
    logged, gib = last_start
    arguments = flags_in_arguments(logged.get("arguments", ""), path)
    flags, unread = arguments or flags_in_engine_config(logged.get("config", ""), path)
    return LoggedCacheSize(
        tokens=int(logged["tokens"].replace(",", "")),
        gib=min(extended_gib, default=gib),
        is_extended=bool(extended_gib),
        max_model_len=int(logged["length"]) if "length" in logged else None,
        version=logged.get("version"),
        flags=flags,
        unread_flags=unread,
        has_all_flags=arguments is not None,
        lmcache=lmcache_settings(lmcache),
    )
