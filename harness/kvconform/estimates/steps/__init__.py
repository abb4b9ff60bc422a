"""Models vLLM's cache step by step, for sliding-window attention, Mamba layers and speculative decoding.

The KV cache groups share one pool of blocks, so the order in which each step frees and takes blocks decides
what is evicted. `scheduler` runs the steps, and each class in `groups` and `mamba` does the part of a step
for one kind of group.

This package is frozen. It copies each release's rules, bugs included, so it cannot find a release's bug. It
covers only the releases in `rules`, and no release is added. Only the exact estimate may use it.
"""
