"""vLLM: its flags, its launch and its API."""
