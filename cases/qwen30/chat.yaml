# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: Conversations under one system prompt, on the engine's defaults.
model: qwen30
kind: trace
source: {generator: chat, seed: 1}
matrix: {tp: [1, 2, 4]}
latency: {speedup: 3}
