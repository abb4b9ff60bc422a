"""Why each of a case's requests missed the tokens that it did, as a run record stores it."""

import numpy as np

from kvconform.estimates.miss_causes import SERVER_CAUSES, MissCause, TokensByCause
from kvconform.support.documents import Amount, StoredStruct
from kvconform.traces.trace import Ints


class Misses(StoredStruct, frozen=True, omit_defaults=True):
    """The missed tokens of each request by cause, in the same order as the case's hits."""

    tokens: dict[MissCause, list[Amount]]
    """A cause that no request has is left out. `new` includes the causes that lie in the client."""
    unsure_tokens: Amount = 0
    """How many of the tokens under `evicted` may belong to `state_not_kept`, because the run cannot tell."""

    def total(self, cause: MissCause) -> int:
        return sum(self.tokens.get(cause, ()))

    def arrays(self, requests: int) -> dict[MissCause, Ints]:
        """Return the tokens of every cause that a run observes, including those that no request has."""
        causes: tuple[MissCause, ...] = ("new", *SERVER_CAUSES)
        return {cause: np.array(self.tokens.get(cause, [0] * requests), dtype=np.int64) for cause in causes}


def stored_misses(missed: TokensByCause, unsure_tokens: int = 0) -> Misses:
    return Misses({cause: tokens.tolist() for cause, tokens in missed.items() if tokens.any()}, unsure_tokens)
