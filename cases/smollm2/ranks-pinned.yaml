# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: Two data-parallel ranks, with each conversation kept on one, as a router would by their events.
model: smollm2
kind: trace
source: {generator: churn, seed: 4, requests: 80}
engine: {block_size: 16, num_blocks: 100, max_model_len: 1024}
dp: 2
routing: pinned
kv_events: true
