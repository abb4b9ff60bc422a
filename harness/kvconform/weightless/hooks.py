"""Records each hook (a place where kvconform patches vLLM), and whether it applied on this release."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .protocol import Hook

_attempted: dict[str, Hook] = {}  # A forked server inherits its parent's entries.


@contextmanager
def hook(name: str, changes_hits: bool = False) -> Iterator[None]:
    """Run a block that patches vLLM, and record whether it applied.

    An exception ends the block but is not raised, so the server continues without the patch.
    """
    problem = None
    try:
        yield
    except Exception as error:
        problem = describe_error(error)
    _attempted[name] = Hook(name, changes_hits, problem)


def attempted_hooks() -> list[Hook]:
    return list(_attempted.values())


def has_applied(name: str) -> bool:
    return name in _attempted and not _attempted[name].problem


def describe_error(error: BaseException) -> str:
    """Return an error's type and the first line of its message."""
    return f"{type(error).__name__}: {error}".partition("\n")[0].removesuffix(": ")


def require(owner: Any, *names: str) -> None:
    """Raise AttributeError unless `owner` has all of `names`.

    A patch or an override of a name that vLLM no longer has would silently never be called.
    """
    for name in names:
        getattr(owner, name)
