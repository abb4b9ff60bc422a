# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: Short prompts that share nothing.
model: smollm2
kind: fixed
input_tokens: 128
output_tokens: 16
requests: 24
per_gpu_rate: 8
engine: {block_size: 16, num_blocks: 200, max_model_len: 2048}
