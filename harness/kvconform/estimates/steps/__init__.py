"""vLLM's cache step by step, for layouts with windows, Mamba layers or speculation.

The groups share one pool of blocks, so the order in which each step frees and takes them decides what is
evicted. `scheduler` runs the steps, and each class in `groups` and `mamba` does its kind's part of one.

This package is frozen. It copies each release's rules, bugs included, so it cannot find a release's bug. It
keeps the releases in `rules`, gains no more, and only the exact estimate may use it.
"""
