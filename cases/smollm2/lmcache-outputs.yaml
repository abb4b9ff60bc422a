# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: Long outputs, whose chunks would push prompts out of LMCache if it stored them.
model: smollm2
kind: trace
source: {generator: churn, seed: 3, requests: 16, documents: 4, blocks: 5, block_size: 256}
output_tokens: 520
engine: {block_size: 16, max_model_len: 4096, prefix_caching: false}
lmcache: {num_chunks: 32}
