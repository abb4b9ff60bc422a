from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def progress(items: Iterable[T], label: str, total: int | None = None) -> Iterable[T]:
    """Show a bar on standard error, if that is a terminal and the work takes over a second."""
    return tqdm(items, desc=label, total=total, unit=" requests", disable=None, delay=1, leave=False)
