# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: Repeats in a cache that is too small for them, which tells eviction rules apart.
model: qwen30
kind: trace
source: {generator: churn, seed: 1}
engine: {block_size: 16, num_blocks: 200, max_model_len: 2048}
