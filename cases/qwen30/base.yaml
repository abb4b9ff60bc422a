# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: A base CSV and JSONL pair that brings its own prompts, with another output length.
model: qwen30
kind: trace
source:
  base_public: ../../fixtures/base-pair/frontier.csv
  base_private: ../../fixtures/base-pair/real_requests.jsonl
output_tokens: 32
matrix: {tp: [1, 2, 4]}
