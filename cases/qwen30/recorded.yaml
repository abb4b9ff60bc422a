# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: The 600 requests of a recorded run of real vLLM, checked against its scheduler log.
model: qwen30
kind: trace
source: {file: ../../fixtures/recorded/vllm/churn.jsonl, block_size: 16}
engine: {block_size: 16, num_blocks: 200, max_model_len: 2048}
scheduler_log: {file: ../../fixtures/recorded/vllm/churn.0.35.0.log, vllm: 0.35.0}
expect: {requests: 600}
