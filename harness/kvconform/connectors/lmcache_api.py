"""The parts of LMCache's JSON responses that kvconform reads."""

import msgspec
from msgspec import Struct

from kvconform.releases import CHUNK_SIZE, EVICTION_WATERMARK
from kvconform.support.documents import Amount, Count


class _Memory(Struct):
    """The memory use and lock counts of LMCache's CPU tier (L1)."""

    memory_used_bytes: float
    memory_total_bytes: float
    write_locked_count: int = 0
    read_locked_count: int = 0


class _Eviction(Struct):
    """The eviction settings of LMCache's CPU tier (L1)."""

    trigger_watermark: float = EVICTION_WATERMARK
    eviction_policy: str = "LRU"


class _Storage(Struct):
    """The state of LMCache's storage manager."""

    l1_manager: _Memory
    l1_eviction_controller: _Eviction = msgspec.field(default_factory=_Eviction)

    @property
    def will_evict(self) -> bool:
        """True if memory use has reached the watermark, so that LMCache is about to evict."""
        memory, eviction = self.l1_manager, self.l1_eviction_controller
        is_over = memory.memory_used_bytes >= eviction.trigger_watermark * memory.memory_total_bytes
        return is_over and memory.memory_used_bytes > 0 and eviction.eviction_policy.lower() != "noop"


class LmcacheStatus(Struct):
    """The response of an LMCache server's /status endpoint."""

    storage_manager: _Storage
    chunk_size: Count = CHUNK_SIZE
    active_sessions: int = 0


class _Hits(Struct):
    """The `cached_token_stats` of a completion: the prompt tokens that vLLM and LMCache each had cached."""

    num_vllm_cached_tokens: Amount | None = None
    num_lmcache_cached_tokens: Amount | None = None


class TransferParams(Struct):
    """The `kv_transfer_params` field of a completion."""

    cached_token_stats: _Hits | None = None
