# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: Prefixes of documents, cut at any length, in a cache that is too small for them.
model: gptoss
kind: trace
source: {generator: churn, seed: 1, requests: 60, documents: 6, blocks: 80, block_size: 64}
engine:
  block_size: 64
  num_blocks: 260
  max_model_len: 8192
