"""Runs KV connectors without a GPU. Each is the release's code, with only its KV copies replaced."""
