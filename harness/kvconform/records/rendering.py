"""A record of how a server tokenized a case's chat requests, which holds none of their text."""

import hashlib
from collections.abc import Sequence

import numpy as np

from kvconform.models.tokenizer import Tokenizer
from kvconform.support.documents import Amount, Count, StoredStruct
from kvconform.tokenization.prompt_locations import describe_token_position, first_difference
from kvconform.tokenization.prompts import EncodedRequest


class TokenDivergence(StoredStruct, frozen=True):
    """The place in a request where a server's tokens first differ from kvconform's."""

    request: Amount
    token: Amount
    place: str

    def __str__(self) -> str:
        return f"request {self.request} at token {self.token:,}, {self.place}"


class Rendering(StoredStruct, frozen=True):
    """A summary of the tokens into which a server turned a case's chat requests."""

    prompt_tokens: Count
    hashes: list[str]
    """The start of a hash of each request's tokens."""
    departures: list[TokenDivergence]


def rendering_of(
    requests: Sequence[EncodedRequest], served: Sequence[list[int]], tokenizer: Tokenizer
) -> Rendering:
    """Compare the tokens that a server made of each request with the tokens that kvconform made."""
    hashes, divergences = [], []
    for index, (request, ids) in enumerate(zip(requests, served, strict=True)):
        tokens = np.array(ids, dtype=np.int32)
        hashes.append(hashlib.sha256(tokens.astype("<i4").tobytes()).hexdigest()[:8])
        if not any(
            np.array_equal(tokens, expected) for expected in (request.prompt, request.with_placeholders)
        ):
            position = first_difference(request.with_placeholders, tokens)
            divergences.append(
                TokenDivergence(
                    index,
                    position,
                    describe_token_position(request.text, request.prompt, position, tokenizer),
                )
            )
    return Rendering(sum(map(len, served)), hashes, divergences)
