"""The KV connectors that kvconform can run: CPU offloading, LMCache, NIXL and MultiConnector."""

from kvconform.connectors import in_engine, lmcache

# These modules are imported because defining a `Connector` subclass registers it in base.py.
__all__ = ["in_engine", "lmcache"]
