"""Each place at which we reach into vLLM, and whether that worked on this release."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .protocol import Hook

_tried: dict[str, Hook] = {}  # a forked server inherits its parent's


@contextmanager
def hook(name: str, changes_hits: bool = False) -> Iterator[None]:
    """A block that fails is left, and the server goes on without it."""
    problem = None
    try:
        yield
    except Exception as error:
        problem = described(error)
    _tried[name] = Hook(name, changes_hits, problem)


def tried() -> list[Hook]:
    return list(_tried.values())


def has_applied(name: str) -> bool:
    return name in _tried and not _tried[name].problem


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0].removesuffix(": ")


def require(owner: Any, *names: str) -> None:
    """What replaces or overrides a name that vLLM no longer has would never be called."""
    for name in names:
        getattr(owner, name)
