# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: With MTP. Prefixes of documents, cut at any length, in a cache that is too small for them.
model: qwen3next
kind: trace
source: {generator: churn, seed: 1, requests: 60, documents: 6, blocks: 80, block_size: 64}
engine:
  args: [--enable-prefix-caching, --speculative-config, {method: mtp, num_speculative_tokens: 2}]
  num_blocks: 72
  max_model_len: 8192
