"""The caches that can stand behind vLLM's own."""

from kvconform.tiers import lmcache, offload

__all__ = ["lmcache", "offload"]  # defining a kind is what enters it in `tier.KINDS`
