# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: Mooncake, twice as fast, under four roots, with longer prefixes and shorter prompts.
model: qwen30
kind: trace
# The trace is from kvcache-ai/Mooncake (FAST 2025), under Apache-2.0. It is never stored in this project.
source:
  url: https://raw.githubusercontent.com/kvcache-ai/Mooncake/3cca71daccf2a7afb8fe3f0295358f70e3a69fdb/FAST25-release/traces/conversation_trace.jsonl
  sha256: b8cbb061a85206d729d91cdc2981f43c9e0d99209dce588d3af5f7934408b9df
synthesize:
  num_requests: 100
  speedup_ratio: 2
  prefix_root_multiplier: 4
  prefix_len_multiplier: 4
  prompt_len_multiplier: 0.5
  input_len_filter: 15384
dataset: dynamo
expect: {requests: 100, dropped: 0}
snapshot: hashed
