# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: Long outputs at once in a small cache, so that requests wait and are preempted.
model: qwen30
kind: trace
source: {generator: agent, seed: 1, sessions: 8, turns: 2, prefix_tokens: 128, turn_tokens: 700}
output_tokens: 400
engine: {block_size: 16, num_blocks: 200, max_model_len: 2048}
concurrency: 16
