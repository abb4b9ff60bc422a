# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: Every hit must come from LMCache, also after vLLM restarts.
model: qwen30
kind: trace
source: {generator: chat, seed: 3, prefix_tokens: 512, turn_tokens: 400, reply_tokens: 16}
engine: {block_size: 16, max_model_len: 4096, prefix_caching: false}
lmcache: {}
