"""This package holds what is specific to vLLM: its command line, its launch and its HTTP API."""
