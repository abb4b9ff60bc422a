"""Models the pool of blocks that all KV cache groups share."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable

from kvconform.errors import InputError

BlocksByName = dict[Hashable, list["Block"]]
"""One group's cached blocks by name. Several blocks can hold the same prefix, and the oldest comes first."""


class Block:
    """A KV cache block. It is cached once it has a name, which identifies the prefix that ends with it."""

    __slots__ = ("cached_blocks", "name")

    def __init__(self) -> None:
        self.name: Hashable = None
        self.cached_blocks: BlocksByName | None = None

    def cache(self, name: Hashable, cached_blocks: BlocksByName) -> None:
        self.name, self.cached_blocks = name, cached_blocks
        cached_blocks.setdefault(name, []).append(self)

    def evict(self) -> None:
        if self.cached_blocks is not None:
            copies = self.cached_blocks[self.name]
            copies.remove(self)
            if not copies:
                del self.cached_blocks[self.name]


class BlockPool:
    """The queue of free blocks. A free block stays cached until it is taken from the queue's front."""

    def __init__(self, usable: int, frees_uncached_to_front: bool) -> None:
        self.size = usable
        self._frees_uncached_to_front = frees_uncached_to_front
        self._empty = usable  # Empty blocks are at the very front of the queue, so a count is enough.
        self._queue: OrderedDict[Block, None] = OrderedDict()

    def take(self, count: int) -> list[Block]:
        """Allocate `count` blocks, evicting cached blocks once no empty ones are left."""
        evicted = max(count - self._empty, 0)
        if evicted > len(self._queue):
            raise InputError(f"it needs more than the {self.size} usable blocks")
        self._empty -= count - evicted
        for _ in range(evicted):
            self._queue.popitem(last=False)[0].evict()
        return [Block() for _ in range(count)]

    def reuse(self, blocks: Iterable[Block]) -> None:
        """Take the blocks of a hit out of the free queue."""
        for block in blocks:
            del self._queue[block]

    def free(self, blocks: Iterable[Block | None]) -> None:
        for block in filter(None, blocks):
            if block.cached_blocks is None and self._frees_uncached_to_front:
                self._empty += 1
            else:
                self._queue[block] = None

    def evict_next(self, block: Block) -> None:
        """Move a free block to the front of the queue, so that it is the next to be evicted."""
        if block in self._queue:
            self._queue.move_to_end(block, last=False)
