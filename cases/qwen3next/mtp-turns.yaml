# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: With MTP. Conversations in a cache that cannot hold them all.
model: qwen3next
kind: trace
source: {generator: chat, seed: 1, sessions: 10, turns: 6, prefix_tokens: 1200, turn_tokens: 900}
engine:
  args: [--enable-prefix-caching, --speculative-config, {method: mtp, num_speculative_tokens: 2}]
  num_blocks: 72
  max_model_len: 8192
