# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: Conversations with tools, over /v1/chat/completions.
model: qwen3chat
kind: trace
api: chat
source: {generator: tools, seed: 1}
engine: {block_size: 16, num_blocks: 260, max_model_len: 4096}
