# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: Tool loops under a long shared prefix, on the engine's defaults.
model: qwen30
kind: trace
source: {generator: agent, seed: 1}
tp: 4
