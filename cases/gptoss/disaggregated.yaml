# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: With P/D disaggregation, a prompt whose last token's sliding window begins with the last token of a block.
model: gptoss
kind: trace
source:
  block_size: 191
  requests:
    - {timestamp: 0, input_length: 191, output_length: 2, hash_ids: [0]}
    - {timestamp: 1000, input_length: 191, output_length: 2, hash_ids: [0]}
engine: {num_blocks: 2000, max_model_len: 4096}
load: {prefill_replicas: 1}
