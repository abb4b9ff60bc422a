# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: LMCache is the only cache, and is small enough to evict.
model: qwen30
kind: trace
source: {generator: churn, seed: 1, requests: 50, documents: 8, blocks: 6, block_size: 256}
engine: {block_size: 16, max_model_len: 4096, prefix_caching: false}
lmcache: {num_chunks: 32}
