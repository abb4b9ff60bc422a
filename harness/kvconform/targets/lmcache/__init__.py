"""LMCache: its launch and its API."""
