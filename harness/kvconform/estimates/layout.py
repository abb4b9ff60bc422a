"""What an engine made of a deployment: all that an estimate needs to know about its caches."""

from kvconform.estimates.lmcache import LmcacheLayout
from kvconform.support.documents import Count, Stored

TierLayout = LmcacheLayout
"""Each kind of tier is a class with a `chunk_size` and a `hits` method. This is the union of them."""


class Group(Stored, frozen=True):
    """Layers that keep their KV in the same way, and so share their blocks."""

    kind: str
    block_size: Count


class Layout(Stored, frozen=True, kw_only=True):
    groups: tuple[Group, ...]
    block_size: Count
    """The tokens that hits come in. Context parallelism makes it a multiple of a group's."""
    num_blocks: Count | None
    """As vLLM counts them, with its null block. None for ample room."""
    prefix_caching: bool = True
    max_model_len: Count | None = None
    tiers: tuple[TierLayout, ...] = ()
    """The caches behind vLLM's own, nearest first."""


def full_attention(block_size: int) -> tuple[Group, ...]:
    return (Group("full_attention", block_size),)
