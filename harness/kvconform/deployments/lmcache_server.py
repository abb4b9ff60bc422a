"""What is taken of a team's LMCache server, and of its connector: the settings that decide hits."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvconform.connectors.lmcache import CHUNK_FLAG
from kvconform.deployments.files.unknowns import require_known
from kvconform.errors import InputError
from kvconform.flags.variables import why_left_out

_SHARE = r"0?\.\d{1,9}|1(\.0+)?"
_VALUES = {
    CHUNK_FLAG: r"[1-9]\d{0,5}",
    "--eviction-policy": r"\w{1,32}",
    "--eviction-trigger-watermark": _SHARE,
    "--eviction-ratio": _SHARE,
}
_SWITCHES = ("--separate-object-groups", "--no-separate-object-groups")
_USUAL = ("--eviction-policy=LRU", "--eviction-trigger-watermark=0.8", "--eviction-ratio=0.2")
_SIZE_FLAGS = ("--l1-size-gb", "--l1-size")
# These are about the way to the server, which is ours to set up.
_OF_THE_LINK = re.compile(r"autostart|timeout|heartbeat|_ipc|vmm")


@dataclass(frozen=True)
class LmcacheServerSettings:
    gib: float | None = None
    options: tuple[str, ...] = ()
    uncovered: tuple[str, ...] = ()


NO_SERVER = LmcacheServerSettings()


def lmcache_server_in(words: Sequence[str]) -> LmcacheServerSettings:
    """From its command line."""
    flags = dict(_flags(words))
    size = next((require_known(flags[name], name) for name in _SIZE_FLAGS if name in flags), None)
    if size is not None and not (re.fullmatch(r"\d{1,9}(\.\d+)?", size) and float(size)):
        raise InputError("LMCache's --l1-size-gb is not a number above 0")
    is_asked = {
        "LMCache's second level": "--l2-adapter" in flags,
        "LMCache's blending": flags.get("--engine-type", "default") != "default",
        "LMCache's sharing between servers": "--p2p-advertise-url" in flags,
    }
    uncovered = tuple(filter(is_asked.get, is_asked))
    return LmcacheServerSettings(float(size) if size else None, _options(flags), uncovered)


def stated_server_options(words: Sequence[object]) -> tuple[str, ...]:
    """From a case's `lmcache.args`."""
    parts = [part for word in words for part in re.split(r"[=\s]+", str(word).strip())]
    flags = dict(_flags(parts))
    if not (
        flags.keys() <= {*_VALUES, *_SWITCHES} and len(parts) == len(flags) + len(flags.keys() & _VALUES)
    ):
        raise InputError(f"lmcache.args takes {', '.join(_VALUES)}, each with a value, and {_SWITCHES[0]}")
    return _options(flags)


def _flags(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each with the word that follows it."""
    for name, value in zip(words, [*words[1:], ""], strict=False):
        if name.startswith("--"):
            yield name.replace("_", "-"), value


def _options(flags: dict[str, str]) -> tuple[str, ...]:
    for name in flags.keys() & _VALUES:
        if not re.fullmatch(_VALUES[name], require_known(flags[name], name)):
            raise InputError(f"LMCache's {name} does not take that value")
    options = [f"{name}={flags[name]}" for name in _VALUES if name in flags]
    return (*(one for one in options if one not in _USUAL), *(name for name in flags if name in _SWITCHES))


def is_a_setting(key: str, value: object) -> bool:
    """Of the connector's extra config. No address, secret or command is."""
    if not re.fullmatch(r"lmcache\.mp\.[a-z_]+", key) or _OF_THE_LINK.search(key):
        return False
    return bool(re.fullmatch(r"\w{1,32}|\d+\.\d+", str(value))) and not why_left_out(
        key.replace(".", "_").upper()
    )
