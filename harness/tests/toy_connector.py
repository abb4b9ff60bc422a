"""A complete new kind of KV connector. kvconform learns of it only by importing this module."""

from kvconform.connectors.base import Connector
from kvconform.estimates.estimate import TierModel
from kvconform.estimates.ideal import ideal_hits
from kvconform.layout import TierLayout


class Toy(Connector):
    """A KV connector that runs in the engine's process, and never evicts its chunks of 256 tokens."""

    key = "toy"
    rules = TierModel(
        lambda trace, layout, local: ideal_hits(trace, 256).clip(local, trace.input_lengths - 1)
    )

    @classmethod
    def find(cls, remote):
        return cls() if remote.client.metrics().counter("external_queries") is not None else None

    def layout(self, block_size):
        return TierLayout(self.key, "1", 256, None)
