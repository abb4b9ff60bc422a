# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: With an EAGLE3 draft model. Conversations in a cache that never evicts.
model: gptoss
kind: trace
source: {generator: agent, seed: 1, sessions: 2, turns: 4, prefix_tokens: 1024, turn_tokens: 300}
engine:
  args: [--speculative-config, {method: eagle3, model: ../../fixtures/models/gptoss-eagle3, num_speculative_tokens: 3}]
  block_size: 16
  num_blocks: 2000
  max_model_len: 4096
