# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: Conversations in a cache that cannot hold them all.
model: deepseek3
kind: trace
source: {generator: chat, seed: 1, sessions: 10, turns: 6, prefix_tokens: 1200, turn_tokens: 900}
engine:
  block_size: 64
  num_blocks: 160
  max_model_len: 8192
