# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: Conversations under one system prompt.
model: smollm2
kind: trace
source: {generator: chat, seed: 1}
engine: {block_size: 16, num_blocks: 200, max_model_len: 2048}
