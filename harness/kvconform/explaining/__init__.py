"""Explains why a case misses the prefix cache, and proves fixes by rerunning its traffic."""
