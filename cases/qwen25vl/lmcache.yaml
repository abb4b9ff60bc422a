# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: Different images and adapters share nothing in LMCache.
model: qwen25vl
kind: trace
source: {generator: churn, seed: 1, requests: 12, documents: 3, blocks: 2, block_size: 256}
chat_template: images.jinja
engine:
  block_size: 16
  num_blocks: 100
  max_model_len: 1536
  args: [--limit-mm-per-prompt, {image: 1, video: 0}]
lmcache: {}
never_shared: [images, adapters, logprobs]
