"""Parsing, vetting and masking of `vllm serve` flags and of vLLM's and LMCache's environment variables."""
