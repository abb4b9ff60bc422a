"""Measuring the prefixes that tokenized prompts share, and comparing them with the trace."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from kvconform.models.tokenizer import Tokenizer, Tokens
from kvconform.prompt_generation.text import rank_digits, sibling_ranks
from kvconform.support.wording import count_text
from kvconform.traces.paths import TokenTree
from kvconform.traces.trace import Ints, Trace


@dataclass(frozen=True)
class SharedPrefix:
    """The longest prefix that a sequence shares with an earlier one, and the first sequence that had it.

    Together, the `SharedPrefix` values of all sequences determine what any two of them share.
    """

    length: int
    first: int | None

    def describe(self, unit: str) -> str:
        return f"{count_text(self.length, unit)} with request {self.first}" if self.length else "nothing"


class PrefixIndex:
    """An index of token sequences that finds the longest prefix that each shares with an earlier one."""

    def __init__(self) -> None:
        self._tree = TokenTree()
        self._first_with_run: list[int] = []

    def add(self, name: int, sequence: Tokens | Ints, scope: Hashable = None) -> SharedPrefix:
        """Add the sequence numbered `name`, and return what it shares with earlier ones in its scope."""
        path = self._tree.add(sequence, scope)
        known = int((path.runs < len(self._first_with_run)).sum())
        self._first_with_run += [name] * (len(path.runs) - known)
        if not known:
            return SharedPrefix(0, None)
        return SharedPrefix(int(path.ends[known - 1]), self._first_with_run[path.runs[known - 1]])


class SharingCheck:
    """A check that tokenized prompts share the prefixes that their trace specifies.

    The prompts must be given in the trace's order, but some may be left out.
    """

    def __init__(self, trace: Trace, words: int, server_adds_bos: bool) -> None:
        self._trace = trace
        self._bos = int(server_adds_bos)
        self._words = words
        self._ranks = sibling_ranks(trace)
        self._stated, self._measured = PrefixIndex(), PrefixIndex()

    def problem(self, index: int, tokens: Tokens) -> str | None:
        """Add a request's tokens, and describe how their sharing differs from the trace, if it does."""
        stated = self._stated.add(index, self._reference_tokens(index))
        measured = self._measured.add(index, tokens)
        if stated == measured:
            return None
        return (
            f"request {index} shares {measured.describe('token')}, "
            f"but the trace says {stated.describe('token')}"
        )

    def _reference_tokens(self, index: int) -> Tokens:
        """Return the simplest token sequence that has the trace's sharing for a request.

        Each block starts with its rank among its siblings, and the rest is zeros. Where siblings outnumber
        the vocabulary's words, they share their first tokens here, as they must in the generated text.
        """
        size, length = self._trace.block_size, int(self._trace.input_lengths[index])
        ranks = self._ranks[self._trace.path(index)]
        blocks = np.zeros((len(ranks), min(size, length)), dtype=np.int32)
        for place in range(min(blocks.shape[1], rank_digits(self._words))):
            ranks, blocks[:, place] = np.divmod(ranks, self._words)
        if self._bos:
            blocks[0] = [0, *blocks[0, :-1]]
        return blocks.reshape(-1)[:length]


def length_problem(index: int, tokens: Tokens, expected: int) -> str | None:
    if len(tokens) == expected:
        return None
    return f"request {index} re-encodes to {len(tokens)} tokens, not {expected}"


def special_token_problem(
    index: int, tokens: Tokens, tokenizer: Tokenizer, server_adds_bos: bool
) -> str | None:
    special = np.isin(tokens[int(server_adds_bos) :], list(tokenizer.special_ids))
    return f"request {index} holds {special.sum()} special tokens in its prompt" if special.any() else None


def block_problems(
    prompts: Iterable[Tokens], block_ids: Iterable[list[int]], size: int, salts: Iterable[object]
) -> Iterator[str]:
    """Yield a message for each request whose block ids do not match its tokens.

    Two complete blocks must have the same id exactly when their requests have the same salt, and the same
    tokens up to the end of those blocks.
    """
    id_of: dict[tuple[int | str, bytes], int] = {}
    content_of: dict[int, tuple[int | str, bytes]] = {}
    for index, (tokens, ids, salt) in enumerate(zip(prompts, block_ids, salts, strict=True)):
        parent: int | str = repr(salt)
        for position, block_id in enumerate(ids):
            content = (parent, tokens[position * size : (position + 1) * size].tobytes())
            if id_of.setdefault(content, block_id) != block_id:
                yield (
                    f"request {index}, block {position}: "
                    f"id {block_id} has the same prefix as id {id_of[content]}, so the ids should be equal"
                )
                break
            if content_of.setdefault(block_id, content) != content:
                yield f"request {index}, block {position}: id {block_id} was used earlier for another prefix"
                break
            parent = block_id
