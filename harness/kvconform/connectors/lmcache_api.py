"""The shapes of LMCache's answers."""

import msgspec
from msgspec import Struct

from kvconform.releases import CHUNK_SIZE, EVICTION_WATERMARK
from kvconform.support.documents import Amount, Count


class _Memory(Struct):
    memory_used_bytes: float
    memory_total_bytes: float
    write_locked_count: int = 0
    read_locked_count: int = 0


class _Eviction(Struct):
    trigger_watermark: float = EVICTION_WATERMARK
    eviction_policy: str = "LRU"


class _Storage(Struct):
    l1_manager: _Memory
    l1_eviction_controller: _Eviction = msgspec.field(default_factory=_Eviction)

    @property
    def will_evict(self) -> bool:
        memory, eviction = self.l1_manager, self.l1_eviction_controller
        is_over = memory.memory_used_bytes >= eviction.trigger_watermark * memory.memory_total_bytes
        return is_over and memory.memory_used_bytes > 0 and eviction.eviction_policy.lower() != "noop"


class LmcacheStatus(Struct):
    storage_manager: _Storage
    chunk_size: Count = CHUNK_SIZE
    active_sessions: int = 0


class _Hits(Struct):
    num_vllm_cached_tokens: Amount | None = None
    num_lmcache_cached_tokens: Amount | None = None


class TransferParams(Struct):
    cached_token_stats: _Hits | None = None
