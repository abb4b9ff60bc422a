# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: Prefixes of documents, cut at any length, in a cache that is too small for them.
model: qwen3next
kind: trace
source: {generator: churn, seed: 1, requests: 60, documents: 6, blocks: 80, block_size: 64}
engine:
  args: [--enable-prefix-caching]
  num_blocks: 48
  max_model_len: 8192
