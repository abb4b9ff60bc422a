# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: One conversation, whose turns vLLM's own balancer may scatter over two ranks.
model: smollm2
kind: trace
source: {generator: agent, seed: 1, sessions: 1, turns: 6, prefix_tokens: 256, turn_tokens: 200}
output_tokens: 16
engine: {block_size: 16, num_blocks: 100, max_model_len: 1536}
dp: 2
