"""The KV cache layout that an engine builds for a deployment, which is all that a hit estimate needs."""

import math
from typing import Annotated

from msgspec import UNSET, Meta, UnsetType

from kvconform.support.documents import Amount, Count, StoredStruct
from kvconform.weightless.protocol import KvCacheGroup, Speculation

FULL_ATTENTION = "full_attention"
SLIDING_WINDOW = "sliding_window"
CHUNKED_ATTENTION = "chunked_attention"
MAMBA = "mamba"
# These connectors have a tier only if they report its capacity. The simple one needs prefix caching.
_MAY_KEEP_NOTHING = ("nixl", "several", "simple_offload")
_CONNECTOR_NAMES = {
    "lmcache": "LMCache",
    "offload": "the CPU tier",
    "simple_offload": "the simple CPU tier",
    "lmcache_in_process": "LMCache in process",
    "nixl": "NixlConnector",
    "several": "MultiConnector",
}


class TierLayout(StoredStruct, frozen=True, omit_defaults=True):
    """The layout of a cache tier behind the GPU's cache, which vLLM reaches through a KV connector."""

    kind: str
    version: str
    """The version of the package that provides the connector."""
    chunk_size: Count
    num_chunks: Count | None
    """The capacity in chunks. None means unbounded, which is assumed for a server that is already running."""
    mode: str | None = None
    selective_setting: str | None = None
    """A setting with which the tier stores or fetches only some prompts, such as `lazy_offload`."""
    evicts_by_other_rule: bool = False
    """True if the tier may evict anything but its least recently used chunks, or is slow to make room."""


def connector_name(kind: str) -> str:
    """Return the name that messages use for a kind of KV connector."""
    return _CONNECTOR_NAMES.get(kind, f"the {kind} tier")


class Layout(StoredStruct, frozen=True, kw_only=True):
    """The KV cache groups, sizes and scheduler settings that one vLLM release uses for a deployment."""

    groups: Annotated[tuple[KvCacheGroup, ...], Meta(min_length=1)]
    block_size: Count
    """The granularity of hits, in tokens. It is a multiple of each group's block size."""
    num_blocks: Count | None
    """The number of blocks that all groups share, including vLLM's null block. None means unbounded."""
    match_unit: Count | UnsetType = UNSET
    """The --prefix-match-unit, if one is set, with which a hit can end inside a block."""
    prefix_caching: bool = True
    max_model_len: Count | None = None
    tiers: tuple[TierLayout, ...] = ()
    """The cache tiers behind the GPU's cache, nearest first."""
    ranks: Count = 1
    """The number of data-parallel engines. Each has a separate cache with this layout."""
    prefill_chunk: Count = 8192
    async_scheduling: bool = True
    retention_interval: Amount | None = None
    """The tokens between the points at which sliding-window and Mamba groups cache KV for a later hit. 0
    means no periodic points, and None means every point."""
    speculation: Speculation | None = None
    hardware: str | None = None
    capacity_tokens: Amount | None = None
    """The cache size that vLLM logs: the number of maximum-length requests that fit, times that length."""
    unknowns: tuple[str, ...] = ()
    """A clause for each setting that affects hits but that the fields above do not describe."""

    @property
    def has_mamba_state(self) -> bool:
        return any(group.kind == MAMBA for group in self.groups)

    @property
    def is_plain_attention(self) -> bool:
        """Return whether there is a single full-attention group, and nothing else affects hits."""
        kinds = [group.kind for group in self.groups]
        return kinds == [FULL_ATTENTION] and not (self.speculation or self.unknowns)

    @property
    def resumes_anywhere(self) -> bool:
        """Return whether a hit can end after any block. Sliding windows and Mamba resume only at some."""
        return all(group.kind == FULL_ATTENTION for group in self.groups) and not self.unknowns

    @property
    def speculative_tokens(self) -> int:
        return self.speculation.drafts if self.speculation else 0

    @property
    def cache_tier(self) -> TierLayout | None:
        """Return the tier that keeps KV for later requests. A connector that only transfers KV has none."""
        return next(
            (tier for tier in self.tiers if tier.num_chunks or tier.kind not in _MAY_KEEP_NOTHING), None
        )

    @property
    def tier_unit(self) -> int:
        """Return the shortest prefix that is whole chunks of the tier, and whole blocks in every group."""
        chunks = [self.cache_tier.chunk_size] if self.cache_tier else []
        return math.lcm(self.block_size, *chunks, *(group.block_size for group in self.groups))

    @property
    def largest_cache_unit(self) -> int:
        """Return the largest block or chunk size, which is a prefix length that every cache can keep."""
        return max([self.block_size, *(tier.chunk_size for tier in self.tiers)])

    @property
    def usable_tokens(self) -> int:
        """Return how many tokens the GPU's cache holds, not counting the null block."""
        assert self.num_blocks
        return (self.num_blocks - 1) * self.block_size

    @property
    def longest_request(self) -> int:
        """Return the most tokens that one request can have, given `max_model_len` and the cache size."""
        return min(self.max_model_len or self.usable_tokens, self.usable_tokens)

    @property
    def kv_bytes_per_token(self) -> int:
        """Return the attention layers' KV bytes per token on one GPU.

        Mamba state has a fixed size, so it is left out.
        """
        attention = (group for group in self.groups if group.kind != MAMBA)
        return sum((group.bytes_per_block or 0) // group.block_size for group in attention)


def full_attention_groups(block_size: int) -> tuple[KvCacheGroup, ...]:
    """Return the KV cache groups of a model that has only full attention."""
    return (KvCacheGroup(FULL_ATTENTION, block_size),)
