"""Tokenizes prompts that repeat each other, such as the turns of a conversation, without repeating work.

A tokenizer first splits a text at its special tokens, and encodes the pieces between them separately. So a
text can be cut before any special token, and a piece that was seen before need not be encoded again.
"""

import re
from collections.abc import Sequence

import numpy as np
from cachetools import LRUCache

from kvconform.models.tokenizer import Tokenizer, Tokens

_CACHED_TOKENS = 2**23
_OVERHEAD_TOKENS = 40  # A cache entry takes the memory of this many tokens, besides its tokens.


class PieceEncoder:
    """Tokenizes texts piece by piece, with an LRU cache of the pieces between special tokens."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        special_tokens = "|".join(map(re.escape, tokenizer.cutting_points()))
        self._split_pattern = re.compile(f"(?={special_tokens})") if special_tokens else None
        self._cache: LRUCache[str, Tokens] = LRUCache(
            _CACHED_TOKENS, lambda tokens: len(tokens) + _OVERHEAD_TOKENS
        )

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        """Return each text's tokens, without adding special tokens. New pieces are encoded on all cores."""
        split_texts = [self._split_pattern.split(text) if self._split_pattern else [text] for text in texts]
        pieces = dict.fromkeys(piece for text_pieces in split_texts for piece in text_pieces)
        known = {piece: self._cache[piece] for piece in pieces if piece in self._cache}
        new = [piece for piece in pieces if piece not in known]
        for piece, tokens in zip(new, self._tokenizer.encode_all(new), strict=True):
            known[piece] = tokens
            if len(tokens) + _OVERHEAD_TOKENS <= _CACHED_TOKENS:
                self._cache[piece] = tokens
        return [np.concatenate([known[piece] for piece in text_pieces]) for text_pieces in split_texts]
