"""Measuring what re-encoded prompts share, and holding that against the trace."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from kvconform.models.tokenizer import Tokenizer, Tokens
from kvconform.prompt_generation.text import rank_digits, sibling_ranks
from kvconform.traces.paths import TokenTree
from kvconform.traces.trace import Ints, Trace


@dataclass(frozen=True)
class SharedPrefix:
    """A sequence's longest prefix in common with an earlier one, and the first sequence that had it.

    These pairs, for every sequence, determine what any two of them share.
    """

    length: int
    first: int | None

    def describe(self, unit: str) -> str:
        return f"{self.length} {unit} with request {self.first}" if self.length else "nothing"


class PrefixIndex:
    def __init__(self) -> None:
        self._tree = TokenTree()
        self._first_with_run: list[int] = []

    def add(self, name: int, sequence: Tokens | Ints, scope: Hashable = None) -> SharedPrefix:
        path = self._tree.add(sequence, scope)
        known = int((path.runs < len(self._first_with_run)).sum())
        self._first_with_run += [name] * (len(path.runs) - known)
        if not known:
            return SharedPrefix(0, None)
        return SharedPrefix(int(path.ends[known - 1]), self._first_with_run[path.runs[known - 1]])


class SharingCheck:
    """Give it re-encoded prompts in order, all or some, and it says where they part from the trace."""

    def __init__(self, trace: Trace, words: int, server_adds_bos: bool) -> None:
        self._trace = trace
        self._bos = int(server_adds_bos)
        self._words = words
        self._ranks = sibling_ranks(trace)
        self._stated, self._measured = PrefixIndex(), PrefixIndex()

    def problem(self, index: int, tokens: Tokens) -> str | None:
        stated = self._stated.add(index, self._symbols(index))
        measured = self._measured.add(index, tokens)
        if stated == measured:
            return None
        return (
            f"request {index} shares {measured.describe('tokens')}; "
            f"the trace says {stated.describe('tokens')}"
        )

    def _symbols(self, index: int) -> Tokens:
        """The plainest sequence with the trace's sharing: zeros, and a rank where each block starts.

        Siblings that outnumber the vocabulary have to share their first tokens, and do so here too.
        """
        size, length = self._trace.block_size, int(self._trace.input_lengths[index])
        ranks = self._ranks[self._trace.path(index)]
        blocks = np.zeros((len(ranks), min(size, length)), dtype=np.int32)
        for place in range(min(blocks.shape[1], rank_digits(self._words))):
            ranks, blocks[:, place] = np.divmod(ranks, self._words)
        if self._bos:
            blocks[0] = [0, *blocks[0, :-1]]
        return blocks.reshape(-1)[:length]


def length_problem(index: int, tokens: Tokens, length: int) -> str | None:
    return (
        None if len(tokens) == length else f"request {index} re-encodes to {len(tokens)} tokens, not {length}"
    )


def special_token_problem(
    index: int, tokens: Tokens, tokenizer: Tokenizer, server_adds_bos: bool
) -> str | None:
    special = np.isin(tokens[int(server_adds_bos) :], list(tokenizer.special_ids))
    return f"request {index} holds {special.sum()} special tokens" if special.any() else None


def block_problems(
    prompts: Iterable[Tokens], block_ids: Iterable[list[int]], size: int, salts: Iterable[object]
) -> Iterator[str]:
    """Complete blocks have the same id exactly when their salts and all tokens up to their ends are equal."""
    id_of: dict[tuple[int | str, bytes], int] = {}
    content_of: dict[int, tuple[int | str, bytes]] = {}
    for index, (tokens, ids, salt) in enumerate(zip(prompts, block_ids, salts, strict=True)):
        parent: int | str = repr(salt)
        for position, block_id in enumerate(ids):
            content = (parent, tokens[position * size : (position + 1) * size].tobytes())
            if id_of.setdefault(content, block_id) != block_id:
                yield (
                    f"request {index}, block {position}: "
                    f"id {block_id} has the same prefix as id {id_of[content]}"
                )
                break
            if content_of.setdefault(block_id, content) != content:
                yield f"request {index}, block {position}: id {block_id} stood for another prefix before"
                break
            parent = block_id
