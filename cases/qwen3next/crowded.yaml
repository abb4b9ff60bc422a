# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: Agents on two replicas of a Mamba model, whose running requests take most of the cache.
model: qwen3next
kind: trace
source: {generator: agent, seed: 1, sessions: 24, turns: 5, prefix_tokens: 1200, turn_tokens: 1200, reply_tokens: 96}
engine:
  args: [--enable-prefix-caching]
  num_blocks: 100
  max_model_len: 8192
load: {users: 24, think_s: 0.2, replies: reused, replicas: 2, routing: prefix}
