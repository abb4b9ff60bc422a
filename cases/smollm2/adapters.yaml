# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: Adapters share nothing, and the KV events mirror a cache that evicts.
model: smollm2
kind: trace
source: {generator: churn, seed: 5, requests: 80}
engine: {block_size: 16, num_blocks: 100, max_model_len: 1024}
never_shared: [adapters, logprobs]
kv_events: true
