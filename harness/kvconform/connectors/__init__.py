"""The caches that can stand behind vLLM's own."""

from kvconform.connectors import in_engine, lmcache

__all__ = ["in_engine", "lmcache"]  # defining a kind is what enters it in `tier.KINDS`
