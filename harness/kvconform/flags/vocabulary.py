"""Which flags vLLM has. fixtures/serve-flags.json is written by the parsers of the gated releases."""

import functools
from dataclasses import dataclass

from kvconform.support.directories import FIXTURES
from kvconform.support.documents import read_json


@dataclass(frozen=True)
class _Vocabulary:
    meanings: dict[str, str]
    """Each spelling, with the name that it stands for."""
    most_values: dict[str, int]
    """Without the flags that take any number."""


@functools.cache
def _vocabulary() -> _Vocabulary:
    stored = read_json(FIXTURES / "serve-flags.json")
    names = [*stored["switches"], *stored["lists"], *stored["others"]]
    counts = dict.fromkeys(stored["switches"], 0) | dict.fromkeys(stored["others"], 1)
    return _Vocabulary({name: name for name in names} | stored["aliases"], counts)


def full_name(spelling: str) -> str:
    """As argparse has it: an exact name, else the only one that begins so. Any other stays as it is."""
    meanings = _vocabulary().meanings
    if spelling in meanings:
        return meanings[spelling]
    fitting = {name for known, name in meanings.items() if known.startswith(spelling)}
    return fitting.pop() if len(fitting) == 1 else spelling


def is_known(spelling: str) -> bool:
    return full_name(spelling.partition(".")[0].replace("_", "-")) in _vocabulary().meanings


def is_exact(spelling: str) -> bool:
    return spelling in _vocabulary().meanings


def is_shortened(spelling: str) -> bool:
    return spelling not in _vocabulary().meanings and full_name(spelling) != spelling


def most_values(name: str) -> int | None:
    """None for a flag that takes a list, or that is not known."""
    return 1 if "." in name else _vocabulary().most_values.get(name)
