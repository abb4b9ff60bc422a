"""General helpers for files, limits and progress, which know nothing about KV caches."""
