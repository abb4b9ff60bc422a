# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: LMCache behind a cache so small that requests wait, are preempted, and are aborted.
model: qwen30
kind: trace
source: {generator: agent, seed: 1, sessions: 6, turns: 2, prefix_tokens: 256, turn_tokens: 700}
output_tokens: 300
engine: {block_size: 16, num_blocks: 200, max_model_len: 2048}
lmcache: {}
concurrency: 12
aborts: [running]
