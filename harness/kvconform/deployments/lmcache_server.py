"""The settings of the user's LMCache server, and of its KV connector, that affect cache hits."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvconform.connectors.lmcache import CHUNK_FLAG
from kvconform.deployments.files.unknowns import require_known
from kvconform.errors import InputError
from kvconform.flags.variables import why_left_out

_SHARE = r"0?\.\d{1,9}|1(\.0+)?"
_VALUE_PATTERNS = {
    CHUNK_FLAG: r"[1-9]\d{0,5}",
    "--eviction-policy": r"\w{1,32}",
    "--eviction-trigger-watermark": _SHARE,
    "--eviction-ratio": _SHARE,
}
_VALUE_DESCRIPTIONS = {
    CHUNK_FLAG: "a whole number from 1 to 999,999",
    "--eviction-policy": "the name of a policy, such as LRU",
    "--eviction-trigger-watermark": "a fraction up to 1, such as 0.8",
    "--eviction-ratio": "a fraction up to 1, such as 0.2",
}
_SWITCHES = ("--separate-object-groups", "--no-separate-object-groups")
_DEFAULT_OPTIONS = ("--eviction-policy=LRU", "--eviction-trigger-watermark=0.8", "--eviction-ratio=0.2")
_SIZE_FLAGS = ("--l1-size-gb", "--l1-size")
# These settings concern the connection to the LMCache server, which kvconform sets up itself.
_CONNECTION_SETTINGS = re.compile(r"autostart|timeout|heartbeat|_ipc|vmm")


@dataclass(frozen=True)
class LmcacheServerSettings:
    """`LmcacheServerSettings` are the parts of an LMCache server's command line that affect hits."""

    gib: float | None = None
    """The capacity of the server's L1 cache, if the command line states it."""
    options: tuple[str, ...] = ()
    """The server's flags for chunks, object groups and eviction, without those that restate a default."""
    uncovered: tuple[str, ...] = ()
    """The features that the command line turns on, but that kvconform cannot run."""


NO_SERVER = LmcacheServerSettings()


def parse_lmcache_server(words: Sequence[str]) -> LmcacheServerSettings:
    """Return the settings on the command line of an LMCache server."""
    flags = dict(_flag_pairs(words))
    size = next((require_known(flags[name], name) for name in _SIZE_FLAGS if name in flags), None)
    if size is not None and not (re.fullmatch(r"\d{1,9}(\.\d+)?", size) and float(size)):
        raise InputError("LMCache's --l1-size-gb is not a number above 0. Give the size in GiB, such as 20.")
    is_enabled = {
        "LMCache's second level": "--l2-adapter" in flags,
        "LMCache's blending": flags.get("--engine-type", "default") != "default",
        "LMCache's sharing between servers": "--p2p-advertise-url" in flags,
    }
    uncovered = tuple(filter(is_enabled.get, is_enabled))
    return LmcacheServerSettings(float(size) if size else None, _non_default_options(flags), uncovered)


def parse_server_args(words: Sequence[object]) -> tuple[str, ...]:
    """Validate a case's `lmcache.args`, and return them as options for the LMCache server."""
    parts = [part for word in words for part in re.split(r"[=\s]+", str(word).strip())]
    flags = dict(_flag_pairs(parts))
    if not (
        flags.keys() <= {*_VALUE_PATTERNS, *_SWITCHES}
        and len(parts) == len(flags) + len(flags.keys() & _VALUE_PATTERNS)
    ):
        raise InputError(
            f"lmcache.args takes only {', '.join(_VALUE_PATTERNS)}, each with a value, and {_SWITCHES[0]}. "
            "Remove any other argument, and give each flag once."
        )
    return _non_default_options(flags)


def _flag_pairs(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each flag on a command line, paired with the word that follows it."""
    for name, value in zip(words, [*words[1:], ""], strict=False):
        if name.startswith("--"):
            yield name.replace("_", "-"), value


def _non_default_options(flags: dict[str, str]) -> tuple[str, ...]:
    """Validate the flags that affect hits, and return those that do not restate a default."""
    for name in flags.keys() & _VALUE_PATTERNS:
        if not re.fullmatch(_VALUE_PATTERNS[name], require_known(flags[name], name)):
            raise InputError(f"LMCache's {name} has an invalid value. It takes {_VALUE_DESCRIPTIONS[name]}.")
    options = [f"{name}={flags[name]}" for name in _VALUE_PATTERNS if name in flags]
    return (
        *(option for option in options if option not in _DEFAULT_OPTIONS),
        *(name for name in flags if name in _SWITCHES),
    )


def is_cache_setting(key: str, value: object) -> bool:
    """Return whether an entry of LMCacheMPConnector's extra config is a plain setting that may be passed on.

    Addresses, secrets, commands and settings of the connection are not passed on.
    """
    if not re.fullmatch(r"lmcache\.mp\.[a-z_]+", key) or _CONNECTION_SETTINGS.search(key):
        return False
    return bool(re.fullmatch(r"\w{1,32}|\d+\.\d+", str(value))) and not why_left_out(
        key.replace(".", "_").upper()
    )
