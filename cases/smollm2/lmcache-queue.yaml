# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: Requests are aborted after their LMCache lookup, while they wait for free blocks.
model: smollm2
kind: trace
source: {generator: agent, seed: 1, sessions: 6, turns: 2, prefix_tokens: 256, turn_tokens: 700}
output_tokens: 300
engine: {block_size: 16, num_blocks: 200, max_model_len: 2048}
lmcache: {}
concurrency: 12
aborts: [waiting]
