"""Reconstructs one rank's prefix cache from its KV events alone, as a KV-aware router would."""

from collections import Counter
from collections.abc import Sequence

from kvconform.engines.events.wire import AllBlocksCleared, BlockHash, BlockRemoved, BlockStored, Event
from kvconform.layout import CHUNKED_ATTENTION, FULL_ATTENTION, MAMBA, SLIDING_WINDOW, Layout
from kvconform.weightless.protocol import KvCacheGroup

_KINDS = (FULL_ATTENTION, SLIDING_WINDOW, CHUNKED_ATTENTION, MAMBA)


def why_no_mirror(layout: Layout) -> str | None:
    """Return why `EventMirror` cannot predict the hits of this layout, or None if it can."""
    if layout.speculation or layout.unknowns:
        return "speculative decoding, or a setting that kvconform has no rules for, changes which blocks hit"
    if any(group.kind not in _KINDS or group.block_size != layout.block_size for group in layout.groups):
        return "its KV cache groups have different block sizes, or one of them is of an unknown kind"
    return None


class EventMirror:
    """A model of one rank's prefix cache that is built from KV events and predicts each prompt's hit."""

    def __init__(self, counts_copies: bool = True) -> None:
        """Start with an empty cache.

        With `counts_copies`, a block stays cached until each of its copies has been removed. Without it, the
        first removal of a block hash drops all copies.
        """
        self._counts_copies = counts_copies
        self._children: dict[tuple[BlockHash | None, tuple[int, ...]], BlockHash] = {}
        # Copies are counted for each group and hash, because a hash that is stored twice is removed twice.
        self._copies: Counter[tuple[int, BlockHash]] = Counter()
        self._announced: set[BlockHash] = set()
        self._ends: dict[BlockHash | None, int] = {None: 0}

    def apply(self, event: Event) -> None:
        """Update the mirror with one KV event."""
        match event:
            case AllBlocksCleared():
                self._copies.clear()
            case BlockRemoved() if not self._counts_copies:
                for block in event.block_hashes:
                    self._copies[event.group_idx or 0, block] = 0
            case BlockRemoved():
                self._copies.subtract((event.group_idx or 0, block) for block in event.block_hashes)
            case BlockStored():
                self._copies.update((event.group_idx or 0, block) for block in event.block_hashes)
                self._announced.update(event.block_hashes)
                if event.has_tokens_for_each_block:
                    self._learn_tokens(event)

    def _learn_tokens(self, event: BlockStored) -> None:
        """Record which tokens each stored block holds, and at which position of its prompt it ends."""
        parent, size = event.parent_block_hash, event.block_size
        for index, block in enumerate(event.block_hashes):
            self._children[parent, tuple(event.token_ids[index * size : (index + 1) * size])] = block
            if parent in self._ends:
                self._ends[block] = self._ends[parent] + size
            parent = block

    def was_announced(self, block: BlockHash) -> bool:
        return block in self._announced

    def end_of(self, block: BlockHash | None) -> int | None:
        """Return the token position at which a block ends, or None if its chain of parents is unknown."""
        return self._ends.get(block)

    def _chain(self, tokens: Sequence[int], size: int) -> list[BlockHash]:
        """Return the hashes of the leading whole blocks of `tokens`, as far as events have announced them."""
        chain: list[BlockHash] = []
        for start in range(0, len(tokens) - size + 1, size):
            block = self._children.get((chain[-1] if chain else None, tuple(tokens[start : start + size])))
            if block is None:
                break
            chain.append(block)
        return chain

    def removed_tokens(self, prefix: Sequence[int], layout: Layout) -> int:
        """Return how many tokens of a prefix lie in full-attention blocks that were stored and then removed.

        Every hit reads all such blocks, whatever the other groups and speculative decoding need.
        """
        removed = [0]
        for number, group in enumerate(layout.groups):
            if group.kind == FULL_ATTENTION:
                keys = [(number, block) for block in self._chain(prefix, group.block_size)]
                removed.append(group.block_size * sum(self._copies.get(key, 1) <= 0 for key in keys))
        return max(removed)

    def predict_hit(self, prompt: Sequence[int], layout: Layout) -> int:
        """Return the length of the longest prefix for which every KV cache group has the blocks it needs.

        This is the predicted hit. It never includes the last token of the prompt.
        """
        size = layout.block_size
        chain = self._chain(prompt[:-1], size)
        is_cached = [
            [self._copies[number, block] > 0 for block in chain] for number in range(len(layout.groups))
        ]
        for count in range(len(chain), 0, -1):
            groups = zip(layout.groups, is_cached, strict=True)
            if all(all(blocks[_first_needed(group, count) : count]) for group, blocks in groups):
                return count * size
        return 0


def _first_needed(group: KvCacheGroup, blocks: int) -> int:
    """Return the index of the first block that a group reads to resume after a prefix of `blocks` blocks."""
    position, window = blocks * group.block_size, group.window or 1
    first_read = {
        FULL_ATTENTION: 0,
        SLIDING_WINDOW: max(position - window + 1, 0),
        CHUNKED_ATTENTION: position - position % window,
        MAMBA: position - 1,
    }
    return first_read[group.kind] // group.block_size
