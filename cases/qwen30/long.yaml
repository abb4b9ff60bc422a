# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: Long prompts that share nothing, each prefilled in several chunks.
model: qwen30
kind: fixed
input_tokens: 10000
output_tokens: 64
requests: 8
per_gpu_rate: 2
tp: 2
