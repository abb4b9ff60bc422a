"""Splits a stream into batches, to keep every CPU core busy while memory stays bounded."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def batches(
    items: Iterable[Item], size_of: Callable[[Item], int], full_size: int, max_items: int | None = None
) -> Iterator[list[Item]]:
    """Yield the items in lists that end once their sizes add up to `full_size`, or at `max_items`.

    A batch includes the item that fills it, so only its last item can take it over `full_size`.
    """
    batch: list[Item] = []
    size = 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if size >= full_size or len(batch) == max_items:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
