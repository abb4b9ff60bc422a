"""What an engine made of a deployment: all that an estimate needs to know about its caches."""

from typing import Annotated

from msgspec import Meta

from kvconform.support.documents import Amount, Count, StoredStruct
from kvconform.weightless.protocol import KvCacheGroup, Speculation

FULL_ATTENTION = "full_attention"
SLIDING_WINDOW = "sliding_window"
CHUNKED_ATTENTION = "chunked_attention"
MAMBA = "mamba"
_TIER_NAMES = {
    "lmcache": "LMCache",
    "offload": "the CPU tier",
    "simple_offload": "the simple CPU tier",
    "lmcache_in_process": "LMCache in process",
    "nixl": "NixlConnector",
    "several": "MultiConnector",
}


class TierLayout(StoredStruct, frozen=True, omit_defaults=True):
    """A cache behind vLLM's own."""

    kind: str
    version: str
    """Of the package that it comes with."""
    chunk_size: Count
    num_chunks: Count | None
    """None for ample room, which a running server is taken to have."""
    mode: str | None = None


def tier_name(kind: str) -> str:
    return _TIER_NAMES.get(kind, f"the {kind} tier")


class Layout(StoredStruct, frozen=True, kw_only=True):
    groups: Annotated[tuple[KvCacheGroup, ...], Meta(min_length=1)]
    block_size: Count
    """The tokens that hits come in: a multiple of each group's block size."""
    num_blocks: Count | None
    """As vLLM counts them, with its null block. All groups share them. None for ample room."""
    prefix_caching: bool = True
    max_model_len: Count | None = None
    tiers: tuple[TierLayout, ...] = ()
    """The caches behind vLLM's own, nearest first."""
    ranks: Count = 1
    """Data-parallel engines. Each has all that is described here to itself."""
    prefill_chunk: Count = 8192
    async_scheduling: bool = True
    retention_interval: Amount | None = None
    """Windows and Mamba cache a point to resume at every so many tokens: 0 for never, None for always."""
    speculation: Speculation | None = None
    hardware: str | None = None
    capacity_tokens: Amount | None = None
    """The cache's size as vLLM logs it: how many requests of the longest kind fit, times that length."""
    unknowns: tuple[str, ...] = ()
    """What changes hits, and is not described by the fields above."""

    @property
    def has_states(self) -> bool:
        return any(group.kind == MAMBA for group in self.groups)

    @property
    def is_plain(self) -> bool:
        """One group of full attention, and nothing else that changes hits."""
        kinds = [group.kind for group in self.groups]
        return kinds == [FULL_ATTENTION] and not (self.speculation or self.unknowns)

    @property
    def largest_unit(self) -> int:
        """Every cache can keep a prefix of this many tokens."""
        return max([self.block_size, *(tier.chunk_size for tier in self.tiers)])

    @property
    def usable_tokens(self) -> int:
        assert self.num_blocks
        return (self.num_blocks - 1) * self.block_size

    @property
    def longest_request(self) -> int:
        return min(self.max_model_len or self.usable_tokens, self.usable_tokens)

    @property
    def kv_bytes_per_token(self) -> int:
        """Of the attention layers, on one GPU. A Mamba state does not grow with the tokens."""
        attention = (group for group in self.groups if group.kind != MAMBA)
        return sum((group.bytes_per_block or 0) // group.block_size for group in attention)


def full_attention(block_size: int) -> tuple[KvCacheGroup, ...]:
    return (KvCacheGroup(FULL_ATTENTION, block_size),)
