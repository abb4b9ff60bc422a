"""Tokenizing prompts that repeat each other, as the turns of a conversation do.

A tokenizer takes its special tokens out of a text first, and encodes what lies between them apart. So a text
can be cut before any of them, and a piece that was seen before need not be encoded again.
"""

import re
from collections.abc import Sequence

import numpy as np
from cachetools import LRUCache

from kvconform.models.tokenizer import Tokenizer, Tokens

_CACHED_TOKENS = 2**23
_OVERHEAD_TOKENS = 40  # what an entry costs beside its own


class PieceEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        marks = "|".join(map(re.escape, tokenizer.cutting_points()))
        self._before_a_mark = re.compile(f"(?={marks})") if marks else None
        self._seen: LRUCache[str, Tokens] = LRUCache(
            _CACHED_TOKENS, lambda tokens: len(tokens) + _OVERHEAD_TOKENS
        )

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        """Without added special tokens. New pieces are encoded on every core."""
        cut = [self._before_a_mark.split(text) if self._before_a_mark else [text] for text in texts]
        pieces = dict.fromkeys(piece for one in cut for piece in one)
        known = {piece: self._seen[piece] for piece in pieces if piece in self._seen}
        new = [piece for piece in pieces if piece not in known]
        for piece, tokens in zip(new, self._tokenizer.encode_all(new), strict=True):
            known[piece] = tokens
            if len(tokens) + _OVERHEAD_TOKENS <= _CACHED_TOKENS:
                self._seen[piece] = tokens
        return [np.concatenate([known[piece] for piece in one]) for one in cut]
