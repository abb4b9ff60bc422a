"""One rank's cache as a router would know it: from its events, and from nothing else."""

from collections import Counter
from collections.abc import Sequence

from kvconform.engines.events.wire import AllBlocksCleared, BlockHash, BlockRemoved, BlockStored, Event
from kvconform.layout import CHUNKED_ATTENTION, FULL_ATTENTION, MAMBA, SLIDING_WINDOW, Layout
from kvconform.weightless.protocol import KvCacheGroup

_KINDS = (FULL_ATTENTION, SLIDING_WINDOW, CHUNKED_ATTENTION, MAMBA)


def why_no_mirror(layout: Layout) -> str | None:
    if layout.speculation or layout.unknowns:
        return "speculation, or a setting without rules, changes which blocks make a hit"
    if any(group.kind not in _KINDS or group.block_size != layout.block_size for group in layout.groups):
        return "its groups differ in their block size, or are of an unknown kind"
    return None


class EventMirror:
    def __init__(self, counts_copies: bool = True) -> None:
        """Without `counts_copies`, the first removal of a hash ends it."""
        self._counts_copies = counts_copies
        self._children: dict[tuple[BlockHash | None, tuple[int, ...]], BlockHash] = {}
        # One hash can be stored twice, and is then removed twice.
        self._copies: Counter[tuple[int, BlockHash]] = Counter()
        self._announced: set[BlockHash] = set()
        self._ends: dict[BlockHash | None, int] = {None: 0}

    def hear(self, event: Event) -> None:
        match event:
            case AllBlocksCleared():
                self._copies.clear()
            case BlockRemoved() if not self._counts_copies:
                for block in event.block_hashes:
                    del self._copies[event.group_idx or 0, block]
            case BlockRemoved():
                self._copies.subtract((event.group_idx or 0, block) for block in event.block_hashes)
            case BlockStored():
                self._copies.update((event.group_idx or 0, block) for block in event.block_hashes)
                self._announced.update(event.block_hashes)
                if event.has_tokens_for_each_block:
                    self._learn_tokens(event)

    def _learn_tokens(self, event: BlockStored) -> None:
        parent, size = event.parent_block_hash, event.block_size
        for index, block in enumerate(event.block_hashes):
            self._children[parent, tuple(event.token_ids[index * size : (index + 1) * size])] = block
            if parent in self._ends:
                self._ends[block] = self._ends[parent] + size
            parent = block

    def was_announced(self, block: BlockHash) -> bool:
        return block in self._announced

    def end_of(self, block: BlockHash | None) -> int | None:
        """Where a block ends within its prompt, if its parents tell."""
        return self._ends.get(block)

    def hit(self, prompt: Sequence[int], layout: Layout) -> int:
        """The longest prefix, short of the last token, for which every group has what it reads."""
        size = layout.block_size
        chain: list[BlockHash] = []
        for start in range(0, len(prompt) - size, size):
            block = self._children.get((chain[-1] if chain else None, tuple(prompt[start : start + size])))
            if block is None:
                break
            chain.append(block)
        held = [[self._copies[number, block] > 0 for block in chain] for number in range(len(layout.groups))]
        for count in range(len(chain), 0, -1):
            groups = zip(layout.groups, held, strict=True)
            if all(all(blocks[_first_needed(group, count) : count]) for group, blocks in groups):
                return count * size
        return 0


def _first_needed(group: KvCacheGroup, blocks: int) -> int:
    position, window = blocks * group.block_size, group.window or 1
    first_read = {
        FULL_ATTENTION: 0,
        SLIDING_WINDOW: max(position - window + 1, 0),
        CHUNKED_ATTENTION: position - position % window,
        MAMBA: position - 1,
    }
    return first_read[group.kind] // group.block_size
