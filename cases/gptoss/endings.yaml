# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: One long prefix with long, different endings.
model: gptoss
kind: trace
source: {generator: agent, seed: 1, sessions: 12, turns: 1, prefix_tokens: 2400, turn_tokens: 2000, reply_tokens: 8}
engine:
  block_size: 64
  num_blocks: 260
  max_model_len: 8192
