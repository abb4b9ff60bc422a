# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: Short prompts that share nothing, at one rate for each GPU.
model: qwen30
kind: fixed
input_tokens: 128
output_tokens: 16
requests: 24
per_gpu_rate: 8
matrix: {tp: [1, 2, 4]}
latency:
  budgets:
    ttft_ms: {p99: 1000}
    tpot_ms: {p99: 100}
