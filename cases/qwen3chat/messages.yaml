# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: Conversations with tools, over /v1/messages.
model: qwen3chat
kind: trace
api: messages
source: {generator: tools, seed: 2, sessions: 2, turns: 2}
engine: {block_size: 16}
