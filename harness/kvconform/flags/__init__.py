"""The flags of `vllm serve`: reading them, and storing them without what is private."""
