# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: A small vLLM cache in front of LMCache, both evicting.
model: qwen30
kind: trace
source: {generator: churn, seed: 2, requests: 60, documents: 8, blocks: 6, block_size: 256}
engine: {block_size: 16, num_blocks: 300, max_model_len: 4096}
lmcache: {num_chunks: 32}
