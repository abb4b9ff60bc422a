# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: Lengths on and beside block boundaries, repeated, extended and changed at the end.
model: qwen30
kind: trace
source: {generator: boundary, block_size: 16}
engine: {block_size: 16, num_blocks: 200, max_model_len: 2048}
