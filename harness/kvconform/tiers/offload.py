"""vLLM's own CPU tier. Other passes' blocks are the first that it evicts, so it needs no emptying."""

from contextlib import AbstractContextManager, nullcontext
from typing import Self

from kvconform.errors import EngineError
from kvconform.estimates.estimate import TierRules
from kvconform.estimates.offload import offload_hits
from kvconform.layout import TierLayout
from kvconform.tiers.tier import Site, Tier

OFFLOAD_FLAG = "--kv-offloading-size"


class Offload(Tier):
    key, name = "offload", "its CPU tier"
    rules = TierRules(offload_hits, counts_the_last_token=True)
    head_size = 32  # vLLM rounds an offloaded block up to 4,096 bytes, which a block of 16 tokens then fills

    def __init__(self, vllm: str, tokens: int, bytes_per_token: int) -> None:
        self._vllm, self._tokens = vllm, tokens
        self.serve_flags = [f"{OFFLOAD_FLAG}={tokens * bytes_per_token / 2**30!r}"]

    @classmethod
    def start(cls, site: Site) -> AbstractContextManager[Self]:
        assert site.tokens
        return nullcontext(cls(site.runtime.vllm, site.tokens, site.held_bytes_per_token))

    def layout(self, block_size: int) -> TierLayout:
        if self._tokens < block_size:
            raise EngineError(f"a CPU tier of {self._tokens} tokens does not hold one block of {block_size}")
        return TierLayout(self.key, self._vllm, block_size, self._tokens // block_size)
