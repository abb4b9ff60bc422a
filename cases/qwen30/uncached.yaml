# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: Conversations with prefix caching off, which must hit nothing.
model: qwen30
kind: trace
source: {generator: chat, seed: 2, sessions: 6}
engine: {prefix_caching: false}
