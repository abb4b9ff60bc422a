"""The blocks that all groups share."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable

from kvconform.errors import InputError

Shelf = dict[Hashable, list["Block"]]
"""One group's cached blocks by name. Several can hold the same prefix, and the oldest comes first."""


class Block:
    """A block is cached once it has a name, which stands for the prefix that ends with it."""

    __slots__ = ("name", "shelf")

    def __init__(self) -> None:
        self.name: Hashable = None
        self.shelf: Shelf | None = None

    def cache(self, name: Hashable, shelf: Shelf) -> None:
        self.name, self.shelf = name, shelf
        shelf.setdefault(name, []).append(self)

    def evict(self) -> None:
        if self.shelf is not None:
            namesakes = self.shelf[self.name]
            namesakes.remove(self)
            if not namesakes:
                del self.shelf[self.name]


class BlockPool:
    """Free blocks wait in a queue, and stay cached until they are taken from its front."""

    def __init__(self, usable: int, frees_uncached_to_front: bool) -> None:
        self.size = usable
        self._frees_uncached_to_front = frees_uncached_to_front
        self._empty = usable  # at the very front, where a count is all that matters
        self._queue: OrderedDict[Block, None] = OrderedDict()

    def take(self, count: int) -> list[Block]:
        evicted = max(count - self._empty, 0)
        if evicted > len(self._queue):
            raise InputError(f"it needs more than the {self.size} usable blocks")
        self._empty -= count - evicted
        for _ in range(evicted):
            self._queue.popitem(last=False)[0].evict()
        return [Block() for _ in range(count)]

    def reuse(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            del self._queue[block]

    def free(self, blocks: Iterable[Block | None]) -> None:
        for block in filter(None, blocks):
            if block.shelf is None and self._frees_uncached_to_front:
                self._empty += 1
            else:
                self._queue[block] = None

    def evict_next(self, block: Block) -> None:
        if block in self._queue:
            self._queue.move_to_end(block, last=False)
