# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: Long outputs at once in a small cache, so that requests are preempted.
model: gptoss
kind: trace
source: {generator: agent, seed: 1, sessions: 6, turns: 2, prefix_tokens: 1200, turn_tokens: 1200}
engine:
  block_size: 64
  num_blocks: 260
  max_model_len: 8192
output_tokens: 1400
concurrency: 12
