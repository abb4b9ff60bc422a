"""vLLM's cache step by step, for layouts with windows, Mamba layers or speculation.

The groups share one pool of blocks, so the order in which each step frees and takes them decides what is
evicted. `scheduler` runs the steps, and each class in `groups` and `mamba` does its kind's part of one.
"""
