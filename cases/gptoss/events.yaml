# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: The KV events of a sliding-window model, in a cache that evicts.
model: gptoss
kind: trace
source: {generator: chat, seed: 2, sessions: 6, turns: 4, prefix_tokens: 600, turn_tokens: 600}
engine: {block_size: 64, num_blocks: 100, max_model_len: 2816}
kv_events: true
