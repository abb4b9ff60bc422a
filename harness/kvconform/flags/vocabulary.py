"""The names of the flags that `vllm serve` accepts, and the number of values that each takes.

They come from fixtures/serve-flags.json, which is generated from the parsers of the gated vLLM releases.
"""

import functools
from dataclasses import dataclass

from kvconform.support.directories import FIXTURES
from kvconform.support.documents import read_json


@dataclass(frozen=True)
class _Vocabulary:
    """A `_Vocabulary` holds the contents of fixtures/serve-flags.json as lookup tables."""

    full_names: dict[str, str]
    """The full name of the flag for each exact name or alias."""
    value_counts: dict[str, int]
    """The number of values that each flag takes. Flags that take any number are not listed."""


@functools.cache
def _vocabulary() -> _Vocabulary:
    stored = read_json(FIXTURES / "serve-flags.json")
    names = [*stored["switches"], *stored["lists"], *stored["others"]]
    counts = dict.fromkeys(stored["switches"], 0) | dict.fromkeys(stored["others"], 1)
    return _Vocabulary({name: name for name in names} | stored["aliases"], counts)


def full_name(spelling: str) -> str:
    """Return the full name of a flag, given its name, an alias or a unique prefix, as argparse would.

    An unknown or ambiguous spelling is returned unchanged.
    """
    full_names = _vocabulary().full_names
    if spelling in full_names:
        return full_names[spelling]
    candidates = {name for known, name in full_names.items() if known.startswith(spelling)}
    return candidates.pop() if len(candidates) == 1 else spelling


def is_known(spelling: str) -> bool:
    """Return whether a spelling, which may be abbreviated or end in .key, stands for a known flag."""
    return full_name(spelling.partition(".")[0].replace("_", "-")) in _vocabulary().full_names


def is_exact(spelling: str) -> bool:
    """Return whether a spelling is the exact name or alias of a known flag."""
    return spelling in _vocabulary().full_names


def is_shortened(spelling: str) -> bool:
    """Return whether a spelling is an abbreviation of exactly one known flag."""
    return spelling not in _vocabulary().full_names and full_name(spelling) != spelling


def max_values(name: str) -> int | None:
    """Return the most values that a flag takes, or None if it takes a list or is unknown."""
    return 1 if "." in name else _vocabulary().value_counts.get(name)
