# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: The start of the Mooncake conversation trace, which overflows the default cache.
model: qwen30
kind: trace
# The trace is from kvcache-ai/Mooncake (FAST 2025), under Apache-2.0. It is never stored in this project.
source:
  url: https://raw.githubusercontent.com/kvcache-ai/Mooncake/3cca71daccf2a7afb8fe3f0295358f70e3a69fdb/FAST25-release/traces/conversation_trace.jsonl
  sha256: b8cbb061a85206d729d91cdc2981f43c9e0d99209dce588d3af5f7934408b9df
window: {requests: 160}
output_tokens: 8
over_length: drop
tp: 2
expect: {requests: 150, dropped: 10}
snapshot: hashed
