# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: With MTP. One long prefix with long, different endings.
model: qwen3next
kind: trace
source: {generator: agent, seed: 1, sessions: 24, turns: 1, prefix_tokens: 2400, turn_tokens: 1400, reply_tokens: 8}
engine:
  args: [--enable-prefix-caching, --speculative-config, {method: mtp, num_speculative_tokens: 2}]
  num_blocks: 72
  max_model_len: 8192
