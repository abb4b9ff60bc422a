"""What a vLLM server says of itself as it starts."""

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
    tokens: int
    """Of one engine's cache."""
    gib: float | None = None
    """For KV, on the GPU that has least."""
    blocks: int | None = None
    block_size: int | None = None
    max_model_len: int | None = None
    version: str | None = None
    flags: tuple[Flag, ...] = ()
    unread_flags: tuple[str, ...] = ()
    is_extended: bool = False
    """`gib` is the size to which vLLM fitted its extensible KV cache after the warm-up."""
    has_all_flags: bool = False
    lmcache: Variables = ()


def is_startup_log(text: str) -> bool:
    return bool(_LINES["version"].search(text) or _LINES["arguments"].search(text))


def read_startup_log(path: Path) -> LoggedCacheSize:
    """Of the last start that got as far as its cache."""
    said: dict[str, str] = {}
    sizes: list[float] = []
    extended: list[float] = []
    last, has_restarted = None, False
    lmcache = ""
    with open_text(path, errors="replace") as file:
        for line in bounded_lines(file, path):
            said |= (
                new := {name: found[1] for name, pattern in _LINES.items() if (found := pattern.search(line))}
            )
            sizes = [] if "version" in new else [*sizes, float(new["gib"])] if "gib" in new else sizes
            if "version" in new:
                has_restarted = True
            if "tokens" in new:
                last = dict(said), min(sizes, default=None)
                extended, has_restarted = [] if has_restarted else extended, False
            if "extended" in new and not has_restarted:
                extended.append(float(new["extended"]))
            lmcache = new.get("lmcache", lmcache)  # it starts after the cache has its size
    if not last:
        raise InputError(
            f"{path}: it has no line with 'KV cache size: N tokens'. Give vLLM's log from its start, "
            "at the level INFO."
        )
    said, gib = last
    arguments = flags_in_arguments(said.get("arguments", ""), path)
    flags, unread = arguments or flags_in_engine_config(said.get("config", ""), path)
    return LoggedCacheSize(
        tokens=int(said["tokens"].replace(",", "")),
        gib=min(extended, default=gib),
        is_extended=bool(extended),
        max_model_len=int(said["length"]) if "length" in said else None,
        version=said.get("version"),
        flags=flags,
        unread_flags=unread,
        has_all_flags=arguments is not None,
        lmcache=lmcache_settings(lmcache),
    )
