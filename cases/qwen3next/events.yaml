# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: The KV events of a model with Mamba states, in a cache that evicts.
model: qwen3next
kind: trace
source: {generator: chat, seed: 2, sessions: 6, turns: 4, prefix_tokens: 1800, turn_tokens: 900}
engine:
  args: [--enable-prefix-caching]
  num_blocks: 48
  max_model_len: 8192
kv_events: true
