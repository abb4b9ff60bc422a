"""A new kind of tier, whole. Importing this module is all that kvconform gets of it."""

from kvconform.connectors.base import Connector
from kvconform.estimates.estimate import TierModel
from kvconform.estimates.ideal import ideal_hits
from kvconform.layout import TierLayout


class Toy(Connector):
    """It lives in the engine, and keeps every chunk of 256 tokens for ever."""

    key = "toy"
    rules = TierModel(
        lambda trace, layout, local: ideal_hits(trace, 256).clip(local, trace.input_lengths - 1)
    )

    @classmethod
    def find(cls, remote):
        return cls() if remote.client.metrics().counter("external_queries") is not None else None

    def layout(self, block_size):
        return TierLayout(self.key, "1", 256, None)
