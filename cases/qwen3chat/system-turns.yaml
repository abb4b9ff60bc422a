# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: A system message in each turn, over /v1/messages.
model: qwen3chat
kind: trace
api: messages
source: {generator: tools, seed: 1, sessions: 2, system_turns: true}
engine: {block_size: 16}
