"""Turns logged requests into a Trace, by rendering and tokenizing them the way that vLLM does."""
