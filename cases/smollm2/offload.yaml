# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: A small cache in front of vLLM's own CPU tier, both evicting.
model: smollm2
kind: trace
source: {generator: churn, seed: 3, requests: 120, documents: 10}
engine: {block_size: 16, num_blocks: 100, max_model_len: 1024}
offload: {num_tokens: 3200}
never_shared: [adapters, logprobs]
