"""This package receives and decodes KV events, in which vLLM tells a router what its cache holds."""
