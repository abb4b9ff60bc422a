# yaml-language-server: $schema=case.schema.json
version: 1
model: qwen30
description: 'With --lmcache: every hit must come from LMCache, also after vLLM restarts.'
kind: trace
source:
  generator: chat
  seed: 1
  prefix_tokens: 256
  turn_tokens: 300
engine:
  block_size: 16
  prefix_caching: false
lmcache: {}
