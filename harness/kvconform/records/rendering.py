"""What a server made of a case's chat requests, without any of their text."""

import hashlib
from collections.abc import Sequence

import numpy as np

from kvconform.models.tokenizer import Tokenizer
from kvconform.support.documents import Amount, Count, StoredStruct
from kvconform.tokenization.prompt_locations import first_difference, place_of_token
from kvconform.tokenization.prompts import EncodedRequest


class TokenDivergence(StoredStruct, frozen=True):
    """Where a server's tokens first differ from ours."""

    request: Amount
    token: Amount
    place: str

    def __str__(self) -> str:
        return f"request {self.request} at token {self.token:,}, {self.place}"


class Rendering(StoredStruct, frozen=True):
    prompt_tokens: Count
    hashes: list[str]
    """The start of a hash of each request's tokens."""
    departures: list[TokenDivergence]


def rendering_of(
    ours: Sequence[EncodedRequest], served: Sequence[list[int]], tokenizer: Tokenizer
) -> Rendering:
    hashes, departures = [], []
    for index, (one, ids) in enumerate(zip(ours, served, strict=True)):
        tokens = np.array(ids, dtype=np.int32)
        hashes.append(hashlib.sha256(tokens.astype("<i4").tobytes()).hexdigest()[:8])
        if not any(np.array_equal(tokens, expected) for expected in (one.prompt, one.with_placeholders)):
            position = first_difference(one.with_placeholders, tokens)
            departures.append(
                TokenDivergence(index, position, place_of_token(one.text, one.prompt, position, tokenizer))
            )
    return Rendering(sum(map(len, served)), hashes, departures)
