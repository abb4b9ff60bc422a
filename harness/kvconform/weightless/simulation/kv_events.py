"""The index that a router builds from an engine's KV events, as they arrive on the virtual clock."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from itertools import takewhile
from typing import Any

from .plan import block_keys

GPU, HOST, DISK = "GPU", "CPU", "STORAGE"


class _Medium:
    """The blocks that one medium, such as the GPU, has announced."""

    def __init__(self) -> None:
        self.key_by_hash: dict[Any, int] = {}
        self.keys: set[int] = set()
        self.further_copies: Counter[Any] = Counter()
        """vLLM may cache a block twice. It is then gone only after both have been removed."""

    def clear(self) -> None:
        for table in (self.key_by_hash, self.keys, self.further_copies):
            table.clear()

    def remove_a_copy(self, block_hash: Any) -> None:
        self.further_copies[block_hash] -= 1
        if not self.further_copies[block_hash]:
            del self.further_copies[block_hash]


class EventIndex:
    """What one engine holds, as far as its events say. Like a real router, it knows blocks by their tokens.

    It follows one KV cache group. It ignores blocks of another size, and blocks with an unknown parent.
    """

    def __init__(self, block_size: int, group: int) -> None:
        self.block_size, self._groups = block_size, (None, group)
        self._pending: deque[tuple[float, list[Any]]] = deque()
        self._media: defaultdict[str, _Medium] = defaultdict(_Medium)

    def receive(self, events: list[Any], published_s: float) -> None:
        self._pending.append((published_s, events))

    def matched_blocks(self, keys: list[int], weights: Mapping[str, float], now: float) -> float:
        """Return the leading blocks of a prompt that the engine holds, each with the weight of its medium."""
        while self._pending and self._pending[0][0] <= now:
            self._apply(self._pending.popleft()[1])
        count, score = 0, 0.0
        for name, weight in weights.items():
            if medium := self._media.get(name):
                further = len(list(takewhile(medium.keys.__contains__, keys[count:] if count else keys)))
                count, score = count + further, score + weight * further
        return score

    def _apply(self, events: Iterable[Any]) -> None:
        # vLLM publishes an event for each evicted block, so this loop is kept short.
        for event in events:
            if getattr(event, "group_idx", None) not in self._groups:
                continue
            kind, medium = type(event).__name__, self._media[getattr(event, "medium", None) or GPU]
            if kind == "BlockRemoved":
                for block_hash in event.block_hashes:
                    if block_hash in medium.further_copies:
                        medium.remove_a_copy(block_hash)
                    else:
                        medium.keys.discard(medium.key_by_hash.pop(block_hash, -1))
            elif kind == "BlockStored":
                self._store(event, medium)
            elif kind == "AllBlocksCleared":
                medium.clear()

    def _store(self, event: Any, medium: _Medium) -> None:
        hashes, size = event.block_hashes, self.block_size
        if not event.token_ids:  # A tier may name blocks only by the hashes that the GPU has announced.
            stored = {one: key for one in hashes if (key := self._key_of(one)) is not None}
        else:
            parent = event.parent_block_hash
            parent_key = 0 if parent is None else self._key_of(parent)
            if parent_key is None or event.block_size != size or len(event.token_ids) != size * len(hashes):
                return
            stored = dict(zip(hashes, block_keys(event.token_ids[size - 1 :: size], parent_key), strict=True))
        if not medium.key_by_hash.keys().isdisjoint(stored):
            medium.further_copies.update(filter(medium.key_by_hash.__contains__, stored))
        medium.key_by_hash.update(stored)
        medium.keys.update(stored.values())

    def _key_of(self, block_hash: Any) -> int | None:
        known = (medium.key_by_hash.get(block_hash) for medium in self._media.values())
        return next((key for key in known if key is not None), None)
