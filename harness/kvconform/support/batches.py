"""A stream in batches, to keep every core busy and memory bounded."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def batches(
    items: Iterable[Item], size_of: Callable[[Item], int], full_size: int, most_items: int | None = None
) -> Iterator[list[Item]]:
    """A batch ends with the item that fills it, so only its last item can be over `full_size`."""
    batch: list[Item] = []
    size = 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if size >= full_size or len(batch) == most_items:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
