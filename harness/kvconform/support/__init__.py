"""Plumbing that knows nothing about caches."""
